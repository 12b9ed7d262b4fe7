"""Recording a weight's (cotangent, input) pairs in one backward pass over a batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from imkern.on_torch.autograd.layer import Layer
from imkern.on_transformers.layer import FusedLayer
from imkern.on_transformers.patch import overriding
from imkern.runtime import backends
from imkern.runtime.blocks.block import Packing
from imkern.runtime.blocks.weights import Gradient
from imkern.runtime.contract import state_dtype
from imkern.runtime.solvers.equation import Equation
from imkern.runtime.solvers.solver import EVERYTHING, ITERATES, Solver
from imkern.tools.warp.linearise.unrolling import unrolled
from imkern.tools.warp.structure import matrix, substituted

Pairs = list[tuple[Tensor, Tensor]]
Terms = tuple[Tensor, Tensor, Tensor]  # e, v, and the row of the batch that each pair belongs to


class PairRecorder:
    """Within `attached`, run one batch and pass the sum of its gaps to `backward`."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        self._linear = model.get_submodule(layer)
        self._fused: list[nn.Module] = []  # the fused layer that holds the Linear, if there is one
        for name, module in model.named_modules():
            if not (isinstance(module, FusedLayer) and layer.startswith(f"{name}.")):
                continue
            if (slot := module.im_setup.slot(layer.removeprefix(f"{name}."))) is None:
                overriding([module], eager=True)  # the kernels would miss some of its pairs
            elif module.im_setup.read_or_warn(module):
                self._fused, self._slot = [module], slot
        # Differentiating by this leaf runs the backward pass without forming the weight's gradient.
        self._leaf = torch.zeros((), requires_grad=True)
        self._owner: Tensor | None = None  # each token's row, if the batch is packed
        self._pairs: Pairs = []

    def attached(self) -> AbstractContextManager[object]:
        if self._fused:
            return overriding(self._fused, run=self._run_fused)
        return substituted([self._linear], self._run_linear)

    def backward(self, total: Tensor, rows: int) -> Iterator[Terms]:
        """Pairs whose cotangent is zero, as on padding, are left out."""
        self._pairs.clear()  # an inner loop that runs by autograd records in the forward pass too
        if total.requires_grad:  # an expert that no token chose is never called
            torch.autograd.grad(total, self._leaf, allow_unused=True)
        for e, v in self._pairs:
            e, v, owner = e.flatten(0, -2), v.flatten(0, -2), self._owner
            if owner is None:
                owner = torch.arange(len(e), device=e.device) * rows // max(len(e), 1)
            kept, dtype = e.ne(0).any(1).nonzero()[:, 0], state_dtype(e.dtype)
            yield e[kept].to(dtype), v[kept].to(dtype), owner[kept]
        self._pairs.clear()

    def _run_linear(self, x: Tensor) -> Tensor:
        y: Tensor = _RecordedProduct.apply(x, self._leaf, matrix(self._linear), self._pairs, False)
        return y + bias if isinstance(bias := self._linear.bias, Tensor) else y

    def _run_fused(self, layer: Layer, x: Tensor, packing: Packing, *, recompute: bool) -> Tensor:
        def recording(layer: Layer, x: Tensor) -> Tensor:
            grads: list[Gradient] = [None] * len(layer.tensors)
            grads[self._slot] = self._pairs
            weights = layer.bind(backends.load(layer.backend, x.device), grads)
            equation = layer.equation(x.detach(), packing, None, weights)
            h: Tensor = _RecordedLayer.apply(x, self._leaf, layer.solver, equation)
            return h

        self._owner = packing.sequences.owner
        return unrolled(recording, layer, x, packing)


class _RecordedLayer(torch.autograd.Function):
    """A fused layer, whose own backward pass records the pairs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, leaf: Tensor, solver: Solver, equation: Equation) -> Tensor:
        save = EVERYTHING if solver.config is None else ITERATES
        h, saved = solver.solve(equation, save)
        ctx.run_backward = partial(solver.backward, equation, saved=saved, save=save)
        return h.to(x.dtype, copy=True)  # h itself may be among what is saved

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.run_backward(dh.to(state_dtype(dh.dtype)).contiguous())
        del ctx.run_backward  # frees the activations
        return dx.to(dh.dtype), None, None, None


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
