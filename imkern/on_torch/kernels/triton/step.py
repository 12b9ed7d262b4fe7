"""The residual, and the solvers' update of h. A program holds one row of [tokens, WIDTH].

A sum over a sequence takes no atomics. One launch leaves each row's share, and in a later one each
row adds up its own sequence's shares. That is quadratic in the length, so for long sequences a
launch between the two adds them up once.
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
    divide,
    load,
    minus_field,
    number,
    own_row,
    store,
    take_turn,
)
from imkern.on_torch.kernels.triton.launch import dual_args, launch, launch_rows
from imkern.runtime.contract import (
    STEEPNESS_FLOOR,
    DeferredNorm,
    DualPrecision,
    Field,
    Polyak,
    Residual,
    Sequences,
)

_FLOOR = tl.constexpr(STEEPNESS_FLOOR)
SHORT = 128  # the most rows whose shares each row adds up for itself

_jit = triton.jit(do_not_specialize=["summed"])


@triton.jit
def slope(r: Value, dh: Value, scale: Value, shift: Value) -> Value:
    """g = 2 (r - Jᵀ r)."""
    return 2 * minus_field(r, dh, r, scale, shift)


@triton.jit
def _total(
    Shares: Pointer, Offsets: Pointer, sequence: Value, summed: Value, PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Value:  # fmt: skip
    """The sum over a sequence of Shares, which is [tokens, PARTS] or, if `summed`, [sequences]."""
    start = tl.where(summed != 0, sequence, tl.load(Offsets + sequence) * PARTS)
    end = tl.where(summed != 0, sequence + 1, tl.load(Offsets + sequence + 1) * PARTS)
    sums = tl.zeros((BLOCK,), Shares.dtype.element_ty)
    for first in range(start, end, BLOCK):
        rows = first + tl.arange(0, BLOCK).to(tl.int64)
        sums += load(Shares, rows, rows < end)
    return tl.sum(sums)


@triton.jit
def _sequence_sums(
    Shares: Pointer, Offsets: Pointer, Out: Pointer, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    take_turn()
    sequence = tl.program_id(0).to(tl.int64)
    tl.store(Out + sequence, _total(Shares, Offsets, sequence, 0, PARTS, BLOCK))


@triton.jit
def _bare_residual(
    Y: Pointer, H: Pointer, X: Pointer, R: Pointer, K: Pointer, scale: tl.float64,
    shift: tl.float64, Squares: Pointer, Out: Pointer, OutOperand: Pointer, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """With x, r = h - x - f(h) and its share of ‖r‖². Without, h - f(h) + k r: that is u, for v."""
    row, _, at, inside = own_row(WIDTH, BLOCK)
    h = load(H, at, inside)
    base = h if X is None else h - load(X, at, inside)
    if K is not None:
        base += tl.load(K + row) * load(R, at, inside)
    out = minus_field(base, load(Y, at, inside), h, scale, shift)
    if X is not None:
        tl.store(Squares + row, tl.sum(out * out))
    store(Out, at, inside, out)
    store(OutOperand, at, inside, out)


@triton.jit
def _explicit_step(
    Y: Pointer, Branch0: Pointer, Weight0: Pointer, Bias0: Pointer, eps0: tl.float64,
    Branch: Pointer, Weight: Pointer, Bias: Pointer, eps: tl.float64, X: Pointer,
    scale: tl.float64, shift: tl.float64, H: Pointer, HOperand: Pointer, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """x + f(x). The layer's output may be two deferred norms."""
    _, columns, at, inside = own_row(WIDTH, BLOCK)
    x, y = load(X, at, inside), load(Y, at, inside)
    y = deferred.add_norm(y, Branch0, Weight0, Bias0, eps0, columns, at, WIDTH)
    y = deferred.add_norm(y, Branch, Weight, Bias, eps, columns, at, WIDTH)
    h = x - minus_field(0.0, y, x, scale, shift)
    store(H, at, inside, h)
    store(HOperand, at, inside, h)


