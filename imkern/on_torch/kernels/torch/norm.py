"""Dropout, the residual sum and LayerNorm."""

import torch
from torch import Tensor

from imkern.on_torch.kernels.torch.dropout import drop
from imkern.on_torch.kernels.torch.step import bare_residual, bare_residual_tangent
from imkern.runtime.contract import Branches, DualPrecision, Field, Norm, Normed, Residual


def _mean(x: Tensor) -> Tensor:
    return x.mean(1, keepdim=True)


def _join(skip: Tensor, branch: Tensor | None, norm: Norm) -> Tensor:
    return skip if branch is None else skip + drop(branch.to(skip.dtype), norm.dropout)


def _split(ds: Tensor, norm: Norm, operand: torch.dtype) -> Branches:
    return Branches(ds, drop(ds, norm.dropout).to(operand, copy=True))


def _project(normed: Normed, w: Tensor) -> Tensor:
    """The Jacobian of the unit rows, which is symmetric, applied to w."""
    return normed.rstd[:, None] * (w - _mean(w) - normed.unit * _mean(w * normed.unit))


def _forward(total: Tensor, norm: Norm) -> tuple[Tensor, Normed]:
    unit, _, rstd = torch.native_layer_norm(total, total.shape[1:], None, None, norm.eps)
    y = unit * norm.weight if norm.bias is None else torch.addcmul(norm.bias, unit, norm.weight)
    return y, Normed(unit, rstd[:, 0])


def _jvp(normed: Normed, ttotal: Tensor, norm: Norm) -> tuple[Tensor, Normed]:
    tunit = _project(normed, ttotal)
    tlog_rstd = -normed.rstd * (ttotal * normed.unit).mean(1)
    return norm.weight * tunit, Normed(tunit, tlog_rstd)


def _vjp_tangent(normed: Normed, dy: Tensor, tnormed: Normed, tdy: Tensor, norm: Norm) -> Tensor:
    (unit, rstd), (tunit, tlog_rstd) = normed, tnormed
    dunit = norm.weight * dy
    linear = _project(normed, norm.weight * tdy + tlog_rstd[:, None] * dunit)
    bend = tunit * _mean(dunit * unit) + unit * _mean(dunit * tunit)
    return linear - rstd[:, None] * bend


def layer_norm(x: Tensor, skip: Tensor | None, norm: Norm) -> Tensor:
    """LayerNorm(x + skip)."""
    total = x if skip is None else x + skip
    return torch.nn.functional.layer_norm(total, x.shape[1:], norm.weight, norm.bias, norm.eps)


def add_norm(s: Branches, norm: Norm) -> tuple[DualPrecision, Normed]:
    y, normed = _forward(_join(*s, norm), norm)
    return DualPrecision(y, y.to(s.branch.dtype)), normed


def add_norm_vjp(normed: Normed, dy: Tensor, norm: Norm, operand: torch.dtype) -> Branches:
    return _split(_project(normed, norm.weight * dy), norm, operand)


def add_norm_jvp(normed: Normed, ts: Branches, norm: Norm) -> tuple[DualPrecision, Normed]:
    ty, tnormed = _jvp(normed, _join(*ts, norm), norm)
    return DualPrecision(ty, ty.to(ts.branch.dtype)), tnormed


def add_norm_vjp_tangent(
    normed: Normed, dy: Tensor, tnormed: Normed, tdy: Tensor, norm: Norm, operand: torch.dtype
) -> Branches:
    return _split(_vjp_tangent(normed, dy, tnormed, tdy, norm), norm, operand)


def pre_norm(
    skip: Tensor, branch: Tensor | None, norm: Norm, operand: torch.dtype
) -> tuple[Branches, Normed]:
    y, normed = _forward(total := _join(skip, branch, norm), norm)
    return Branches(total, y.to(operand)), normed


def pre_norm_vjp(normed: Normed, dy: Branches, norm: Norm) -> Branches:
    return _split(dy.skip + _project(normed, norm.weight * dy.branch), norm, dy.branch.dtype)


def pre_norm_jvp(
    normed: Normed, tskip: Tensor, tbranch: Tensor | None, norm: Norm, operand: torch.dtype
) -> tuple[Branches, Normed]:
    ty, tnormed = _jvp(normed, ttotal := _join(tskip, tbranch, norm), norm)
    return Branches(ttotal, ty.to(operand)), tnormed


def pre_norm_vjp_tangent(
    normed: Normed, dbranch: Tensor, tnormed: Normed, tdy: Branches, norm: Norm
) -> Branches:
    tds = tdy.skip + _vjp_tangent(normed, dbranch, tnormed, tdy.branch, norm)
    return _split(tds, norm, dbranch.dtype)


def residual(
    s: Branches, h: Tensor, x: Tensor, norm: Norm, field: Field
) -> tuple[Residual, Normed, Branches]:
    y, normed = add_norm(s, norm)
    out = bare_residual(y.state, h, x, field, h.dtype)[0]
    return out, normed, add_norm_vjp(normed, out.r, norm, s.branch.dtype)


def residual_tangent(
    normed: Normed, r: Tensor, ts: Branches, v: Tensor, k: Tensor | None, norm: Norm, field: Field
) -> tuple[Tensor, Normed, Branches]:
    ty, tnormed = add_norm_jvp(normed, ts, norm)
    u = bare_residual_tangent(ty.state, r, v, k, field, v.dtype).state
    return u, tnormed, add_norm_vjp_tangent(normed, r, tnormed, u, norm, ts.branch.dtype)
