"""Eager PyTorch with products that round alike on every CPU.

A BLAS picks its order of summation by the processor and the shape, and its error moves threefold
with that. A tolerance that is a multiple of eager's error needs one order: the plain one.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def running_sum(a, b):
    """a b, term by term in fp32."""
    total = a.new_zeros(*a.shape[:-1], b.shape[-1], dtype=torch.float32)
    for column, row in zip(a.float().unbind(-1), b.float().unbind(-2), strict=True):
        total += column[..., None] * row[..., None, :]
    return total


class PlainProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (aten.mm.default, aten.bmm.default, aten.addmm.default) and not kwargs:
            *bias, a, b = args
            if a.dtype != torch.float64:
                return sum(bias, running_sum(a, b)).to(a.dtype)
        return op(*args, **kwargs or {})


def plain_products(model):
    """For a small model in fewer bits than fp64. A large one's products would take too long."""
    small = model.config.hidden_size <= 128 and model.dtype != torch.float64
    return PlainProducts() if small and model.device.type == "cpu" else nullcontext()
