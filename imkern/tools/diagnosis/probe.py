"""A model's layers and their inputs, as packed tokens in the state's precision."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_torch.autograd import first_use
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.engine.live import run_live
from imkern.on_torch.kernels.torch.embeddings import angles
from imkern.on_transformers import modules
from imkern.on_transformers.calls import read_batch
from imkern.on_transformers.copies import shared_copy
from imkern.runtime.arrays import as_tensor
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import Sequences, state_dtype
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.solvers.equation import Equation
from imkern.runtime.solvers.solver import NOTHING


class Activations(NamedTuple):
    x: Tensor
    packing: Packing

    @property
    def sequences(self) -> Sequences:
        return self.packing.sequences

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        """⟨a, b⟩ for each sequence."""
        return self.sequences.pad((a * b).sum(1)).sum(1)

    def norms(self, a: Tensor) -> Tensor:
        return self.dots(a, a).sqrt()

    def scaled(self, a: Tensor, factors: Tensor) -> Tensor:
        return a * factors[self.sequences.owner, None]

    def through(self, layer: Layer, config: IMConfig | None) -> "Activations":
        """The layer's output under `config`, where None is the stock layer."""
        h = solver_for(config).solve(self.equation(layer, config), NOTHING)[0]
        return self._replace(x=h)

    def equation(self, layer: Layer, config: IMConfig | None) -> Equation:
        layer = replace(layer, solver=solver_for(config))
        weights = layer.bind(first_use.trusted(layer, self.x.device, first_use.forward))
        return layer.equation(self.x, self.packing, None, weights)


def read_layers(model: PreTrainedModel, backend: str = "auto") -> list[Layer]:
    """They run without dropout."""
    try:
        layers = modules.read_layers(shared_copy(model), backend)
    except UnfusableError as error:
        raise ImkernError(f"The kernels cannot run this model's layers: {error}.") from error
    return [replace(layer, dtype=state_dtype(layer.dtype)) for layer in layers]


def embed(model: PreTrainedModel, batch: dict[str, Tensor]) -> Activations:
    """The first layer's input."""
    base, device = shared_copy(model).base_model, model.device
    spec = modules.read_spec(base)[0]._replace(layers=(), final_norm=None, head=None)
    if spec.convolution:
        raise ImkernError("The layers cannot be run one by one: a convolution lies between two.")
    x = run_live(spec, read_batch(base, spec, batch).request, device, "torch")[0]
    x, real = x.to(state_dtype(x.dtype)), batch["attention_mask"].bool()
    offsets, places = pad(real.sum(1).cumsum(0), (1, 0)), real.nonzero()[:, 1].contiguous()
    rotaries = {
        kind: angles(places, as_tensor(values), factor, x.dtype)
        for kind, values, factor in spec.frequencies
    }
    return Activations(x, Packing(Sequences(offsets, len(x), real.shape[1]), places, rotaries))


def inputs(stack: Sequence[Layer], first: Activations) -> Iterator[tuple[Layer, Activations]]:
    """Each layer, with what the model as it stands gives it."""
    for layer in stack:
        yield layer, first
        first = first.through(layer, layer.solver.config)
