"""Sums over the terms of each of WARP's Jacobians. A program owns what it writes."""

import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels.triton.device import Pointer, Value, dot, load, store, take_turn
from imkern.on_torch.kernels.triton.launch import launch
from imkern.runtime.contract import Sequences

_TERMS, _RANKS, _COLUMNS = 16, 16, 128


@triton.jit
def _bounds(Offsets: Pointer, segment: Value) -> tuple[Value, Value]:
    return tl.load(Offsets + segment), tl.load(Offsets + segment + 1)


@triton.jit
def _tile(
    X: Pointer, stride: Value, rows: Value, end: Value, columns: Value, width: Value
) -> Value:
    inside = (rows < end)[:, None] & (columns < width)[None, :]
    return load(X, rows[:, None] * stride + columns[None, :], inside)


@triton.jit(do_not_specialize=["rank", "stride", "tiles"])
def _segment_outer(
    E: Pointer, V: Pointer, Out: Pointer, Offsets: Pointer, rank: tl.int64, stride: tl.int64,
    tiles: tl.int64, WIDTH: tl.constexpr, TERMS: tl.constexpr, RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A [RANKS, COLUMNS] tile of out[segment] = Σ e vᵀ."""
    take_turn()
    program = tl.program_id(0).to(tl.int64)
    segment, ranks = program // tiles, program % tiles * RANKS + tl.arange(0, RANKS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = _bounds(Offsets, segment)
    sums = tl.zeros((RANKS, COLUMNS), Out.dtype.element_ty)
    for first in range(start, end, TERMS):
        terms = first + tl.arange(0, TERMS).to(tl.int64)
        e = _tile(E, stride, terms, end, ranks, rank)
        sums += dot(tl.trans(e), _tile(V, WIDTH, terms, end, columns, WIDTH), "ieee")
    at = (segment * rank + ranks)[:, None] * WIDTH + columns[None, :]
    store(Out, at, (ranks < rank)[:, None] & (columns < WIDTH)[None, :], sums)


@triton.jit(do_not_specialize=["width", "count"], do_not_specialize_on_alignment=["Down", "Across"])
def _segment_products(
    A: Pointer, B: Pointer, Out: Pointer, Down: Pointer, Across: Pointer, width: tl.int64,
    count: tl.int64, TERMS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out[i, j] = Σ a b over segment i of the rows and j of the columns (all, with no Across)."""
    take_turn()
    program = tl.program_id(0).to(tl.int64)
    top, bottom = _bounds(Down, program // count)
    if Across is None:
        left, right = 0 * width, width
    else:
        left, right = _bounds(Across, program % count)
    sums = tl.zeros((TERMS, COLUMNS), Out.dtype.element_ty)
    for row in range(top, bottom, TERMS):
        rows = row + tl.arange(0, TERMS).to(tl.int64)
        for column in range(left, right, COLUMNS):
            columns = column + tl.arange(0, COLUMNS).to(tl.int64)
            a = _tile(A, width, rows, bottom, columns, right)
            sums += a * _tile(B, width, rows, bottom, columns, right)
    tl.store(Out + program, tl.sum(sums))


@triton.jit
def _segment_scale(
    E: Pointer, Alpha: Pointer, Out: Pointer, Offsets: Pointer, WIDTH: tl.constexpr,
    TERMS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    take_turn()
    segment = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = _bounds(Offsets, segment)
    alpha = tl.load(Alpha + segment)
    for first in range(start, end, TERMS):
        terms = first + tl.arange(0, TERMS).to(tl.int64)
        inside = (terms < end)[:, None] & (columns < WIDTH)[None, :]
        at = terms[:, None] * WIDTH + columns[None, :]
        store(Out, at, inside, alpha * load(E, at, inside))


def segment_outer(e: Tensor, v: Tensor, segments: Sequences) -> Tensor:
    rank, width = e.shape[1], v.shape[1]
    out, tiles = v.new_empty(segments.count, rank, width), -(-rank // _RANKS)
    grid = segments.count * tiles, -(-width // _COLUMNS)
    tile = {"WIDTH": width, "TERMS": _TERMS, "RANKS": _RANKS, "COLUMNS": _COLUMNS}
    launch(_segment_outer, grid, e, v, out, segments.offsets, rank, e.stride(0), tiles, **tile)
    return out


def segment_dots(a: Tensor, b: Tensor, segments: Sequences) -> Tensor:
    out = a.new_empty(segments.count)
    given = a, b, out, segments.offsets, None, a.shape[1], 1
    launch(_segment_products, (out.numel(),), *given, TERMS=_TERMS, COLUMNS=_COLUMNS)
    return out


def segment_scale(e: Tensor, alpha: Tensor, segments: Sequences) -> Tensor:
    out, grid = e.new_empty(e.shape), (segments.count, -(-e.shape[1] // _COLUMNS))
    tile = {"WIDTH": e.shape[1], "TERMS": _TERMS, "COLUMNS": _COLUMNS}
    launch(_segment_scale, grid, e, alpha, out, segments.offsets, **tile)
    return out


def segment_gram(ee: Tensor, vv: Tensor, down: Sequences, across: Sequences) -> Tensor:
    out = ee.new_empty(down.count, across.count)
    given = ee, vv, out, down.offsets, across.offsets, ee.shape[1], across.count
    launch(_segment_products, (out.numel(),), *given, TERMS=_TERMS, COLUMNS=32, num_warps=2)
    return out
