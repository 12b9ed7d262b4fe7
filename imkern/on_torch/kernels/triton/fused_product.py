"""A matrix product and its epilogue in one kernel, or in two if its sum is split."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from imkern.on_torch.kernels.int8 import Quantized, library_sums
from imkern.on_torch.kernels.triton.activation import activated, derivatives
from imkern.on_torch.kernels.triton.device import (
    Pointer,
    Value,
    dot,
    load,
    narrow,
    prefetch,
    store,
    take_turn,
    widen,
)
from imkern.on_torch.kernels.triton.launch import launch, multiprocessors
from imkern.on_torch.kernels.triton.step import slope
from imkern.runtime.contract import Field, state_dtype

_JOINED_ROWS = 16  # of the tile that adds up the parts of a split sum


class Tile(NamedTuple):
    """`style` is "plain", "tma" or "persistent", which uses the TMA too. See `_product`."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    programs: int = 1  # that must fit in one multiprocessor's registers
    style: str = "plain"

    def takes(self, x: Tensor, weight: Tensor, then: "Epilogue") -> bool:
        """The TMA needs rows at multiples of 16 bytes, and shared memory for a skip's tiles.

        Programs that share their registers have none to spare for int8's scales.
        """
        if self.programs > 1 and not x.is_floating_point():
            return False
        large_skip = then.skip is not None and (then.skip.itemsize > 2 or then.keep)
        if self.style == "persistent" and large_skip:
            return False
        starts = x.data_ptr(), weight.data_ptr(), *(n * x.itemsize for n in weight.shape)
        return self.style == "plain" or not any(start % 16 for start in starts)


_FINISHING = Tile(_JOINED_ROWS, 128, 64, 4, 1)  # for the library's sums


class Epilogue(NamedTuple):
    """What follows y = x Wᵀ, or y = x W, in this order."""

    transposed: bool = False
    bias: bool = False
    skip: Tensor | None = None  # is added, and gives the result its precision
    z: Tensor | None = None  # times GELU's slope there
    activation: str | None = None
    keep: bool = False  # also gives what enters the activation
    r: Tensor | None = None  # g = 2 (r - Jᵀ r), with y for the VJP; also gives shares of ‖g‖²
    field: Field = Field(0.0, 0.0)
    slopes: bool = False  # whether z, or what is kept, is GELU's slope in the place of its input


class Scaling(NamedTuple):
    """What the epilogue of an integer product needs."""

    operand: Tensor  # any tensor in the precision of the layer's other operands
    rows: Tensor
    columns: Tensor


@triton.jit
def _below(first: Value, LIMIT: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr) -> Value:
    """For BLOCK indices from `first`. It is a constant if the programs' SPANs fit exactly."""
    if LIMIT % SPAN == 0:
        return tl.full((BLOCK,), True, tl.int1)
    else:
        return first + tl.arange(0, BLOCK) < LIMIT


@triton.jit
def _cells(M: Pointer, top: Value, left: Value, inside: Value, WIDTH: tl.constexpr) -> Value:
    """Offsets within a tile are 32-bit, which saves registers."""
    rows, columns = tl.arange(0, inside.shape[0]), left + tl.arange(0, inside.shape[1])
    return M + tl.cast(top, tl.int64) * WIDTH + (rows[:, None] * WIDTH + columns[None, :])


@triton.jit
def _read(
    M: Pointer, top: Value, left: Value, inside: Value, WIDTH: tl.constexpr, TMA: tl.constexpr
) -> Value:
    if TMA:
        return M.load([top, left])
    else:
        return tl.load(_cells(M, top, left, inside, WIDTH), mask=inside, other=0.0)


@triton.jit
def _write(
    M: Pointer, top: Value, left: Value, inside: Value, WIDTH: tl.constexpr, TMA: tl.constexpr,
    y: Value,
) -> None:  # fmt: skip
    if TMA:
        M.store([top, left], narrow(y, M.dtype))
    else:
        tl.store(_cells(M, top, left, inside, WIDTH), narrow(y, M.dtype.element_ty), mask=inside)


