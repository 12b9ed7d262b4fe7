"""A fused layer's passes during a repair, which changes one weight and keeps all the others."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.autograd import first_use
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.autograd.read_rows import OnRows
from imkern.runtime.blocks.block import Packing
from imkern.runtime.blocks.weights import Gradient
from imkern.runtime.contract import Kernels, Product, state_dtype
from imkern.runtime.solvers.equation import Equation
from imkern.runtime.solvers.solver import EVERYTHING, ITERATES, NOTHING, Solver
from imkern.tools.warp.linearise.unrolling import run_unrolled, unrolled

Pairs = list[tuple[Tensor, Tensor]]


class LayerPass:
    """Stands for `ops.run` in one layer. It packs each weight once, and forms no gradient."""

    dtype: torch.dtype | None = None  # of the products, if it is not the layer's own

    def __init__(self, changing: Collection[str], first_tokens: bool) -> None:
        """
        Args:
            changing: Those of the block's `MODULES` whose weight is edited.
            first_tokens: Whether nothing reads the layer's output for a text's other tokens.
        """
        self._changing, self._first_tokens = set(changing), first_tokens
        self._kept: dict[torch.dtype, dict[str, Product]] = {}

    def __call__(
        self,
        layer: Layer,
        x: Tensor,
        packing: Packing,
        *,
        recompute: bool,
        pairs: Mapping[str, Pairs] = {},
        leaf: Tensor | None = None,
    ) -> Tensor:
        """A backward pass to `leaf` adds to the `pairs` of the modules that have a list there."""
        if any(tensor is not None and tensor.requires_grad for tensor in layer.tensors):
            return run_unrolled(layer, x, packing, recompute=recompute)
        layer = replace(layer, dtype=self.dtype or layer.dtype)
        is_stock = layer.solver.config is None
        rows = packing.sequences.offsets[:-1] if is_stock and self._first_tokens else None

        def once(layer: Layer, x: Tensor) -> Tensor:
            tables = layer.weights[len(layer.tensors) :]
            wanted = any(t is not None and t.requires_grad for t in (x, leaf, *tables))
            wanted &= torch.is_grad_enabled()
            use = first_use.backward if wanted else first_use.forward
            kernels = first_use.trusted(layer, x.device, use)
            products = self._products(layer, kernels, rows)
            if wanted and layer.solver.config is None and not x.requires_grad:
                products |= _dead_ends(layer, products, pairs, tables)
            sums = layer.zero_gradients(
                [t is not None and t.requires_grad for t in layer.weights], joined=False
            )
            grads: list[Gradient] = [*sums]
            for name, own in pairs.items():
                grads[2 * layer.block.MODULES.index(name)] = own
            with torch.no_grad():
                weights = layer.bind(kernels, grads, products=products)
                equation = layer.equation(x.detach(), packing, None, weights)
            if not wanted:
                return layer.solver.solve(equation, NOTHING)[0].to(x.dtype)
            solving = layer.solver, equation, EVERYTHING if is_stock else ITERATES
            h: Tensor = _Solve.apply(*solving, sums[len(layer.tensors) :], leaf, x, *tables)
            return h

        return unrolled(once, layer, x, packing) if torch.is_grad_enabled() else once(layer, x)

    def _products(self, layer: Layer, kernels: Kernels, rows: Tensor | None) -> dict[str, Product]:
        names = layer.block.PRODUCTS
        fixed = [name for name, modules in names.items() if self._changing.isdisjoint(modules)]
        if layer.dtype not in self._kept:
            self._kept[layer.dtype] = {
                name: layer.product(kernels, name, repeated=True) for name in fixed
            }
        products = {name: layer.product(kernels, name) for name in names if name not in fixed}
        products |= self._kept[layer.dtype]
        if rows is None:
            return products
        # Attention reads every token's key and value.
        return {n: own if n == "qkv" else _OnlyRows(own, rows) for n, own in products.items()}


class _Solve(torch.autograd.Function):
    """Its backward pass is the solver's, which records the pairs and fills the tables' `sums`."""

    @staticmethod
    def forward(
        ctx: Any,
        solver: Solver,
        equation: Equation,
        save: str,
        sums: list[Tensor | None],
        leaf: Tensor | None,
        x: Tensor,
        *tables: Tensor | None,
    ) -> Tensor:
        h, saved = solver.solve(equation, save)
        ctx.pull, ctx.sums = partial(solver.backward, equation, saved=saved, save=save), sums
        return h.to(x.dtype, copy=True)  # h itself may be among what is saved

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.pull(dh.to(state_dtype(dh.dtype), copy=True).contiguous())
        del ctx.pull  # frees the activations
        return None, None, None, None, None, dx.to(dh.dtype), *ctx.sums


class _OnlyRows(OnRows):
    """A product whose other rows nothing reads, so that they may be 0 in the forward pass too."""

    def _spread(self, y: Tensor, like: Tensor) -> Tensor:
        return y.new_zeros(len(like), y.shape[1]).index_copy_(0, self._rows, y)

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        skip = skip if skip is None else skip[self._rows]
        return self._spread(self._product.apply(x[self._rows], bias=bias, skip=skip), x)

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        z, m = self._product.apply_gelu(x[self._rows], keep=keep)
        m = self._spread(m, x)
        return self._spread(z, x) if keep else m, m


class _DeadEnd:
    """A product whose input's cotangent nothing needs, and so is given as 0."""

    def __init__(self, product: Product, width: int) -> None:
        self.apply, self.apply_gelu = product.apply, product.apply_gelu
        self.accumulate, self._width = product.accumulate, width

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        return dy.new_zeros(len(dy), self._width) if into is None else into


def _dead_ends(
    layer: Layer,
    products: Mapping[str, Product],
    recorded: Collection[str],
    tables: list[Tensor | None],
) -> dict[str, Any]:
    """In the lowest layer, a backward pass ends at the first product that is recorded."""
    found, block = {}, layer.block
    in_attention = any(table is not None and table.requires_grad for table in tables)
    for name, modules in block.PRODUCTS.items():
        weight: Any = layer.tensors[2 * block.MODULES.index(modules[0])]
        found[name] = _DeadEnd(products[name], weight.shape[1])
        if in_attention or any(module in recorded for module in modules):
            break
    return found
