"""The sum of a token's rows of the embedding tables."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels.triton import deferred
from imkern.on_torch.kernels.triton.device import (
    Pointer,
    Value,
    load,
    own_row,
    store,
    widen,
)
from imkern.on_torch.kernels.triton.launch import launch_rows
from imkern.runtime.contract import Lookup, Norm, state_dtype

_TABLES = 3  # of words, types and positions


@triton.jit
def _plus_row(
    total: Value, Table: Pointer, Index: Pointer, row: Value, columns: Value, WIDTH: tl.constexpr
) -> Value:
    if Table is not None:
        total += load(Table, tl.load(Index + row) * WIDTH + columns, columns < WIDTH)
    return total


@triton.jit
def _embed(
    Out: Pointer, Start: Pointer, Table0: Pointer, Index0: Pointer, Table1: Pointer,
    Index1: Pointer, Table2: Pointer, Index2: Pointer, Weight: Pointer, Bias: Pointer,
    eps: tl.float64, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The sum of a token's rows and, given a Weight, its LayerNorm."""
    row, columns, at, inside = own_row(WIDTH, BLOCK)
    total = widen(tl.zeros((BLOCK,), Out.dtype.element_ty))
    if Start is not None:
        total += load(Start, at, inside)
    total = _plus_row(total, Table0, Index0, row, columns, WIDTH)
    total = _plus_row(total, Table1, Index1, row, columns, WIDTH)
    total = _plus_row(total, Table2, Index2, row, columns, WIDTH)
    if Weight is not None:
        total = deferred.layer_norm(total, Weight, Bias, eps, columns, WIDTH)
    store(Out, at, inside, total)


def embed(
    start: Tensor | None,
    lookups: Sequence[Lookup],
    norm: Norm | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """It takes the norm and the cast that follow too. By default, the result is state."""
    like, index = lookups[0] if start is None else (start, start)
    out = like.new_empty(len(index), like.shape[1], dtype=dtype or state_dtype(like.dtype))
    tables = [part for pair in lookups for part in pair] + [None] * 2 * (_TABLES - len(lookups))
    launch_rows(_embed, out, start, *tables, *(norm[:3] if norm else (None, None, 0.0)))
    return out
