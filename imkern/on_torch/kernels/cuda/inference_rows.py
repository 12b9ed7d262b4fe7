"""The row kernels of `kernels.triton.chosen_rows`, from inference.cu and quantize.cu."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from imkern.on_torch.kernels.int8 import Quantized, group_of
from imkern.on_torch.kernels.triton.quantize import quantize_into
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
from imkern.runtime.engine.spec import leaves


class InferenceRows:
    MAX_WIDTH = 4096  # kMaxWidth in kernels.h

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

    def quantize_into(
        self,
        skip: Tensor | DeferredNorm,
        branch: Tensor | None,
        norm: Norm | None,
        origin: Tensor | None,
        factors: Tensor,
        normed: Normed | None,
        total: Tensor | None,
        y: Tensor | None,
        quantized: Quantized,
    ) -> None:
        if len(factors) > self.MAX_WIDTH:  # as the feed-forward rows of the largest models are
            return quantize_into(skip, branch, norm, origin, factors, normed, total, y, quantized)
        unit, rstd = normed or (None, None)
        matrices = (
            own for own in leaves((skip, branch, origin, unit, y), Tensor) if own.dim() == 2
        )
        operand = min(matrices, key=lambda matrix: matrix.itemsize)
        self._on(factors.device).inference_quantize(
            *(operand, (skip, branch, norm) if norm else skip, origin, factors),
            *(group_of(len(factors)), unit, rstd, total, y),
            *(quantized.values.view(torch.int64), quantized.scales),
        )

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
