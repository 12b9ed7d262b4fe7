"""One step of Anderson acceleration, in three launches: over rows, sequences, and rows again.

A row of Numbers has _LANES entries: one for each slot of the history, and then one more.
"""

import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels import outputs
from imkern.on_torch.kernels.triton import deferred
from imkern.on_torch.kernels.triton.device import (
    Pointer,
    divide,
    inverse_root,
    load,
    minus_field,
    narrow,
    number,
    own_row,
    store,
    take_turn,
    widen,
)
from imkern.on_torch.kernels.triton.launch import dual_args, launch, launch_rows
from imkern.runtime import contract
from imkern.runtime.contract import DeferredNorm, DualPrecision, Field, History, Sequences

_MEMORY, _RIDGE = tl.constexpr(contract.MEMORY), tl.constexpr(contract.RIDGE)
_SMALLEST_SQUARE = tl.constexpr(contract.SMALLEST_SQUARE)
_LANES, _ROWS = tl.constexpr(8), tl.constexpr(64)

_jit = triton.jit(do_not_specialize=["slot", "count"])


@_jit
def _anderson_record(
    H: Pointer, X: Pointer, Y: Pointer, Branch0: Pointer, Weight0: Pointer, Bias0: Pointer,
    eps0: tl.float64, Branch: Pointer, Weight: Pointer, Bias: Pointer, eps: tl.float64,
    scale: tl.float64, shift: tl.float64, beta: tl.float64, R: Pointer, Z: Pointer, slot: tl.int32,
    count: tl.int32, Numbers: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """r = h - x - f(h), z = h - β r, and the row's shares of ⟨r, r_j⟩ and then of ‖h‖².

    y may be two deferred norms.
    """
    row, columns, at, inside = own_row(WIDTH, BLOCK)
    stride = tl.num_programs(0).to(tl.int64) * WIDTH
    h, x, y = load(H, at, inside), load(X, at, inside), load(Y, at, inside)
    y = deferred.add_norm(y, Branch0, Weight0, Bias0, eps0, columns, at, WIDTH)
    y = deferred.add_norm(y, Branch, Weight, Bias, eps, columns, at, WIDTH)
    r = minus_field(h - x, y, h, scale, shift)
    store(Z, slot * stride + at, inside, h - number(beta, h) * r)
    r = widen(narrow(r, R.dtype.element_ty))  # so that the Gram matrix is that of what is stored
    for j in tl.static_range(_MEMORY):
        width = tl.where(j < count, tl.where(j == slot, 0, WIDTH), 0)
        earlier = load(R, j * stride + at, columns < width)
        tl.store(Numbers + row * _LANES + j, tl.sum(r * tl.where(j == slot, r, earlier)))
    tl.store(Numbers + row * _LANES + _MEMORY, tl.sum(h * h))
    store(R, slot * stride + at, inside, r)


@_jit
def _anderson_solve(
    Numbers: Pointer, Offsets: Pointer, Gram: Pointer, slot: tl.int32, count: tl.int32,
    tol: tl.float64, Mix: Pointer,
) -> None:  # fmt: skip
    """A sequence's weights, and then 1 if it has stopped. See kernels.torch.anderson."""
    take_turn()
    sequence, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _LANES)
    i, j = lanes[:, None], lanes[None, :]
    end = tl.load(Offsets + sequence + 1)
    sums = tl.zeros((_ROWS, _LANES), Gram.dtype.element_ty)
    for first in range(tl.load(Offsets + sequence), end, _ROWS):
        rows = first + tl.arange(0, _ROWS).to(tl.int64)[:, None]
        sums += load(Numbers, rows * _LANES + j, (rows < end) & (j <= _MEMORY))
    totals = tl.sum(sums, 0)

    cells, used = (sequence * _MEMORY + i) * _MEMORY + j, (i < count) & (j < count)
    fresh = (i == slot) | (j == slot)
    gram = load(Gram, cells, used & ~fresh)
    gram = tl.where(used & fresh, tl.where(i == slot, totals[None, :], totals[:, None]), gram)
    store(Gram, cells, used & fresh, gram)

    inverse_norm = inverse_root(tl.sum(tl.where(i == j, gram, 0.0), 1) + _SMALLEST_SQUARE)
    inverse_norm = tl.where(lanes < count, inverse_norm, 0.0)
    weights = inverse_norm
    system = gram * inverse_norm[:, None] * inverse_norm[None, :]
    system = tl.where(i == j, number(1 + _RIDGE, system), system)
    for pivot in tl.static_range(_MEMORY):
        row = tl.sum(tl.where(i == pivot, system, 0.0), 0)
        column = tl.sum(tl.where(j == pivot, system, 0.0), 1) - (lanes == pivot)
        column = divide(column, tl.sum(tl.where(lanes == pivot, row, 0.0)))
        system -= column[:, None] * row[None, :]
        weights -= column * tl.sum(tl.where(lanes == pivot, weights, 0.0))
    weights *= inverse_norm

    limit = (
        number(tol, totals) * number(tol, totals) * tl.sum(tl.where(lanes == _MEMORY, totals, 0.0))
    )
    stopped = tl.sum(tl.where(lanes == slot, totals, 0.0)) <= limit
    mix = tl.where(lanes == _MEMORY, stopped.to(weights.dtype), divide(weights, tl.sum(weights)))
    tl.store(Mix + sequence * _LANES + lanes, mix)


@triton.jit(do_not_specialize=["count"])
def _anderson_mix(
    H: Pointer, Z: Pointer, Mix: Pointer, Owner: Pointer, count: tl.int32, Next: Pointer,
    NextOperand: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Σ weight_j z_j, or h if the sequence has stopped."""
    row, columns, at, inside = own_row(WIDTH, BLOCK)
    stride = tl.num_programs(0).to(tl.int64) * WIDTH
    Mix += tl.load(Owner + row) * _LANES
    stopped = tl.load(Mix + _MEMORY) != 0
    h = load(H, at, columns < tl.where(stopped, WIDTH, 0))
    count = tl.where(stopped, 0, count)
    for j in tl.static_range(_MEMORY):
        h += tl.load(Mix + j) * load(Z, j * stride + at, columns < tl.where(j < count, WIDTH, 0))
    store(Next, at, inside, h)
    store(NextOperand, at, inside, h)


def anderson_step(
    h: DualPrecision,
    x: Tensor,
    y: Tensor | DeferredNorm,
    field: Field,
    into: History,
    number: int,
    tol: float,
    sequences: Sequences,
) -> tuple[DualPrecision, bool]:
    slot, count = number % contract.MEMORY, min(number + 1, contract.MEMORY)
    state, lanes, beta = h.state, _LANES.value, 1 / (1 + field.scale * field.shift)
    numbers, mix = state.new_empty(x.shape[0], lanes), state.new_empty(sequences.count, lanes)
    after, given = outputs.dual(state, h.operand.dtype), (state, x, *deferred.terms(y, 2))
    launch_rows(_anderson_record, *given, *field, beta, into.r, into.z, slot, count, numbers)
    solve = (numbers, sequences.offsets, into.gram, slot, count, tol, mix)
    launch(_anderson_solve, (sequences.count,), *solve, num_warps=1)
    launch_rows(_anderson_mix, state, into.z, mix, sequences.owner, count, *dual_args(after))
    return after, False
