"""A connection's start and one of its steps, as modules whose state keeps its shapes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor, nn

from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.autograd.padded import padded_equation
from imkern.on_transformers.layout import Layout
from imkern.runtime import backends
from imkern.runtime.contract import (
    MEMORY,
    SMALLEST_SQUARE,
    DualPrecision,
    Field,
    History,
    Kernels,
    Relative,
    Rotary,
    Sequences,
)
from imkern.runtime.solvers.anderson import Anderson
from imkern.runtime.solvers.equation import Equation
from imkern.runtime.solvers.solver import Iterative, last

_TORCH = backends.module("torch")


class _Resuming:
    """The `torch` back end, continuing from a given history. That is always full, oldest first."""

    def __init__(self, history: History) -> None:
        self._history = history

    def __getattr__(self, name: str) -> Any:
        return getattr(_TORCH, name)

    def history(self, like: Tensor, sequences: Sequences) -> History:
        return self._history

    def anderson_step(
        self,
        h: DualPrecision,
        x: Tensor,
        y: Tensor,
        field: Field,
        into: History,
        number: int,
        tol: float,
        sequences: Sequences,
    ) -> tuple[DualPrecision, bool]:
        return _TORCH.anderson_step(h, x, y, field, into, MEMORY - 1, tol, sequences)


class _Part(nn.Module):
    """A part of a connection. The weights are inputs, so it serves every layer of the same kind.

    `given` is x, the mask of real tokens, any rotary angles, the weights that the layer has, and
    any buckets. `state` is h and any history. All that has a row for each token is
    [..., batch, length, width].
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer

    def _equation(self, given: Sequence[Tensor], kernels: Kernels) -> Equation:
        (x, real), rest = given[:2], iter(given[2:])
        layer, packing = self._layer, Layout(real).packing(x, {}, placed=True)
        if (kind := layer.settings.rotary) is not None:
            angles = Rotary(*(angle.flatten(0, 1) for angle in islice(rest, 2)))
            packing = packing._replace(rotaries={kind: angles})
        weights = [weight if weight is None else next(rest) for weight in layer.weights]
        if layer.relative:
            *weights, bias, keys, queries = weights
            relative = Relative(layer.relative.scale, next(rest), bias, keys, queries)
            layer = replace(layer, relative=relative)
        layer = replace(layer, tensors=weights)
        return padded_equation(layer, x, real, packing, kernels)


class Start(_Part):
    def forward(self, given: list[Tensor]) -> list[Tensor]:
        """The state after the explicit step."""
        equation = self._equation(given, _TORCH)
        h = equation.sequences.pad(equation.start(keep=False)[0].state)
        if not isinstance(self._layer.solver, Anderson):
            return [h]
        # The history's empty slots get so large a residual that they have no weight in the mix.
        gram = (torch.eye(MEMORY) / SMALLEST_SQUARE).expand(h.shape[0], -1, -1)
        return [h, h.new_zeros(MEMORY, *h.shape), h.new_zeros(MEMORY, *h.shape), gram]


class Step(_Part):
    def forward(self, state: list[Tensor], given: list[Tensor]) -> list[Tensor]:
        """Whether to go on, and the next state."""
        before, solver, kernels = state[0], cast(Iterative, self._layer.solver), _TORCH
        if remembers := len(state) > 1:
            r, z = (past.roll(-1, 0).flatten(1, 2) for past in state[1:3])
            gram = state[3].roll((-1, -1), (1, 2))
            kernels = cast(Kernels, _Resuming(History(r, z, gram)))
        equation = self._equation(given, kernels)
        steps = solver.steps(equation, equation.block.dual(before.flatten(0, 1)))
        h = equation.sequences.pad(last(islice(steps, 2)))
        # A sequence that has stopped stays as it is.
        moving = (h != before).any() if solver.stops_early else torch.tensor(True)
        if not remembers:
            return [moving, h]
        return [moving, h, r.view_as(state[1]), z.view_as(state[2]), gram]
