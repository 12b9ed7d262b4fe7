"""y = LayerNorm(skip + dropout(branch)) in its four forms, and the two that turn a pass around.

As a pre-norm, it also hands the sum on, as Total, and may have no branch.
Matrices are [tokens, WIDTH], and a program holds ROWS rows. Columns past WIDTH load as 0, and
every mean is over a product with such a column, so they never reach a result.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels import outputs
from imkern.on_torch.kernels.triton import deferred
from imkern.on_torch.kernels.triton.device import (
    Pointer,
    Value,
    dropout_mask,
    load,
    minus_field,
    own_rows,
    row_sum,
    store,
)
from imkern.on_torch.kernels.triton.launch import (
    architecture,
    dropout_args,
    dual_args,
    launch,
    launch_rows,
    next_power_of_2,
)
from imkern.on_torch.kernels.triton.tiles import tiles
from imkern.runtime.contract import (
    Branches,
    DeferredNorm,
    DualPrecision,
    Field,
    Norm,
    Normed,
    Residual,
)

_jit = triton.jit(do_not_specialize=["site", "threshold", "count"])

Tile = tuple[Any, ...]  # the rows of a program, and its warps
_WIDEST_TILED = 1024  # a wider row has a program to itself


@triton.jit
def _project(w: Value, unit: Value, rstd: Value, WIDTH: tl.constexpr) -> Value:
    """The Jacobian of the unit row, which is symmetric, applied to w."""
    return rstd * (w - (row_sum(w) + unit * row_sum(w * unit)) * (1.0 / WIDTH))


@_jit
def _forward(
    Skip: Pointer, Branch0: Pointer, Weight0: Pointer, Bias0: Pointer, eps0: tl.float64,
    Branch: Pointer, Weight: Pointer, Bias: Pointer, eps: tl.float64, Unit: Pointer,
    Rstd: Pointer, Y: Pointer, YOperand: Pointer, H: Pointer, X: Pointer, scale: tl.float64,
    shift: tl.float64, Squares: Pointer, DSkip: Pointer, DBranch: Pointer, Seed: Pointer,
    site: tl.int32, threshold: tl.int32, boost: tl.float64, Total: Pointer, count: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The norm. Given h and x, Y gets r = h - x - f(h) instead, and its VJP follows.

    With Branch0, the skip is itself a norm that was deferred.
    """
    row, columns, at, inside = own_rows(count, WIDTH, BLOCK, ROWS)
    skip, weight = load(Skip, at, inside), load(Weight, columns, inside)
    skip = deferred.add_norm(skip, Branch0, Weight0, Bias0, eps0, columns, at, WIDTH)
    mask = dropout_mask(Seed, site, threshold, boost, row, columns, skip)
    total = skip if Branch is None else skip + mask * load(Branch, at, inside)
    store(Total, at, inside, total)
    unit, rstd = deferred.normalise(total, inside, eps, WIDTH)
    if Unit is not None:
        store(Unit, at, inside, unit)
        tl.store(Rstd + row, rstd)
    y = unit * weight if Bias is None else unit * weight + load(Bias, columns, inside)
    if H is not None:
        h = load(H, at, inside)
        y = minus_field(h - load(X, at, inside), y, h, scale, shift)
        tl.store(Squares + row, row_sum(y * y))
        ds = _project(weight * y, unit, rstd, WIDTH)
        store(DSkip, at, inside, ds)
        store(DBranch, at, inside, mask * ds)
    store(Y, at, inside, y)
    store(YOperand, at, inside, y)


@triton.jit
def _project_tangent(
    dunit: Value, tdunit: Value, unit: Value, rstd: Value, tunit: Value, tlog_rstd: Value,
    WIDTH: tl.constexpr,
) -> Value:  # fmt: skip
    """The tangent of `_project(dunit)`."""
    bend = (tunit * row_sum(dunit * unit) + unit * row_sum(dunit * tunit)) * (1.0 / WIDTH)
    return _project(tdunit + tlog_rstd * dunit, unit, rstd, WIDTH) - rstd * bend


