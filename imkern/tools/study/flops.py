"""What a model costs to run, whatever the machine."""

from transformers import PreTrainedModel

from imkern.on_transformers import record
from imkern.runtime.folders.families import FAMILIES, encoder_layers
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.solver import NOTHING


def flops_per_token(model: PreTrainedModel) -> int | None:
    """The FLOPs of the layers' products with weights, in inference. With `tol`, an upper bound."""
    if record.stock_config(model.config).model_type not in FAMILIES:
        return None
    saved, layers = getattr(model.config, record.KEY, None), encoder_layers(model)
    config = record.read_settings(saved) if saved else None
    connected, total = config.numbers(len(layers)) if config else (), 0
    for number, layer in enumerate(layers):
        passes = solver_for(config if number in connected else None).passes(NOTHING).total()
        total += 2 * passes * sum(w.numel() for w in layer.parameters() if w.dim() == 2)
    return total
