"""What a model costs to run, whatever the machine."""

from transformers import PreTrainedModel

from imkern.on_transformers.layer import solver_of
from imkern.on_transformers.sync import has_layers
from imkern.runtime.folders.families import encoder_layers
from imkern.runtime.solvers.solver import NOTHING


def flops_per_token(model: PreTrainedModel) -> int | None:
    """The FLOPs of the layers' products with weights, in inference. With `tol`, an upper bound."""
    if not has_layers(model):
        return None
    total = 0
    for layer in encoder_layers(model):
        passes = solver_of(layer).passes(NOTHING).total()
        total += 2 * passes * sum(w.numel() for w in layer.parameters() if w.dim() == 2)
    return total
