"""Uninitialised outputs, for back ends whose kernels fill them."""

import torch
from torch import Tensor

from imkern.runtime.contract import (
    MEMORY,
    Attended,
    Branches,
    DualPrecision,
    Heads,
    History,
    Normed,
    Polyak,
    Residual,
    Sequences,
    state_dtype,
)


def per_row(like: Tensor) -> Tensor:
    return like.new_empty(like.shape[0])


def dual(like: Tensor, operand: torch.dtype) -> DualPrecision:
    state = torch.empty_like(like)
    return DualPrecision(
        state, state if operand == like.dtype else torch.empty_like(like, dtype=operand)
    )


def split(like: Tensor, operand: torch.dtype) -> Branches:
    return Branches(torch.empty_like(like), torch.empty_like(like, dtype=operand))


def normed(like: Tensor) -> Normed:
    return Normed(torch.empty_like(like), per_row(like))


def pre_normed(
    skip: Tensor, branch: Tensor | None, operand: torch.dtype
) -> tuple[Branches, Normed]:
    total = skip if branch is None else torch.empty_like(skip)
    return Branches(total, torch.empty_like(skip, dtype=operand)), normed(skip)


def gated(z: Tensor) -> Tensor:
    return z.new_empty(z.shape[0], z.shape[1] // 2)


def activated(z: Tensor, gated: bool) -> Tensor:
    return z.new_empty(z.shape[0], z.shape[1] // (1 + gated))


def residual(like: Tensor) -> Residual:
    return Residual(torch.empty_like(like), per_row(like))


def polyak(like: Tensor) -> Polyak:
    return Polyak(torch.empty_like(like), per_row(like), per_row(like))


def attended(qkv: Tensor, heads: Heads) -> Attended:
    tokens, width = qkv.shape
    lse = qkv.new_empty(tokens, heads.number, dtype=state_dtype(qkv.dtype))
    return Attended(qkv.new_empty(tokens, width // 3), lse)


def history(like: Tensor, sequences: Sequences) -> History:
    r, z = (like.new_empty(MEMORY, *like.shape) for _ in range(2))
    return History(r, z, like.new_empty(sequences.count, MEMORY, MEMORY))
