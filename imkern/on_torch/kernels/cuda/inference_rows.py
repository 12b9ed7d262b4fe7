"""The row kernels of `kernels.triton.inference`, from csrc/cuda/inference.cu."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from imkern.on_torch.kernels.triton.step import sequence_sums
from imkern.runtime.contract import (
    DeferredNorm,
    DualPrecision,
    Field,
    Norm,
    Normed,
    Residual,
    Sequences,
)


class InferenceRows:
    def __init__(self, library: Callable[[torch.device], ModuleType]) -> None:
        self._on = library

    def norm_into(
        self,
        skip: Tensor | DeferredNorm,
        branch: Tensor | None,
        norm: Norm,
        normed: Normed | None,
        total: Tensor | None,
        y: Tensor,
    ) -> None:
        operand, (unit, rstd) = y if branch is None else branch, normed or (None, None)
        self._on(y.device).inference_norm(operand, (skip, branch, norm), unit, rstd, total, y)

    def norm_vjp_into(
        self, normed: Normed, dy: Tensor, dtotal: Tensor | None, norm: Norm, ds: Tensor
    ) -> None:
        self._on(dy.device).inference_norm_vjp(*normed, dy, dtotal, norm, ds)

    def residual_into(
        self, y: DeferredNorm, h: Tensor, x: Tensor, field: Field, out: Residual, ds: Tensor
    ) -> None:
        self._on(h.device).inference_residual(*out, y, h, x, field, ds)

    def bare_residual_into(
        self, y: Tensor, h: Tensor, x: Tensor, field: Field, out: Residual
    ) -> None:
        self._on(h.device).inference_residual(*out, y, h, x, field, None)

    def explicit_step_into(
        self, y: Tensor | DeferredNorm, x: Tensor, field: Field, h: DualPrecision
    ) -> None:
        operand = min(x, h.operand, key=lambda tensor: tensor.itemsize)
        self._on(x.device).inference_explicit_step(operand, y, x, field, h)

    def slope_into(self, r: Tensor, dh: Tensor, field: Field, g: Tensor, shares: Tensor) -> None:
        self._on(r.device).inference_slope(r, dh, field, g, shares.view(-1))

    def update_into(
        self,
        h: Tensor,
        g: Tensor,
        squares: Tensor | None,
        shares: Tensor,
        lr: float,
        sequences: Sequences | None,
        after: DualPrecision,
    ) -> None:
        sums = None
        if sequences and squares is not None:
            sums = *(sequence_sums(own, sequences) for own in (squares, shares)), sequences.owner
        self._on(h.device).inference_update(g, h, *(sums or [None] * 3), lr, after)
