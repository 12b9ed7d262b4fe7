"""A layer on packed tokens: its values, its connections and its Jacobian products."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.connection.op import make_solver
from imkern.connection.solver import Solver
from imkern.kernels import backends
from imkern.kernels.contract import Sequences, state_dtype
from imkern.models.families import FAMILIES, encoder_layers, family_name
from imkern.models.layer import IMLayer, Setup
from imkern.models.layout import Layout
from imkern.models.parts import UnfusableError, read_parts
from imkern.solvers.config import STOCK, IMConfig

Linear = Callable[[Tensor], Tensor]


class Tokens(NamedTuple):
    x: Tensor
    sequences: Sequences

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        """⟨a, b⟩ for each sequence."""
        return self.sequences.pad((a * b).sum(1)).sum(1)

    def norms(self, a: Tensor) -> Tensor:
        return self.dots(a, a).sqrt()

    def scaled(self, a: Tensor, factors: Tensor) -> Tensor:
        return a * factors[self.sequences.owner, None]


class Probe:
    """It runs without dropout, and leaves the layer as it is."""

    def __init__(self, layer: nn.Module, setup: Setup) -> None:
        try:
            parts = read_parts(layer, setup.paths)
        except UnfusableError as error:
            raise ValueError(f"The kernels cannot run this model's layers: {error}.") from error
        self._parts = parts._replace(dropouts=[0.0] * 3, dtype=state_dtype(parts.dtype))
        self._setup = setup
        self.own = layer.im_setup.config if isinstance(layer, IMLayer) else None

    def solver(self, at: Tokens, config: IMConfig) -> Solver:
        plan = replace(self._setup, config=config).plan(self._parts, at.x)
        kernels, weights = backends.load(plan.backend, at.x.device), self._parts.weights
        offsets, length = at.sequences.offsets, at.sequences.max_length
        return make_solver(
            kernels, at.x, weights, [None] * len(weights), offsets, None, length, plan
        )

    def __call__(self, at: Tokens, config: IMConfig | None) -> Tokens:
        """The output under `config`, where None is the stock layer."""
        return at._replace(x=self.solver(at, config or STOCK).solve()[0])


def probes(model: PreTrainedModel, backend: str = "auto") -> list[Probe]:
    paths, heads = FAMILIES[family_name(model)].paths, model.config.num_attention_heads
    setup = Setup(STOCK, backend, True, paths, heads)
    return [Probe(layer, setup) for layer in encoder_layers(model)]


class _ReachedError(Exception):
    """Ends a forward pass at the first layer."""


def embed(model: PreTrainedModel, batch: dict[str, Tensor]) -> Tokens:
    """The first layer's input."""

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _ReachedError(args[0] if args else kwargs["hidden_states"])

    hook = encoder_layers(model)[0].register_forward_pre_hook(stop, with_kwargs=True)
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()(**batch)
    except _ReachedError as reached:
        padded = reached.args[0]
    finally:
        hook.remove()
        for module, training in modes:
            module.training = training
    layout = Layout.of(batch["attention_mask"])
    x = layout.pack(padded).to(state_dtype(padded.dtype))
    return Tokens(x, Sequences(layout.offsets(padded), len(x), padded.shape[1]))


def inputs(stack: Sequence[Probe], first: Tokens) -> Iterator[tuple[Probe, Tokens]]:
    """Each layer, with what the model as it stands gives it."""
    for probe in stack:
        yield probe, first
        first = probe(first, probe.own)