@_jit
def _vjp(
    Unit: Pointer, Rstd: Pointer, DY: Pointer, Weight: Pointer, TUnit: Pointer, TLogRstd: Pointer,
    TDY: Pointer, DSkip: Pointer, DBranch: Pointer, Seed: Pointer, site: tl.int32,
    threshold: tl.int32, boost: tl.float64, Total: Pointer, count: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The VJP of dy or, given tangents, its tangent. Total is what comes back to the sum itself."""
    row, columns, at, inside = own_rows(count, WIDTH, BLOCK, ROWS)
    unit, rstd, weight = load(Unit, at, inside), tl.load(Rstd + row), load(Weight, columns, inside)
    dunit = weight * load(DY, at, inside)
    if TDY is None:
        ds = _project(dunit, unit, rstd, WIDTH)
    else:
        tdunit, tunit = weight * load(TDY, at, inside), load(TUnit, at, inside)
        ds = _project_tangent(dunit, tdunit, unit, rstd, tunit, tl.load(TLogRstd + row), WIDTH)
    if Total is not None:
        ds += load(Total, at, inside)
    store(DSkip, at, inside, ds)
    mask = dropout_mask(Seed, site, threshold, boost, row, columns, ds)
    store(DBranch, at, inside, mask * ds)


@_jit
def _jvp(
    Unit: Pointer, Rstd: Pointer, TSkip: Pointer, TBranch: Pointer, Weight: Pointer, TUnit: Pointer,
    TLogRstd: Pointer, TY: Pointer, TYOperand: Pointer, R: Pointer, V: Pointer, K: Pointer,
    scale: tl.float64, shift: tl.float64, TDSkip: Pointer, TDBranch: Pointer, Seed: Pointer,
    site: tl.int32, threshold: tl.int32, boost: tl.float64, Total: Pointer, count: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The JVP. Given r and v, TY gets u = v - J v + k r instead, and the VJP's tangent follows."""
    row, columns, at, inside = own_rows(count, WIDTH, BLOCK, ROWS)
    unit, rstd, weight = load(Unit, at, inside), tl.load(Rstd + row), load(Weight, columns, inside)
    mask = dropout_mask(Seed, site, threshold, boost, row, columns, unit)
    ttotal = load(TSkip, at, inside)
    if TBranch is not None:
        ttotal += mask * load(TBranch, at, inside)
    store(Total, at, inside, ttotal)
    tunit = _project(ttotal, unit, rstd, WIDTH)
    tlog_rstd = -rstd * row_sum(ttotal * unit) * (1.0 / WIDTH)
    store(TUnit, at, inside, tunit)
    tl.store(TLogRstd + row, tlog_rstd)
    ty = weight * tunit
    if R is not None:
        r, v = load(R, at, inside), load(V, at, inside)
        ty = minus_field(v, ty, v, scale, shift)
        if K is not None:
            ty += tl.load(K + row) * r
        tds = _project_tangent(weight * r, weight * ty, unit, rstd, tunit, tlog_rstd, WIDTH)
        store(TDSkip, at, inside, tds)
        store(TDBranch, at, inside, mask * tds)
    store(TY, at, inside, ty)
    store(TYOperand, at, inside, ty)


_NO_RESIDUAL = (None, None, 0.0, 0.0, None, None, None)
_NO_RESIDUAL_TANGENT = (None, None, None, 0.0, 0.0, None, None)


def tiles_for(rows: Tensor) -> list[Tile]:
    """Several rows in a program share its loads of the weights, but their sums need barriers."""
    return tiles("norm", architecture(rows.device)) if rows.shape[1] <= _WIDEST_TILED else [(1, 1)]


def _launch(
    kernel: Any, norm: Norm, *given: Any, total: Tensor | None = None, tile: Tile | None = None
) -> None:
    (count, width), (rows, warps) = given[0].shape, tile or tiles_for(given[0])[0]
    arguments: tuple[Any, ...] = *given, *dropout_args(norm.dropout), total, count
    if rows == 1:
        launch_rows(kernel, *arguments, ROWS=1)
    else:
        shape = {"WIDTH": width, "BLOCK": next_power_of_2(width), "ROWS": rows}
        launch(kernel, (-(-count // rows),), *arguments, **shape, num_warps=warps)


# These three serve `inference` too. Their matrices may be in either precision.


def norm_into(
    skip: Tensor | DeferredNorm,
    branch: Tensor | None,
    norm: Norm,
    normed: Normed | None,
    total: Tensor | None,
    y: Tensor,
    operand: Tensor | None = None,
    tile: Tile | None = None,
) -> None:
    plain = (*deferred.terms(skip, 1), branch, *norm[:3], *(normed or (None, None)), y, operand)
    _launch(_forward, norm, *plain, *_NO_RESIDUAL, total=total, tile=tile)


def norm_vjp_into(
    normed: Normed,
    dy: Tensor,
    dtotal: Tensor | None,
    norm: Norm,
    dskip: Tensor,
    dbranch: Tensor | None = None,
    tile: Tile | None = None,
) -> None:
    plain = (*normed, dy, norm.weight, None, None, None, dskip, dbranch)
    _launch(_vjp, norm, *plain, total=dtotal, tile=tile)


def residual_into(
    y: DeferredNorm,
    h: Tensor,
    x: Tensor,
    field: Field,
    out: Residual,
    dskip: Tensor,
    dbranch: Tensor | None = None,
    normed: Normed | None = None,
    tile: Tile | None = None,
) -> None:
    plain = (*deferred.terms(y, 2), *(normed or (None, None)), out.r, None)
    _launch(_forward, y.norm, *plain, h, x, *field, out.squares, dskip, dbranch, tile=tile)


def layer_norm(x: Tensor, skip: Tensor | None, norm: Norm) -> Tensor:
    norm_into(x, skip, norm, None, None, y := torch.empty_like(x))
    return y


def add_norm(s: Branches, norm: Norm) -> tuple[DualPrecision, Normed]:
    y, normed = outputs.dual(s.skip, s.branch.dtype), outputs.normed(s.skip)
    norm_into(*s, norm, normed, None, *dual_args(y))
    return y, normed


def add_norm_vjp(normed: Normed, dy: Tensor, norm: Norm, operand: torch.dtype) -> Branches:
    ds = outputs.split(dy, operand)
    norm_vjp_into(normed, dy, None, norm, *ds)
    return ds


def add_norm_jvp(normed: Normed, ts: Branches, norm: Norm) -> tuple[DualPrecision, Normed]:
    ty, tnormed = outputs.dual(ts.skip, ts.branch.dtype), outputs.normed(ts.skip)
    _launch(_jvp, norm, *normed, *ts, norm.weight, *tnormed, *dual_args(ty), *_NO_RESIDUAL_TANGENT)
    return ty, tnormed


def add_norm_vjp_tangent(
    normed: Normed, dy: Tensor, tnormed: Normed, tdy: Tensor, norm: Norm, operand: torch.dtype
) -> Branches:
    tds = outputs.split(dy, operand)
    _launch(_vjp, norm, *normed, dy, norm.weight, *tnormed, tdy, *tds)
    return tds


def pre_norm(
    skip: Tensor, branch: Tensor | None, norm: Norm, operand: torch.dtype
) -> tuple[Branches, Normed]:
    y, normed = outputs.pre_normed(skip, branch, operand)
    norm_into(skip, branch, norm, normed, None if branch is None else y.skip, y.branch)
    return y, normed


def pre_norm_vjp(normed: Normed, dy: Branches, norm: Norm) -> Branches:
    ds = outputs.split(dy.skip, dy.branch.dtype)
    norm_vjp_into(normed, dy.branch, dy.skip, norm, *ds)
    return ds


def pre_norm_jvp(
    normed: Normed, tskip: Tensor, tbranch: Tensor | None, norm: Norm, operand: torch.dtype
) -> tuple[Branches, Normed]:
    ty, tnormed = outputs.pre_normed(tskip, tbranch, operand)
    plain = (*normed, tskip, tbranch, norm.weight, *tnormed, None, ty.branch)
    _launch(_jvp, norm, *plain, *_NO_RESIDUAL_TANGENT, total=None if tbranch is None else ty.skip)
    return ty, tnormed


def pre_norm_vjp_tangent(
    normed: Normed, dbranch: Tensor, tnormed: Normed, tdy: Branches, norm: Norm
) -> Branches:
    tds = outputs.split(tdy.skip, dbranch.dtype)
    _launch(_vjp, norm, *normed, dbranch, norm.weight, *tnormed, tdy.branch, *tds, total=tdy.skip)
    return tds


def residual(
    s: Branches, h: Tensor, x: Tensor, norm: Norm, field: Field
) -> tuple[Residual, Normed, Branches]:
    out, normed, ds = outputs.residual(h), outputs.normed(h), outputs.split(h, s.branch.dtype)
    residual_into(DeferredNorm(*s, norm), h, x, field, out, *ds, normed)
    return out, normed, ds


def residual_tangent(
    normed: Normed, r: Tensor, ts: Branches, v: Tensor, k: Tensor | None, norm: Norm, field: Field
) -> tuple[Tensor, Normed, Branches]:
    u, tnormed, tds = torch.empty_like(r), outputs.normed(r), outputs.split(r, ts.branch.dtype)
    _launch(_jvp, norm, *normed, *ts, norm.weight, *tnormed, u, None, r, v, k, *field, *tds)
    return u, tnormed, tds
