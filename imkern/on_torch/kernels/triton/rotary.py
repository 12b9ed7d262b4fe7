"""Rotary positions: element j of a head's first half and of its second turn together."""

import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels.triton.device import Pointer, load, number, store, take_turn
from imkern.on_torch.kernels.triton.launch import launch, next_power_of_2
from imkern.runtime.contract import Rotary

_HEADS = 8  # for each program


@triton.jit
def _rotate(
    QKV: Pointer, Cos: Pointer, Sin: Pointer, sign: tl.float64, HEADS: tl.constexpr,
    HALF: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    """In place, on the q and k of [tokens, 3 HEADS 2 HALF]. The angles are [tokens, HALF]."""
    take_turn()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, ACROSS)[None, :]
    heads = tl.program_id(1) * DOWN + tl.arange(0, DOWN)[:, None]
    cos = load(Cos, row * HALF + columns, columns < HALF)
    sin = load(Sin, row * HALF + columns, columns < HALF) * number(sign, cos)
    at, inside = (
        (row * 3 * HEADS + heads) * 2 * HALF + columns,
        (heads < 2 * HEADS) & (columns < HALF),
    )
    first, second = load(QKV, at, inside), load(QKV, at + HALF, inside)
    store(QKV, at, inside, first * cos - second * sin)
    store(QKV, at + HALF, inside, second * cos + first * sin)


def rotate(into: Tensor, rotary: Rotary, sign: float) -> Tensor:
    half = rotary.cos.shape[1]
    heads = into.shape[1] // (6 * half)
    shape = {"HEADS": heads, "HALF": half, "DOWN": _HEADS, "ACROSS": next_power_of_2(half)}
    launch(_rotate, (len(into), -(-2 * heads // _HEADS)), into, *rotary, sign, num_warps=1, **shape)
    return into
