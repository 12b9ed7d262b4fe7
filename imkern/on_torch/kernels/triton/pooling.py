"""From tokens to a text's vector. `kernels.torch.pooling` has the formulas."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels.triton.device import (
    Pointer,
    divide,
    inverse_root,
    load,
    number,
    own_row,
    store,
    take_turn,
    widen,
)
from imkern.on_torch.kernels.triton.launch import launch, launch_rows
from imkern.runtime.contract import Sequences

_ROWS, _COLUMNS = 32, 64  # of the pooling's tile


@triton.jit
def _normalize(X: Pointer, Out: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """x / max(‖x‖, 1e-12)."""
    _, _, at, inside = own_row(WIDTH, BLOCK)
    x = load(X, at, inside)
    square = tl.sum(x * x)
    store(Out, at, inside, x * inverse_root(tl.where(square < 1e-24, number(1e-24, x), square)))


@triton.jit
def _pool(
    X: Pointer, Offsets: Pointer, Skipped: Pointer, Out: Pointer, MODE: tl.constexpr,
    PLACE: tl.constexpr, MODES: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one sequence. Out is [sequences, MODES, WIDTH], and this is mode PLACE."""
    take_turn()
    sequence = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(Offsets + sequence), tl.load(Offsets + sequence + 1)
    first = start if Skipped is None else start + tl.load(Skipped + sequence)
    if MODE == "first":
        end = tl.minimum(end, first + 1)
    if MODE == "last":
        first = tl.maximum(first, end - 1)
    found = widen(tl.zeros((ROWS, COLUMNS), X.dtype.element_ty))
    if MODE == "max":
        found -= float("inf")
    for top in range(first, end, ROWS):
        rows = top + tl.arange(0, ROWS).to(tl.int64)[:, None]
        x = load(X, rows * WIDTH + columns[None, :], (rows < end) & (columns < WIDTH)[None, :])
        if MODE == "max":
            found = tl.where(rows < end, tl.maximum(found, x, tl.PropagateNan.ALL), found)
        elif MODE == "weighted_mean":
            found += x * (rows - start + 1).to(x.dtype)
        else:
            found += x
    pooled = tl.max(found, 0) if MODE == "max" else tl.sum(found, 0)
    if MODE == "max":  # `tl.max` passes over a NaN, which is how an overflow shows
        pooled += tl.sum(tl.where(found == found, 0, found), 0)
    count = tl.maximum(end - first, 1).to(pooled.dtype)
    if MODE == "mean":
        pooled = divide(pooled, count)
    if MODE == "mean_sqrt":
        pooled *= inverse_root(count)
    if MODE == "weighted_mean":  # the weights count the sequence's rows from 1
        pooled = divide(pooled, count * (first + end - 2 * start + 1).to(count.dtype) * 0.5)
    at = (sequence * MODES + PLACE) * WIDTH + columns
    store(Out, at, columns < WIDTH, tl.where(first < end, pooled, 0.0))


def normalize(x: Tensor) -> Tensor:
    launch_rows(_normalize, x, out := torch.empty_like(x))
    return out


def pool(x: Tensor, sequences: Sequences, skipped: Tensor | None, modes: Sequence[str]) -> Tensor:
    out = x.new_empty(sequences.count, len(modes) * (width := x.shape[1]))
    for place, mode in enumerate(modes):
        one_row = mode in ("first", "last")
        rows, columns = (1, _ROWS * _COLUMNS // 2) if one_row else (_ROWS, _COLUMNS)
        grid, given = (sequences.count, -(-width // columns)), (x, sequences.offsets, skipped, out)
        sizes = {"MODES": len(modes), "WIDTH": width, "ROWS": rows, "COLUMNS": columns}
        launch(_pool, grid, *given, MODE=mode, PLACE=place, **sizes)
    return out


def first_rows(x: Tensor, sequences: Sequences) -> Tensor:
    return pool(x, sequences, None, ("first",))
