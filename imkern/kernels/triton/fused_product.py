"""A matrix product and its epilogue in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from imkern.kernels.contract import Field, state_dtype
from imkern.kernels.triton.activation import derivatives
from imkern.kernels.triton.device import Pointer, Value, dot, load, store
from imkern.kernels.triton.launch import architecture, launch
from imkern.kernels.triton.step import slope
from imkern.kernels.triton.tiles import tile

SMALL = 512  # rows, up to which a product takes the small tile


class Epilogue(NamedTuple):
    """What follows y = x Wᵀ, or y = x W, in this order."""

    transposed: bool = False
    bias: bool = False
    skip: Tensor | None = None  # is added, and gives the result its precision
    z: Tensor | None = None  # times GELU's slope there
    gelu: bool = False
    keep: bool = False  # also gives what enters the GELU
    r: Tensor | None = None  # g = 2 (r - Jᵀ r), with y for the VJP; also gives shares of ‖g‖²
    field: Field = Field(0.0, 0.0)


@triton.jit
def _below(indices: Value, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    """A constant if the tiles fit exactly."""
    if LIMIT % BLOCK == 0:
        return tl.full(indices.shape, True, tl.int1)
    else:
        return indices < LIMIT


@triton.jit(do_not_specialize=["count"])
def _product(
    X: Pointer, W: Pointer, Bias: Pointer, Skip: Pointer, Z: Pointer, Before: Pointer, R: Pointer,
    scale: tl.float64, shift: tl.float64, Shares: Pointer, Out: Pointer, count: tl.int64,
    INNER: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """[count, INNER] to [count, WIDTH]. Shares has a column for each tile of a row.

    Neighbouring programs share their rows of X, and all of W stays in the L2 cache.
    """
    PARTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    STATE: tl.constexpr = tl.float64 if X.dtype.element_ty == tl.float64 else tl.float32
    top, part = (tl.program_id(0) // PARTS).to(tl.int64) * ROWS, tl.program_id(0) % PARTS
    rows, columns = tl.arange(0, ROWS), part * COLUMNS + tl.arange(0, COLUMNS)
    real = rows < tl.minimum(count - top, ROWS).to(tl.int32)
    within = _below(columns, WIDTH, COLUMNS)[None, :]
    X += top * INNER
    y = tl.zeros((ROWS, COLUMNS), STATE)
    for first in range(0, INNER, DEPTH):
        terms = first + tl.arange(0, DEPTH)
        some = _below(terms, INNER, DEPTH)
        cells = rows[:, None] * INNER + terms[None, :]
        x = tl.load(X + cells, mask=real[:, None] & some[None, :], other=0.0)
        if TRANSPOSED:
            at_w = terms[:, None] * WIDTH + columns[None, :]
        else:
            at_w = terms[:, None] + columns[None, :] * INNER
        y += dot(x, tl.load(W + at_w, mask=some[:, None] & within, other=0.0), "ieee")

    at, inside = top * WIDTH + (rows[:, None] * WIDTH + columns[None, :]), real[:, None] & within
    if Bias is not None:
        y += load(Bias, columns[None, :], within)
    if Skip is not None:
        y += load(Skip, at, inside)
    if Z is not None:
        y *= derivatives(load(Z, at, inside), W)[1]
    if GELU:
        store(Before, at, inside, y)
        y = derivatives(y, W)[0]
    if R is not None:
        y = slope(load(R, at, inside), y, scale, shift)
        store(Shares, (top + rows) * PARTS + part, real, tl.sum(y * y, 1))
    store(Out, at, inside, y)


def size_of(x: Tensor) -> str:
    return "small" if x.shape[0] <= SMALL else "large"


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, then: Epilogue
) -> tuple[Tensor, Tensor | None]:
    """The result, and what else the epilogue gives. x has the weight's dtype."""
    (count, inner), width = x.shape, weight.shape[then.transposed]
    rows, columns, depth, warps, stages = tile(f"product {size_of(x)}", architecture(x.device))
    parts = -(-width // columns)
    out = x.new_empty(count, width) if then.skip is None else torch.empty_like(then.skip)
    before = torch.empty_like(out) if then.keep else None
    shares = None if then.r is None else x.new_empty(count, parts, dtype=state_dtype(x.dtype))
    launch(
        _product,
        (-(-count // rows) * parts,),
        *(x, weight, bias if then.bias else None, then.skip, then.z, before, then.r, *then.field),
        *(shares, out, count),
        INNER=inner,
        WIDTH=width,
        TRANSPOSED=then.transposed,
        GELU=then.gelu,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_warps=warps,
        num_stages=stages,
    )
    return out, before if then.keep else shares
