"""Gradients of biases and LayerNorm weights, summed in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels.triton.device import Pointer, load, number, take_turn
from imkern.on_torch.kernels.triton.launch import launch

_ROWS, _COLUMNS = 32, 64
_BAND = 128  # rows for each program of the first launch


@triton.jit(do_not_specialize=["rows", "band"])
def _column_sums(
    DY: Pointer, X: Pointer, Out: Pointer, rows: tl.int64, band: tl.int64, scale: tl.float64,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out[b] (+)= scale * Σ dy x over the rows of band b. x is [rows, WIDTH], or None for 1."""
    take_turn()
    b = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.minimum(b * band + band, rows)
    sums = tl.zeros((ROWS, COLUMNS), Out.dtype.element_ty)
    for first in range(b * band, end, ROWS):
        here = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        inside = (here < end) & (columns < WIDTH)[None, :]
        terms = load(DY, here * STRIDE + columns[None, :], inside)
        if X is not None:
            terms *= load(X, here * WIDTH + columns[None, :], inside)
        sums += terms
    total = tl.sum(sums, 0) * number(scale, sums)
    if ADD:
        total += load(Out, columns, columns < WIDTH)
    tl.store(Out + b * WIDTH + columns, total, mask=columns < WIDTH)


def column_sums(into: Tensor, dy: Tensor, x: Tensor | None, scale: float) -> None:
    rows, width = dy.shape
    bands, across = -(-rows // _BAND), -(-width // _COLUMNS)
    partial = into.new_empty(bands, width)
    tile = {"WIDTH": width, "ROWS": _ROWS, "COLUMNS": _COLUMNS}
    first = (dy, x, partial, rows, _BAND, 1.0)
    launch(_column_sums, (bands, across), *first, STRIDE=dy.stride(0), ADD=False, **tile)
    second = (partial, None, into, bands, bands, scale)
    launch(_column_sums, (min(bands, 1), across), *second, STRIDE=width, ADD=True, **tile)