@triton.jit
def _finish(
    y: Value, top: Value, left: Value, real: Value, Operand: Pointer, RowScales: Pointer,
    ColumnScales: Pointer, Bias: Pointer, Skip: Pointer, Z: Pointer, Before: Pointer, R: Pointer,
    scale: Value, shift: Value, Shares: Pointer, Out: Pointer, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, SLOPES: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr,
) -> None:  # fmt: skip
    """The epilogue, on a tile or half of one."""
    within = _below(left, WIDTH, y.shape[1], COLUMNS)[None, :]
    inside = real[:, None] & within
    columns = left + tl.arange(0, y.shape[1])[None, :]
    if RowScales is not None:
        y = widen(y) * load(RowScales + top, tl.arange(0, y.shape[0]), real)[:, None]
        y *= load(ColumnScales, columns, within)
    if Bias is not None:
        y += load(Bias, columns, within)
    if Skip is not None:
        y += widen(_read(Skip, top, left, inside, WIDTH, TMA))
    if Z is not None:
        z = widen(_read(Z, top, left, inside, WIDTH, TMA))
        y *= z if SLOPES else derivatives(z, Operand)[1]
    if Before is not None:
        _write(Before, top, left, inside, WIDTH, TMA, derivatives(y, Operand)[1] if SLOPES else y)
    if ACTIVATION is not None:
        y = activated(y, ACTIVATION, Operand)
    if R is not None:
        y = slope(widen(_read(R, top, left, inside, WIDTH, TMA)), y, scale, shift)
    _write(Out, top, left, inside, WIDTH, TMA, y)
    if R is not None:
        PARTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS * COLUMNS // y.shape[1]
        rows = tl.cast(top, tl.int64) + tl.arange(0, y.shape[0])
        store(Shares, rows * PARTS + left // y.shape[1], real, tl.sum(y * y, 1))


@triton.jit(do_not_specialize=["count"])
def _product(
    Weight: Pointer, Operand: Pointer, RowScales: Pointer, ColumnScales: Pointer, X: Pointer,
    W: Pointer, Sums: Pointer, Bias: Pointer, Skip: Pointer, Z: Pointer, Before: Pointer,
    R: Pointer, scale: tl.float64, shift: tl.float64, Shares: Pointer, Out: Pointer,
    count: tl.int32, INNER: tl.constexpr, WIDTH: tl.constexpr, SLOPES: tl.constexpr,
    TRANSPOSED: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, SPLITS: tl.constexpr, TMA: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    """[count, INNER] to [count, WIDTH]. Shares has a column for each epilogue of a row.

    Neighbouring programs share their rows of X, and all of W stays in the L2 cache. With TMA, the
    matrices from X to Out are tensor descriptors, but for Shares. Weight always points to W.

    X and W may be int8, with a scale for each row of either. Operand is never read: its dtype says
    how exact an activation must be.

    A PERSISTENT program takes many tiles, and loads the next during an epilogue. It finishes a
    tile in halves, which leaves shared memory for another stage.

    Few rows make too few tiles to fill a card. Then SPLITS programs each take a part of the sum,
    and write it to a matrix of their own in Out. A second launch is given those as Sums, and adds
    them up in order in the place of the product.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    SPAN: tl.constexpr = (INNER + DEPTH * SPLITS - 1) // (DEPTH * SPLITS) * DEPTH
    INT8: tl.constexpr = Weight.dtype.element_ty == tl.int8
    STATE: tl.constexpr = tl.float64 if Weight.dtype.element_ty == tl.float64 else tl.float32
    if Sums is None:
        prefetch(Weight, INNER * WIDTH)
    take_turn()
    split = tl.program_id(1) if SPLITS > 1 else 0
    for turn in tl.range(
        tl.program_id(0) if PERSISTENT else 0,
        tl.cdiv(count, ROWS) * ACROSS if PERSISTENT else 1,
        tl.num_programs(0) if PERSISTENT else 1,
        flatten=PERSISTENT,
    ):
        tile = turn if PERSISTENT else tl.program_id(0)
        top, left = tile // ACROSS * ROWS, tile % ACROSS * COLUMNS
        real, within = tl.arange(0, ROWS) < count - top, _below(left, WIDTH, COLUMNS, COLUMNS)
        y = tl.zeros((ROWS, COLUMNS), tl.int32 if INT8 else STATE)
        if Sums is None:
            for step in range(0, SPAN, DEPTH):
                first = split * SPAN + step
                some = _below(first, INNER, DEPTH, SPAN * SPLITS)
                x = _read(X, top, first, real[:, None] & some[None, :], INNER, TMA)
                if TRANSPOSED:
                    w = _read(W, first, left, some[:, None] & within[None, :], WIDTH, TMA)
                else:
                    w = tl.trans(_read(W, left, first, within[:, None] & some[None, :], INNER, TMA))
                if INT8:
                    y = tl.dot(x, w, y, out_dtype=tl.int32)
                else:
                    y += dot(x, w, "ieee")
        else:
            for each in tl.static_range(SPLITS):
                inside = real[:, None] & within[None, :]
                y += _read(Sums, each * count + top, left, inside, WIDTH, False)
        halves = tl.split(tl.permute(tl.reshape(y, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        for half in tl.static_range(1 + PERSISTENT):
            _finish(
                halves[half] if PERSISTENT else y, split * count + top, left + half * COLUMNS // 2,
                real, Operand, RowScales, ColumnScales, Bias, Skip, Z, Before, R, scale, shift,
                Shares, Out, WIDTH, ACTIVATION, SLOPES, COLUMNS, TMA,
            )  # fmt: skip


def _launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    then: Epilogue,
    tile: Tile,
    sums: Tensor | None,
    out: Tensor,
    scaling: Scaling | None = None,
) -> Tensor | None:
    (count, inner), width = x.shape, weight.shape[then.transposed]
    tile = tile if sums is None else tile._replace(rows=_JOINED_ROWS)
    tma, persistent = tile.style != "plain", tile.style == "persistent"
    across, finished = -(-width // tile.columns), tile.columns // (1 + persistent)
    before = torch.empty_like(out) if then.keep else None
    parts, state = across * tile.columns // finished, state_dtype(x.dtype)
    shares = None if then.r is None else x.new_empty(count, parts, dtype=state)

    def tiled(matrix: Tensor | None, *block: int) -> Any:
        if not (tma and count) or matrix is None:
            return matrix
        return TensorDescriptor.from_tensor(matrix, [*block] or [tile.rows, finished])

    programs = -(-count // tile.rows) * across
    if persistent:
        programs = min(programs, tile.programs * multiprocessors(x.device))
    block = (tile.depth, tile.columns) if then.transposed else (tile.columns, tile.depth)
    launch(
        _product,
        (programs, tile.splits if sums is None else 1),
        *(weight, *(scaling or (weight, None, None))),
        *(tiled(x, tile.rows, tile.depth), tiled(weight, *block), sums),
        *(bias if then.bias else None, *map(tiled, (then.skip, then.z, before, then.r))),
        *(*then.field, shares, tiled(out), count),
        INNER=inner,
        WIDTH=width,
        SLOPES=then.slopes,
        TRANSPOSED=then.transposed,
        ACTIVATION=then.activation,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        SPLITS=tile.splits,
        TMA=tma,
        PERSISTENT=persistent,
        programs=tile.programs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return before if then.keep else shares


def _split_sums(x: Tensor, weight: Tensor, transposed: bool, tile: Tile) -> Tensor | None:
    """The parts of a split sum: [splits, rows, outputs]."""
    if tile.splits == 1:
        return None
    dtype = state_dtype(x.dtype) if x.is_floating_point() else torch.int32
    sums = x.new_empty(tile.splits, len(x), weight.shape[transposed], dtype=dtype)
    _launch(x, weight, None, Epilogue(transposed), tile, None, sums)
    return sums


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, then: Epilogue, sizes: tuple[Any, ...]
) -> tuple[Tensor, Tensor | None]:
    """The result, and what else the epilogue gives. x has the weight's dtype."""
    sums = _split_sums(x, weight, then.transposed, tile := Tile(*sizes))
    shape = len(x), weight.shape[then.transposed]
    out = x.new_empty(shape) if then.skip is None else torch.empty_like(then.skip)
    return out, _launch(x, weight, bias, then, tile, sums, out)


def finish(y: Tensor, x: Tensor, weight: Tensor, then: Epilogue) -> tuple[Tensor, Tensor | None]:
    """As `multiply`, given the library's y = x Wᵀ with any bias."""
    out = torch.empty_like(y)
    return out, _launch(x, weight, None, then, _FINISHING, y, out)


def multiply_in_int8(
    x: Quantized,
    weight: Quantized,
    bias: Tensor | None,
    then: Epilogue,
    sizes: tuple[Any, ...] | None,
    operand: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """As `multiply`. Without `sizes`, the library takes the sums, and the kernel only finishes.

    Tensor cores read both sides along their terms, so a transpose has a weight of its own.
    """
    then = then._replace(transposed=False)
    sums: Tensor | None
    if sizes is None:
        tile, sums = _FINISHING, library_sums(x.values, weight.values)
    else:
        tile = Tile(*sizes)
        tile = tile._replace(depth=2 * tile.depth)  # as many bytes as in 16 bits
        sums = _split_sums(x.values, weight.values, False, tile)
    shape = len(x.values), len(weight.values)
    out = x.values.new_empty(shape, dtype=operand if then.skip is None else then.skip.dtype)
    scaling = Scaling(out.new_empty(0, dtype=operand), x.scales, weight.scales)
    return out, _launch(x.values, weight.values, bias, then, tile, sums, out, scaling)
