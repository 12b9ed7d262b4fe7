"""Device functions that several families of kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra import cuda, libdevice

from imkern.on_torch.kernels.triton.launch import EARLY_START, INTERPRETED

# For annotations, where Triton allows no unions: an optional pointer is a Pointer too.
Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor

_GOLDEN = tl.constexpr(0x9E3779B9)
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.constexpr_function
def _starts_early() -> bool:
    return not INTERPRETED and bool(target_info.cuda_capability_geq(EARLY_START // 10))


@triton.jit
def take_turn() -> None:
    """Every kernel calls this before it touches memory, since it may have started early.

    It waits until the kernel before has finished, and lets the next one start and wait likewise.
    """
    if _starts_early():
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(P: Pointer, COUNT: tl.constexpr) -> None:
    """The launch's programs together ask for COUNT elements in the L2 cache. It needs no turn."""
    PIECE: tl.constexpr = 512 // P.dtype.element_ty.primitive_bitwidth  # 64 bytes for each thread
    if _starts_early():
        program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
        step = tl.num_programs(0) * tl.num_programs(1) * 128 * PIECE
        for first in range(program * 128 * PIECE, COUNT, step):
            cells = P + tl.minimum(first + tl.arange(0, 128) * PIECE, COUNT - 1)
            ASM: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
            tl.inline_asm_elementwise(ASM, "=r,l", [cells], tl.int32, False, 1)


@triton.jit
def widen(x: Value) -> Value:
    """To the state's precision."""
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def narrow(x: Value, dtype: tl.constexpr) -> Value:
    if _INTERPRETED and dtype == tl.bfloat16:  # the interpreter truncates, where a GPU rounds
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return bits.to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def _nearest_tf32(x: Value) -> Value:
    """Tensor cores ignore the last 13 bits, which would shrink every product."""
    rounded = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)  # a NaN's bits would overflow


@triton.jit
def dot(a: Value, b: Value, PRECISION: tl.constexpr) -> Value:
    """a b in the state's precision, with a rounded to the precision of b."""
    if a.dtype != b.dtype:
        a = narrow(a, b.dtype)
    if PRECISION == "tf32":
        a, b = _nearest_tf32(a), _nearest_tf32(b)
    if _INTERPRETED:  # the interpreter's bf16 product is wrong
        a, b = widen(a), widen(b)
    return tl.dot(a, b, input_precision=PRECISION)


@triton.jit
def number(value: Value, like: Value) -> Value:
    """A float64 argument in the precision of `like`."""
    return tl.full((), value, like.dtype)


# Triton's own fp32 `/`, `sqrt` and `exp` are the hardware's approximations. These three are not.


@triton.jit
def divide(a: Value, b: Value) -> Value:
    if a.dtype == tl.float64:
        return a / b
    else:
        return tl.div_rn(a, b)


@triton.jit
def inverse_root(x: Value) -> Value:
    if x.dtype == tl.float64:
        return 1 / tl.sqrt(x)
    else:
        return tl.div_rn(number(1.0, x), tl.sqrt_rn(x))


@triton.jit
def exp(x: Value, Operand: Pointer) -> Value:
    """Beside 16-bit operands the approximation is good enough."""
    if not _INTERPRETED and Operand.dtype.element_ty == tl.float32:
        return libdevice.exp(x)
    elif Operand.dtype.element_ty.primitive_bitwidth == 16:
        return tl.exp2(x * 1.4426950408889634)  # one instruction, where tl.exp minds subnormals
    else:
        return tl.exp(x)


@triton.jit
def tanh(x: Value) -> Value:
    if _INTERPRETED:  # which has no libdevice
        return (1 - 2 / (tl.exp(2 * tl.minimum(x.to(tl.float64), 100.0)) + 1)).to(x.dtype)
    else:
        return libdevice.tanh(x)


@triton.jit
def approximate_tanh(x: Value) -> Value:
    """The hardware's, for fp32."""
    if _INTERPRETED:
        return tanh(x)
    else:
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )


@triton.jit
def load(pointer: Pointer, at: Value, inside: Value) -> Value:
    return widen(tl.load(pointer + at, mask=inside, other=0.0))


@triton.jit
def store(pointer: Pointer, at: Value, inside: Value, value: Value) -> None:
    """Rounds to the pointer's type. Skips a pointer that is None."""
    if pointer is not None:
        tl.store(pointer + at, narrow(value, pointer.dtype.element_ty), mask=inside)


@triton.jit
def own_row(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[Value, ...]:
    """This program's row, its columns, their offsets, and which of them exist, in its turn."""
    take_turn()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    return row, columns, row * WIDTH + columns, columns < WIDTH


@triton.jit
def own_rows(
    count: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Value, ...]:
    """As `own_row`, for ROWS of `count` rows. Several are a column, and their columns a row.

    The last program repeats the last row, which needs no mask, so no output may be an input.
    """
    if ROWS == 1:
        rows, columns, _, _ = own_row(WIDTH, BLOCK)
    else:
        take_turn()
        rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        rows = tl.minimum(rows, count - 1)
        # A thread then has the same columns of the fp32 weights as of the rows, and exchanges none.
        columns = tl.max_contiguous(tl.arange(0, BLOCK), 4)[None, :]
    return rows, columns, rows * WIDTH + columns, columns < WIDTH


@triton.jit
def row_sum(x: Value) -> Value:
    """Of one row, or of each of several, in a shape that is broadcast over them."""
    if len(x.shape) == 1:
        return tl.sum(x)
    else:
        return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _mix(x: Value) -> Value:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def dropout_mask(
    Seed: Pointer, site: Value, threshold: Value, boost: Value, rows: Value, columns: Value,
    like: Value,
) -> Value:  # fmt: skip
    """0 or `boost` for rows and columns broadcast together, or just 1 with no seed."""
    if Seed is None:
        return number(1.0, like)
    else:
        seed = tl.load(Seed)
        key = _mix((rows ^ seed).to(tl.uint32)) + (seed >> 32).to(tl.uint32)
        key = _mix(key + tl.full((), site, tl.uint32) * _GOLDEN)
        bits = _mix(key + columns.to(tl.uint32) * _GOLDEN)
        return tl.where((bits >> 8).to(tl.int32) >= threshold, number(boost, like), 0.0)


@triton.jit
def minus_field(base: Value, y: Value, h: Value, scale: Value, shift: Value) -> Value:
    """base - f(h), given y = Layer(h). f is linear in (y, h), so this serves J and Jᵀ too."""
    return base - number(scale, y) * (y - number(shift, y) * h)
