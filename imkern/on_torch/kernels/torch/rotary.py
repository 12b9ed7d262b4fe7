"""Rotary positions: element j of a head's first half and of its second turn together."""

import torch
from torch import Tensor

from imkern.runtime.contract import Rotary


def rotate(into: Tensor, rotary: Rotary, sign: float) -> Tensor:
    cos, sin, end = rotary.cos[:, None], sign * rotary.sin[:, None], into.shape[1] // 3 * 2
    first, second = torch.unflatten(into[:, :end], 1, (-1, 2, cos.shape[2])).unbind(2)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=2)
    return torch.cat([turned.flatten(1).to(into.dtype), into[:, end:]], dim=1)
