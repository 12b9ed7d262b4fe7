"""The counter-based dropout mask. Every back end draws the same bits."""

import torch
from torch import Tensor

from imkern.runtime.contract import Dropout

_LOW = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in int64 since torch has no arithmetic on uint32."""
    x = x & _LOW
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW
    return x ^ (x >> 16)


def mask(
    dropout: Dropout, rows: Tensor, width: int, dtype: torch.dtype, head: Tensor | int = 0
) -> Tensor:
    """0 or 1 / (1 - p), with the shape of `rows` and `head` broadcast, then `width` columns."""
    seed = dropout.seed[0]
    key = _mix(_mix(rows ^ seed) + (seed >> 32) + (dropout.site + head) * _GOLDEN)
    bits = _mix(key[..., None] + torch.arange(width, device=rows.device) * _GOLDEN)
    return (bits >> 8 >= dropout.threshold).to(dtype) * dropout.scale


def drop(x: Tensor, dropout: Dropout | None) -> Tensor:
    if dropout is None:
        return x
    return x * mask(dropout, torch.arange(x.shape[0], device=x.device), x.shape[1], x.dtype)
