"""LayerNorms that are computed inside the kernel that reads them, and never stored.

`engine.fusion` decides which those are.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels.triton.device import (
    Pointer,
    Value,
    inverse_root,
    load,
    number,
    row_sum,
)
from imkern.runtime.contract import DeferredNorm

_ABSENT = (None, None, None, 0.0)


@triton.jit
def normalise(total: Value, inside: Value, eps: Value, WIDTH: tl.constexpr) -> tuple[Value, Value]:
    """The row with mean 0 and variance 1, and rstd."""
    centred = tl.where(inside, total - row_sum(total) * (1.0 / WIDTH), 0.0)
    rstd = inverse_root(row_sum(centred * centred) * (1.0 / WIDTH) + number(eps, total))
    return centred * rstd, rstd


@triton.jit
def layer_norm(
    total: Value, Weight: Pointer, Bias: Pointer, eps: Value, columns: Value, WIDTH: tl.constexpr
) -> Value:
    inside = columns < WIDTH
    y = normalise(total, inside, eps, WIDTH)[0] * load(Weight, columns, inside)
    if Bias is not None:
        y += load(Bias, columns, inside)
    return y


@triton.jit
def add_norm(
    skip: Value, Branch: Pointer, Weight: Pointer, Bias: Pointer, eps: Value, columns: Value,
    at: Value, WIDTH: tl.constexpr,
) -> Value:  # fmt: skip
    """LayerNorm(skip + branch), or just `skip` if there is no branch."""
    if Branch is not None:
        total = skip + load(Branch, at, columns < WIDTH)
        skip = layer_norm(total, Weight, Bias, eps, columns, WIDTH)
    return skip


def terms(y: Tensor | DeferredNorm, depth: int) -> tuple[Any, ...]:
    """The innermost skip, then the arguments of `depth` calls of `add_norm`."""
    if isinstance(y, DeferredNorm):
        return (*terms(y.skip, depth - 1), y.branch, *y.norm[:3])
    return (y, *_ABSENT * depth)
