"""Recording weights' (cotangent, input) pairs in one backward pass over a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from imkern.on_torch.autograd.layer import Layer
from imkern.on_transformers.layer import FusedLayer
from imkern.on_transformers.patch import overriding
from imkern.on_transformers.relative import read_relative
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import Relative, state_dtype
from imkern.runtime.folders.positions import position_projections
from imkern.tools.warp.linearise.layer_pass import Pairs
from imkern.tools.warp.structure import matrix, substituted

Terms = tuple[Tensor, Tensor, Tensor]  # e, v, and the row of the batch that each pair belongs to


class PairRecorder:
    """Within `attached`, run one batch and pass the sum of its gaps to `backward`.

    The model's fused layers must run by a `LayerPass`.
    """

    def __init__(self, model: nn.Module, layers: Sequence[str]) -> None:
        self._linears = {layer: model.get_submodule(layer) for layer in layers}
        self._called: dict[str, Pairs] = {layer: [] for layer in layers}  # as modules
        # Of each Linear that the kernels multiply by, the pairs of the block's modules in it.
        self.on_kernels: dict[str, dict[str, Pairs]] = {}
        self._fused: dict[FusedLayer, list[str]] = {}  # with the Linears that each holds
        self._eager: list[FusedLayer] = []
        for name, module in model.named_modules():
            if isinstance(module, FusedLayer):
                self._take(module, f"{name}.")
        # Differentiating by this leaf runs the backward pass without forming a weight's gradient.
        self._leaf = torch.zeros((), requires_grad=True)
        self._owner = torch.empty(0)  # the row of each of a fused layer's tokens

    def _take(self, module: FusedLayer, prefix: str) -> None:
        setup = module.im_setup
        paths = {own: own.removeprefix(prefix) for own in self._linears if own.startswith(prefix)}
        parts = {layer: setup.paths.modules_in(path) for layer, path in paths.items()}
        for_tables = position_projections(setup.paths)
        if not all(parts[layer] or layer.rpartition(".")[2] in for_tables for layer in paths):
            self._eager.append(module)  # as for an adapter's Linear, which the kernels never see
        elif paths and setup.read_or_warn(module):
            self._fused[module] = [*paths]
            self.on_kernels |= {
                layer: {name: [] for name in names} for layer, names in parts.items() if names
            }

    def attached(self, *, positions: bool = True) -> ExitStack:
        """DeBERTa's Linears also project its `positions`, which all rows of a batch share.

        With those, such a Linear's pairs are right only for a batch of one row.
        """
        undo, held = overriding(self._eager, eager=True), set[str]()
        for module, layers in self._fused.items():
            pairs = {n: own for at in layers for n, own in self.on_kernels.get(at, {}).items()}
            run = partial(self._run_fused, module.im_setup.run, pairs)
            tables = partial(self._read_tables, layers if positions else ())
            undo.enter_context(overriding([module], run=run, tables=tables))
            held.update(layers)
        undo.enter_context(self._recording([own for own in self._linears if own not in held]))
        return undo

    def backward(self, total: Tensor, rows: int) -> Iterator[tuple[str, Terms]]:
        """Each Linear's name, with its terms. Those with a cotangent of 0 are left out."""
        for pairs in self._called.values():
            pairs.clear()  # an inner loop that runs by autograd records in the forward pass too
        if total.requires_grad:  # an expert that no token chose is never called
            torch.autograd.grad(total, self._leaf, allow_unused=True)
        for layer in self._linears:
            for e, v, owner in self._pairs(layer, rows):
                kept, dtype = e.ne(0).any(1).nonzero()[:, 0], state_dtype(e.dtype)
                if len(kept) < len(e):
                    e, v, owner = e[kept], v[kept], owner[kept]
                yield layer, (e.to(dtype), v.to(dtype), owner)

    def _pairs(self, layer: str, rows: int) -> Iterator[Terms]:
        for e, v in self._called[layer]:
            e, v = e.flatten(0, -2), v.flatten(0, -2)
            yield e, v, torch.arange(len(e), device=e.device) * rows // max(len(e), 1)
        parts = self.on_kernels.get(layer, {}).values()
        for (e, v), *others in zip(*parts, strict=True):
            if others:  # the first DeBERTa's Linear has each head's q, k and v together
                heads = next(iter(self._fused)).im_setup.heads
                blocks = [own.unflatten(1, (heads, -1)) for own in (e, *(e for e, _ in others))]
                e = torch.stack(blocks, 2).flatten(1)
            yield e, v, self._owner
        for pairs in self._called[layer], *parts:
            pairs.clear()

    def _recording(self, layers: Sequence[str]) -> ExitStack:
        undo = ExitStack()
        for layer in layers:
            undo.enter_context(
                substituted([self._linears[layer]], partial(self._run_linear, layer))
            )
        return undo

    def _run_linear(self, layer: str, x: Tensor) -> Tensor:
        linear, pairs = self._linears[layer], self._called[layer]
        y: Tensor = _RecordedProduct.apply(x, self._leaf, matrix(linear), pairs, False)
        return y + bias if isinstance(bias := linear.bias, Tensor) else y

    def _read_tables(self, layers: Sequence[str], *given: Any) -> Relative | None:
        with self._recording(layers):
            return read_relative(*given)

    def _run_fused(
        self,
        run: Callable[..., Tensor],
        pairs: dict[str, Pairs],
        layer: Layer,
        x: Tensor,
        packing: Packing,
        *,
        recompute: bool,
    ) -> Tensor:
        self._owner = packing.sequences.owner
        return run(layer, x, packing, recompute=recompute, pairs=pairs, leaf=self._leaf)


class _RecordedProduct(torch.autograd.Function):
    """x Wᵀ, or x W. An inner loop that runs by autograd uses the weight in both ways."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leaf: Tensor, w: Tensor, pairs: Pairs, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, leaf, w)
        ctx.pairs, ctx.transposed = pairs, transposed
        return x @ (w if transposed else w.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, leaf, w = ctx.saved_tensors
        ctx.pairs.append((x, dy) if ctx.transposed else (dy, x))
        dx = None
        if ctx.needs_input_grad[0]:
            dx = _RecordedProduct.apply(dy, leaf, w, ctx.pairs, not ctx.transposed)
        return dx, None, None, None, None
