"""Dropout, the residual sum and LayerNorm."""

import torch
from torch import Tensor

from imkern.kernels.contract import DualPrecision, Field, Norm, Normed, Residual, Split
from imkern.kernels.torch.dropout import drop
from imkern.kernels.torch.step import minus_field


def _mean(x: Tensor) -> Tensor:
    return x.mean(1, keepdim=True)


def _join(s: Split, norm: Norm) -> Tensor:
    return s.skip + drop(s.branch.to(s.skip.dtype), norm.dropout)


def _split(ds: Tensor, norm: Norm, operand: torch.dtype) -> Split:
    return Split(ds, drop(ds, norm.dropout).to(operand, copy=True))


def _project(normed: Normed, w: Tensor) -> Tensor:
    """The Jacobian of the unit rows, which is symmetric, applied to w."""
    return normed.rstd[:, None] * (w - _mean(w) - normed.unit * _mean(w * normed.unit))


def add_norm(s: Split, norm: Norm) -> tuple[DualPrecision, Normed]:
    total = _join(s, norm)
    unit, _, rstd = torch.native_layer_norm(total, total.shape[1:], None, None, norm.eps)
    y = torch.addcmul(norm.bias, unit, norm.weight)
    return DualPrecision(y, y.to(s.branch.dtype)), Normed(unit, rstd[:, 0])


def add_norm_vjp(normed: Normed, dy: Tensor, norm: Norm, operand: torch.dtype) -> Split:
    return _split(_project(normed, norm.weight * dy), norm, operand)


def add_norm_jvp(normed: Normed, ts: Split, norm: Norm) -> tuple[DualPrecision, Normed]:
    ttotal = _join(ts, norm)
    tunit = _project(normed, ttotal)
    tlog_rstd = -normed.rstd * (ttotal * normed.unit).mean(1)
    ty = norm.weight * tunit
    return DualPrecision(ty, ty.to(ts.branch.dtype)), Normed(tunit, tlog_rstd)


def add_norm_vjp_tangent(
    normed: Normed, dy: Tensor, tnormed: Normed, tdy: Tensor, norm: Norm, operand: torch.dtype
) -> Split:
    (unit, rstd), (tunit, tlog_rstd) = normed, tnormed
    dunit = norm.weight * dy
    linear = _project(normed, norm.weight * tdy + tlog_rstd[:, None] * dunit)
    bend = tunit * _mean(dunit * unit) + unit * _mean(dunit * tunit)
    return _split(linear - rstd[:, None] * bend, norm, operand)


def residual(
    s: Split, h: Tensor, x: Tensor, norm: Norm, field: Field
) -> tuple[Residual, Normed, Split]:
    y, normed = add_norm(s, norm)
    r = minus_field(h - x, y.state, h, field)
    return Residual(r, r.square().sum(1)), normed, add_norm_vjp(normed, r, norm, s.branch.dtype)


def residual_tangent(
    normed: Normed, r: Tensor, ts: Split, v: Tensor, k: Tensor | None, norm: Norm, field: Field
) -> tuple[Tensor, Normed, Split]:
    ty, tnormed = add_norm_jvp(normed, ts, norm)
    u = minus_field(v if k is None else v + k[:, None] * r, ty.state, v, field)
    return u, tnormed, add_norm_vjp_tangent(normed, r, tnormed, u, norm, ts.branch.dtype)
