"""Rows for an int8 product: normed, rotated and rounded. `kernels.int8` has the formula."""

import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels import int8
from imkern.on_torch.kernels.triton import deferred
from imkern.on_torch.kernels.triton.device import (
    Pointer,
    Value,
    divide,
    load,
    number,
    own_row,
    store,
)
from imkern.on_torch.kernels.triton.launch import launch, next_power_of_2
from imkern.runtime.contract import DeferredNorm, Norm, Normed

_TOP, _LEAST_PEAK = tl.constexpr(float(int8.TOP)), tl.constexpr(int8.LEAST_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # beside it, the nearest integer stands in a float's last bits


@triton.jit
def _butterfly(y: Value, RUN: tl.constexpr) -> Value:
    """Elements i and i + RUN become their sum and their difference."""
    pairs = tl.reshape(y, (y.shape[0] // (2 * RUN), 2, RUN))
    sums, is_low = tl.sum(pairs, 1)[:, None, :], tl.arange(0, 2)[None, :, None] == 0
    return tl.reshape(tl.where(is_low, sums, sums - 2 * pairs), y.shape)


@triton.jit
def _quantize(
    Skip: Pointer, Branch0: Pointer, Weight0: Pointer, Bias0: Pointer, eps0: tl.float64,
    Branch: Pointer, Weight: Pointer, Bias: Pointer, eps: tl.float64, Origin: Pointer,
    Factors: Pointer, Unit: Pointer, Rstd: Pointer, Total: Pointer, Y: Pointer, Values: Pointer,
    Scales: Pointer, WIDTH: tl.constexpr, PADDED: tl.constexpr, LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """H((y - origin) factors) as Values [rows, PADDED] times Scales. H mixes 2^LEVELS channels.

    y is LayerNorm(skip + branch), or without a Weight the skip itself. It is [rows, WIDTH].
    """
    row, columns, at, inside = own_row(WIDTH, BLOCK)
    y = load(Skip, at, inside)
    if Weight is not None:
        y = deferred.add_norm(y, Branch0, Weight0, Bias0, eps0, columns, at, WIDTH)
        if Branch is not None:
            y += load(Branch, at, inside)
        store(Total, at, inside, y)
        unit, rstd = deferred.normalise(y, inside, eps, WIDTH)
        if Unit is not None:
            store(Unit, at, inside, unit)
            tl.store(Rstd + row, rstd)
        y = unit * load(Weight, columns, inside)
        if Bias is not None:
            y += load(Bias, columns, inside)
        store(Y, at, inside, y)
    if Origin is not None:
        y -= load(Origin, at, inside)
    y *= load(Factors, columns, inside)
    for level in tl.static_range(LEVELS):
        y = _butterfly(y, 1 << level)
    # Sizes compare as their bits do, and there NaN is larger than any number.
    sizes, least = y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, number(_LEAST_PEAK, y)
    peak = tl.maximum(tl.max(sizes), least.to(tl.int32, bitcast=True)).to(y.dtype, bitcast=True)
    rounded = (y * divide(number(_TOP, y), peak) + _ROUNDER).to(tl.int32, bitcast=True)
    tl.store(Values + row * PADDED + columns, rounded.to(tl.int8), mask=columns < PADDED)
    tl.store(Scales + row, peak * (1 / _TOP))


def quantize_into(
    skip: Tensor | DeferredNorm,
    branch: Tensor | None,
    norm: Norm | None,
    origin: Tensor | None,
    factors: Tensor,
    normed: Normed | None,
    total: Tensor | None,
    y: Tensor | None,
    quantized: int8.Quantized,
) -> None:
    """As `norm_into`, but without a norm it takes the skip as it is. Rows may have any width."""
    (rows, padded), width = quantized.values.shape, len(factors)
    block, last = next_power_of_2(padded), norm[:3] if norm else (None, None, 0.0)
    launch(
        _quantize,
        (rows,),
        *(*deferred.terms(skip, 1), branch, *last, origin, factors),
        *(*(normed or (None, None)), total, y, *quantized),
        WIDTH=width,
        PADDED=padded,
        LEVELS=int8.group_of(width).bit_length() - 1,
        BLOCK=block,
        num_warps=min(max(block // 1024, 1), 32),
    )