@triton.jit
def _fixed_step(
    H: Pointer, R: Pointer, DH: Pointer, scale: tl.float64, shift: tl.float64, lr: tl.float64,
    Next: Pointer, NextOperand: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """h - lr g."""
    _, _, at, inside = own_row(WIDTH, BLOCK)
    h = load(H, at, inside)
    h -= number(lr, h) * slope(load(R, at, inside), load(DH, at, inside), scale, shift)
    store(Next, at, inside, h)
    store(NextOperand, at, inside, h)


@triton.jit
def _polyak_slope(
    R: Pointer, DH: Pointer, scale: tl.float64, shift: tl.float64, G: Pointer, Shares: Pointer,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """g, and each row's share of ‖g‖²."""
    row, _, at, inside = own_row(WIDTH, BLOCK)
    g = slope(load(R, at, inside), load(DH, at, inside), scale, shift)
    store(G, at, inside, g)
    tl.store(Shares + row, tl.sum(g * g))


@_jit
def _polyak_update(
    H: Pointer, Squares: Pointer, Shares: Pointer, Offsets: Pointer, Owner: Pointer,
    summed: tl.int32, lr: tl.float64, G: Pointer, Size: Pointer, Steepness: Pointer, Next: Pointer,
    NextOperand: Pointer, PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """h - η g, with η = min(lr, ‖r‖² / ‖g‖²), or lr without Squares."""
    row, _, at, inside = own_row(WIDTH, BLOCK)
    h, g = load(H, at, inside), load(G, at, inside)
    size = number(lr, h)
    if Squares is not None:
        sequence = tl.load(Owner + row)
        steepness = _total(Shares, Offsets, sequence, summed, PARTS, BLOCK)
        squares = _total(Squares, Offsets, sequence, summed, 1, BLOCK)
        ratio = divide(squares, tl.maximum(steepness, number(_FLOOR, h)))
        size = tl.minimum(ratio, size, propagate_nan=tl.PropagateNan.ALL)
        if Size is not None:
            tl.store(Size + row, size)
            tl.store(Steepness + row, steepness)
    store(Next, at, inside, h - size * g)
    store(NextOperand, at, inside, h - size * g)


@triton.jit
def _row_dots(
    C: Pointer, G: Pointer, Shares: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each row's share of ⟨c, g⟩."""
    row, _, at, inside = own_row(WIDTH, BLOCK)
    tl.store(Shares + row, tl.sum(load(C, at, inside) * load(G, at, inside)))


@_jit
def _polyak_direction(
    C: Pointer, Shares: Pointer, Offsets: Pointer, Owner: Pointer, summed: tl.int32, lr: tl.float64,
    G: Pointer, Size: Pointer, Steepness: Pointer, K: Pointer, V: Pointer, VOperand: Pointer,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """v = η (c - 2 k g). Below the floor, η no longer depends on g."""
    row, _, at, inside = own_row(WIDTH, BLOCK)
    c, size, steepness = load(C, at, inside), tl.load(Size + row), tl.load(Steepness + row)
    k = _total(Shares, Offsets, tl.load(Owner + row), summed, 1, BLOCK)
    k = divide(k, tl.maximum(steepness, number(_FLOOR, c)))
    k = tl.where(size < number(lr, c), k, 0.0)
    tl.store(K + row, k)
    v = size * (c - tl.where(steepness < number(_FLOOR, c), 0.0, 2 * k) * load(G, at, inside))
    store(V, at, inside, v)
    store(VOperand, at, inside, v)


def _parts(shares: Tensor) -> int:
    return shares.shape[1] if shares.dim() == 2 else 1


def sequence_sums(shares: Tensor, sequences: Sequences) -> Tensor:
    """[sequences]: the sum of each one's rows."""
    out, given = shares.new_empty(sequences.count), (shares, sequences.offsets)
    launch(_sequence_sums, (sequences.count,), *given, out, PARTS=_parts(shares), BLOCK=1024)
    return out


def _sums(sequences: Sequences, *shares: Tensor) -> tuple[Any, ...]:
    """What a kernel needs for `_total`: the shares, Offsets, Owner and `summed`."""
    if summed := sequences.max_length > SHORT:
        shares = tuple(sequence_sums(share, sequences) for share in shares)
    return *shares, sequences.offsets, sequences.owner, int(summed)


# These four serve `inference` too. Their matrices may be in either precision.


def bare_residual_into(
    y: Tensor, h: Tensor, x: Tensor, field: Field, out: Residual, operand: Tensor | None = None
) -> None:
    launch_rows(_bare_residual, y, h, x, None, None, *field, out.squares, out.r, operand)


def explicit_step_into(y: Tensor | DeferredNorm, x: Tensor, field: Field, h: DualPrecision) -> None:
    launch_rows(_explicit_step, *deferred.terms(y, 2), x, *field, *dual_args(h))


def slope_into(r: Tensor, dh: Tensor, field: Field, g: Tensor, shares: Tensor) -> None:
    launch_rows(_polyak_slope, r, dh, *field, g, shares)


def update_into(
    h: Tensor,
    g: Tensor,
    squares: Tensor | None,
    shares: Tensor,
    lr: float,
    sequences: Sequences | None,
    after: DualPrecision,
    sizing: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> None:
    """`shares` has those of ‖g‖², in one or more columns. Without `sequences`, the size is lr."""
    sums: tuple[Any, ...] = (None, None, None, None, 0)
    parts = 1
    if sequences and squares is not None:
        sums = _sums(sequences, squares, shares)
        parts = _parts(sums[1])
    launch_rows(_polyak_update, h, *sums, lr, g, *sizing, *dual_args(after), PARTS=parts)


def bare_residual(
    y: Tensor, h: Tensor, x: Tensor, field: Field, operand: torch.dtype
) -> tuple[Residual, Tensor]:
    r, squares = outputs.dual(h, operand), outputs.per_row(h)
    bare_residual_into(y, h, x, field, out := Residual(r.state, squares), dual_args(r)[1])
    return out, r.operand


def bare_residual_tangent(
    ty: Tensor, r: Tensor, v: Tensor, k: Tensor | None, field: Field, operand: torch.dtype
) -> DualPrecision:
    u = outputs.dual(v, operand)
    launch_rows(_bare_residual, ty, v, None, r, k, *field, None, *dual_args(u))
    return u


def explicit_step(y: Tensor, x: Tensor, field: Field, operand: torch.dtype) -> DualPrecision:
    explicit_step_into(y, x, field, h := outputs.dual(x, operand))
    return h


def fixed_step(h: DualPrecision, r: Tensor, dh: Tensor, field: Field, lr: float) -> DualPrecision:
    after = outputs.dual(r, h.operand.dtype)
    launch_rows(_fixed_step, h.state, r, dh, *field, lr, *dual_args(after))
    return after


def polyak_step(
    h: DualPrecision, residual: Residual, dh: Tensor, field: Field, lr: float, sequences: Sequences
) -> tuple[DualPrecision, Polyak]:
    after, step = outputs.dual(dh, h.operand.dtype), outputs.polyak(dh)
    slope_into(residual.r, dh, field, step.g, shares := outputs.per_row(dh))
    update_into(h.state, step.g, residual.squares, shares, lr, sequences, after, step[1:])
    return after, step


def polyak_step_vjp(
    step: Polyak, c: DualPrecision, lr: float, sequences: Sequences
) -> tuple[DualPrecision, Tensor]:
    v, k = outputs.dual(c.state, c.operand.dtype), outputs.per_row(c.state)
    launch_rows(_row_dots, c.state, step.g, shares := outputs.per_row(c.state))
    launch_rows(_polyak_direction, c.state, *_sums(sequences, shares), lr, *step, k, *dual_args(v))
    return v, k
