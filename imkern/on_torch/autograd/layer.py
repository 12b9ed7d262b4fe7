"""A block, a solver and live weights, put together for one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from imkern.runtime import backends
from imkern.runtime.blocks.block import Block, LayerSettings, Packing
from imkern.runtime.blocks.weights import (
    Gradient,
    Gradients,
    LayerNorm,
    Linear,
    Weights,
    with_zeros,
)
from imkern.runtime.contract import (
    Field,
    Kernels,
    Relative,
    Rotary,
    Sequences,
    TableGradients,
    state_dtype,
)
from imkern.runtime.solvers.equation import Equation
from imkern.runtime.solvers.solver import Solver


@dataclass(frozen=True)
class Layer:
    block: type[Block[Any, Any]]
    settings: LayerSettings
    tensors: Sequence[Tensor | None]  # in the order of `block.MODULES`
    solver: Solver
    backend: str
    dtype: torch.dtype  # of the matrix products
    relative: Relative | None = None

    @property
    def weights(self) -> list[Tensor | None]:
        """All that can have a gradient: `tensors`, and then any tables of relative positions."""
        relative = self.relative
        return [
            *self.tensors,
            *((relative.bias, relative.keys, relative.queries) if relative else ()),
        ]

    def zero_gradients(self, wanted: Sequence[bool], *, joined: bool) -> list[Tensor | None]:
        """For each of `weights`. If `joined`, those of a product are chunks of one tensor."""
        state, names = state_dtype(self.dtype), [*self.block.MODULES]
        likes = [t if want else None for t, want in zip(self.weights, wanted, strict=True)]
        found: dict[int, Tensor] = {}
        for modules in self.block.PRODUCTS.values() if joined else ():
            for part in 0, 1:
                places = [2 * names.index(name) + part for name in modules]
                blocks = [t for at in places if (t := likes[at]) is not None]
                if len(blocks) == len(places) > 1:
                    shape = len(blocks) * len(blocks[0]), *blocks[0].shape[1:]
                    chunks = blocks[0].new_zeros(shape, dtype=state).chunk(len(blocks))
                    found |= zip(places, chunks, strict=True)
        return [
            t if t is None else found[at] if at in found else t.new_zeros(t.shape, dtype=state)
            for at, t in enumerate(likes)
        ]

    def bind(self, kernels: Kernels, grads: Sequence[Gradient] | None = None) -> Weights:
        """`grads` has an entry for each of `tensors`, or for each of `weights`."""
        modules, dtype, state = self.block.MODULES, self.dtype, state_dtype(self.dtype)
        dense = [t if t is None else t.contiguous() for t in self.tensors]
        weight, bias = (dict(zip(modules, dense[i::2], strict=True)) for i in (0, 1))
        grads, of_tables = (
            (grads[: len(dense)], grads[len(dense) :]) if grads else ([None] * len(dense), ())
        )
        sums = dict(zip(modules, map(Gradients, grads[::2], grads[1::2]), strict=True))
        make = backends.product_of(kernels, repeated=self.solver.config is not None)

        def linear(names: Sequence[str]) -> Linear:
            blocks: list[Any] = [weight[name] for name in names]
            product = make(blocks, with_zeros(blocks, [*map(bias.get, names)]), dtype)
            return Linear(kernels, product, [sums[name] for name in names])

        def norm(name: str) -> LayerNorm:
            gain, offset = (t if t is None else t.to(state) for t in (weight[name], bias[name]))
            return LayerNorm(kernels, gain, offset, sums[name])

        norms = {name: norm(name) for name in self.block.NORMS if weight[name] is not None}
        linears = {name: linear(names) for name, names in self.block.PRODUCTS.items()}
        operand = kernels.operand_dtype(dtype)
        return Weights(kernels, dtype, operand, state, linears, norms, self._relative(of_tables))

    def _relative(self, grads: Sequence[Any]) -> Relative | None:
        if self.relative is None:
            return None
        state, tables = state_dtype(self.dtype), self.weights[len(self.tensors) :]
        bias, keys, queries = (t if t is None else t.to(state).contiguous() for t in tables)
        into = TableGradients(*grads) if any(grad is not None for grad in grads) else None
        return self.relative._replace(bias=bias, keys=keys, queries=queries, into=into)

    def equation(
        self, x: Tensor, packing: Packing, seed: Tensor | None, weights: Weights
    ) -> Equation:
        """x is [tokens, hidden]. `seed` is one int64 that fixes the masks of any dropout."""
        block = self.block(weights, self.settings, packing, seed)
        x = x.to(state_dtype(self.dtype)).contiguous()
        return Equation(block, x, Field(*self.solver.field))

    def empty_packing(self, like: Tensor, sequences: int, max_length: int) -> Packing:
        """Returns a packing for tokens like these, for a run on tensors that have no data."""
        (tokens, hidden), settings = like.shape, self.settings
        places, offsets = (like.new_zeros(n, dtype=torch.int64) for n in (tokens, sequences + 1))
        shape = 2, tokens, hidden // settings.heads // 2
        rotary = Rotary(*like.new_zeros(shape, dtype=state_dtype(like.dtype)))
        return Packing(
            Sequences(offsets, tokens, max_length), places, {settings.rotary or "": rotary}
        )
