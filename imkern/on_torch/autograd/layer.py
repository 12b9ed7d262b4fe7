"""A block, a solver and live weights, put together for one call."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.autograd.low_rank import AdaptedLinear, Adapter, Term
from imkern.on_torch.autograd.read_rows import OnRows
from imkern.on_torch.autograd.zeros import zeros
from imkern.runtime import backends
from imkern.runtime.blocks.block import ACTIVATION_SITE, Block, LayerSettings, Packing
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
    Product,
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
    adapters: Sequence[Adapter] = ()

    @property
    def _tables(self) -> tuple[Tensor | None, ...]:
        relative = self.relative
        return (relative.bias, relative.keys, relative.queries) if relative else ()

    @property
    def weights(self) -> list[Tensor | None]:
        """All that can have a gradient: `tensors`, relative positions' tables, and each A and B."""
        factors = [factor for own in self.adapters for factor in (own.a, own.b)]
        return [*self.tensors, *self._tables, *factors]

    @property
    def drops(self) -> bool:
        """Whether any dropout is on, so that a call needs a seed."""
        return max([*self.settings.dropouts, *(own.p for own in self.adapters)]) > 0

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
        if rest := {at: t for at, t in enumerate(likes) if t is not None and at not in found}:
            shapes = [t.shape for t in rest.values()]
            found |= zip(rest, zeros(shapes, state, rest[min(rest)]), strict=True)
        return [found.get(at) for at in range(len(likes))]

    def product(
        self, kernels: Kernels, name: str, *, repeated: bool = False, tokens: int | None = None
    ) -> Product:
        """One of the block's `PRODUCTS`. It is `repeated` anyway in a solver's loop."""
        places = [2 * self.block.MODULES.index(module) for module in self.block.PRODUCTS[name]]
        parts: list[Any] = [self.tensors[at + part] for at in places for part in (0, 1)]
        parts = [t if t is None else t.contiguous() for t in parts]
        repeated = repeated or self.solver.config is not None
        make = backends.product_of(kernels, repeated=repeated, tokens=tokens)
        made: Product = make(parts[::2], with_zeros(parts[::2], parts[1::2]), self.dtype)
        return made

    def bind(
        self,
        kernels: Kernels,
        grads: Sequence[Gradient] = (),
        rows: Tensor | None = None,
        products: Mapping[str, Product] = {},
    ) -> Weights:
        """`grads` has entries for the first of `weights`, and the others are frozen.

        `rows` promises a stock layer's backward pass, whose cotangent is 0 in all other rows.
        `products` has any that the caller keeps from one call to the next.
        """
        modules, dtype, state = self.block.MODULES, self.dtype, state_dtype(self.dtype)
        dense = [t if t is None else t.contiguous() for t in self.tensors]
        weight, bias = (dict(zip(modules, dense[i::2], strict=True)) for i in (0, 1))
        each: Iterator[Any] = chain(grads, repeat(None))
        sums = {name: Gradients(next(each), next(each)) for name in modules}
        relative = self._relative([next(each) for _ in self._tables])
        adapted = [(own, next(each), next(each)) for own in self.adapters]
        operand = kernels.operand_dtype(dtype)

        def terms(names: Sequence[str]) -> Iterator[Term]:
            for own, da, db in adapted:
                if own.module in names:
                    start = names.index(own.module) * len(own.b)
                    own = own._replace(a=own.a.to(operand), b=own.b.to(operand))
                    yield Term(own, slice(start, start + len(own.b)), da, db)

        def linear(joined: str, names: Sequence[str]) -> Linear:
            product = products.get(joined) or self.product(kernels, joined)
            if rows is not None and joined != "qkv":  # attention spreads the cotangent
                product = OnRows(product, rows)
            parts = kernels, product, [sums[name] for name in names]
            return AdaptedLinear(*parts, own) if (own := [*terms(names)]) else Linear(*parts)

        def norm(name: str) -> LayerNorm:
            gain, offset = (t if t is None else t.to(state) for t in (weight[name], bias[name]))
            return LayerNorm(kernels, gain, offset, sums[name])

        norms = {name: norm(name) for name in self.block.NORMS if weight[name] is not None}
        linears = {name: linear(name, names) for name, names in self.block.PRODUCTS.items()}
        return Weights(kernels, dtype, operand, state, linears, norms, relative)

    def _relative(self, grads: Sequence[Any]) -> Relative | None:
        if self.relative is None:
            return None
        state, tables = state_dtype(self.dtype), self._tables
        bias, keys, queries = (t if t is None else t.to(state).contiguous() for t in tables)
        into = TableGradients(*grads) if any(grad is not None for grad in grads) else None
        return self.relative._replace(bias=bias, keys=keys, queries=queries, into=into)

    def equation(
        self, x: Tensor, packing: Packing, seed: Tensor | None, weights: Weights
    ) -> Equation:
        """x is [tokens, hidden]. `seed` is one int64 that fixes the masks of any dropout."""
        for linear in weights.linears.values():
            if isinstance(linear, AdaptedLinear) and seed is not None:
                linear.draw_masks(len(x), seed, ACTIVATION_SITE + self.settings.heads)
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
