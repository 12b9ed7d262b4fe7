"""Recording a weight's (cotangent, input) pairs in one backward pass over a batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from imkern.connection.op import make_solver
from imkern.connection.plan import Plan
from imkern.connection.solver import Solver
from imkern.connection.weights import MODULES, Gradient
from imkern.kernels import backends
from imkern.kernels.contract import Sequences, state_dtype
from imkern.models.layer import IMLayer
from imkern.warp.linearise.unrolling import unrolled
from imkern.warp.structure import matrix

Terms = tuple[Tensor, Tensor, Tensor]  # e, v, and the row of the batch that owns each


class PairRecorder:
    """Within `attached`, run one batch and hand the sum of its gaps to `pull`."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        self._linear: Any = model.get_submodule(layer)
        self._block: IMLayer | None = None
        for name, block in model.named_modules():
            inside = isinstance(block, IMLayer) and layer.startswith(f"{name}.")
            if inside and block.im_setup.fusable_parts(block):
                paths = [block.im_setup.paths.modules[part] for part in MODULES]
                self._block, self._slot = block, 2 * paths.index(layer.removeprefix(f"{name}."))
        self._leaf = torch.zeros((), requires_grad=True)
        self._owner: Tensor | None = None
        self.pairs: list[tuple[Tensor, Tensor]] | None = None  # a list only during `pull`

    @contextmanager
    def attached(self) -> Iterator[None]:
        if (block := self._block) is None:
            self._linear.forward = self._forward
        else:
            setup, block.im_setup = block.im_setup, replace(block.im_setup, connect=self._connect)
        try:
            yield
        finally:
            if block is None:
                del self._linear.forward
            else:
                block.im_setup = setup

    def pull(self, total: Tensor, rows: int) -> Iterator[Terms]:
        """Terms whose cotangent is zero, as on padding, are left out."""
        pairs = self.pairs = []
        if total.requires_grad:  # an expert that no token chose is never called
            torch.autograd.grad(total, self._leaf, allow_unused=True)
        self.pairs = None
        for e, v in pairs:
            e, v, owner = e.flatten(0, -2), v.flatten(0, -2), self._owner
            if owner is None:
                owner = torch.arange(len(e), device=e.device) * rows // max(len(e), 1)
            kept, dtype = e.ne(0).any(1).nonzero()[:, 0], state_dtype(e.dtype)
            yield e[kept].to(dtype), v[kept].to(dtype), owner[kept]

    def _forward(self, x: Tensor) -> Tensor:
        y: Tensor = _RecordedProduct.apply(x, self._leaf, matrix(self._linear), self, False)
        return y if self._linear.bias is None else y + self._linear.bias

    def _connect(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        offsets: Tensor,
        seed: Tensor | None,
        max_length: int,
        plan: Plan,
    ) -> Tensor:
        plan = plan._replace(save="iterates" if plan.steps else "everything")
        self._owner = Sequences(offsets, len(x), max_length).owner
        return unrolled(self._record, x, weights, offsets, seed, max_length, plan)

    def _record(self, x: Tensor, weights: Sequence[Tensor], *others: Any) -> Tensor:
        recorded: list[tuple[Tensor, Tensor]] = []
        grads: list[Gradient] = [recorded if i == self._slot else None for i in range(len(weights))]
        kernels = backends.load(others[-1].backend, x.device)
        solver = make_solver(kernels, x.detach(), weights, grads, *others)
        h: Tensor = _RecordedLayer.apply(x, self._leaf, solver, recorded, self)
        return h


class _RecordedLayer(torch.autograd.Function):
    """A fused layer, whose own backward pass records the pairs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leaf: Tensor, solver: Solver, recorded: Any, recorder: PairRecorder
    ) -> Tensor:
        h, saved = solver.solve()
        ctx.kept = solver, saved, recorded, recorder
        return h.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Any, ...]:
        (solver, saved, recorded, recorder), ctx.kept = ctx.kept, None
        dx = solver.backward(dh.to(state_dtype(dh.dtype)).contiguous(), saved)
        recorder.pairs += recorded
        return dx.to(dh.dtype), None, None, None, None


class _RecordedProduct(torch.autograd.Function):
    """x Wᵀ, or x W. An inner loop that runs by autograd uses the weight in both ways."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leaf: Tensor, w: Tensor, recorder: PairRecorder, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, leaf, w)
        ctx.recorder, ctx.transposed = recorder, transposed
        return x @ (w if transposed else w.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, leaf, w = ctx.saved_tensors
        if ctx.recorder.pairs is not None:
            ctx.recorder.pairs.append((x, dy) if ctx.transposed else (dy, x))
        wanted = ctx.needs_input_grad[0]
        dx = (
            _RecordedProduct.apply(dy, leaf, w, ctx.recorder, not ctx.transposed)
            if wanted
            else None
        )
        return dx, None, None, None, None
