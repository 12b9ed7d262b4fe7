"""Large zeros on huge pages: for gradients, and for the padding around real tokens.

The system may take large tensors' memory back after each step, and touching it again in pages of
4 KB took a sixth of BERT-base's step in bf16. numpy asks for huge pages, where torch does not. It
still takes them from the process's allocator, so one that keeps freed memory spares every fault.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy
import torch
from torch import Tensor

from imkern.on_torch.autograd.watchers import is_watched

_LINE, _LARGE = 64, 2**22  # bytes. numpy asks for huge pages from the second on.


def is_large(size: int, like: Tensor) -> bool:
    """Whether zeros of this many bytes come from numpy, which a trace could not record."""
    plain = type(like) in (Tensor, torch.nn.Parameter)  # and not fake or sharded
    return not is_watched(like) and plain and like.is_cpu and size >= _LARGE


def zeros(shapes: Sequence[Sequence[int]], dtype: torch.dtype, like: Tensor) -> list[Tensor]:
    """On the device of `like`. Each has a storage of its own, as the results of an op must."""
    sizes = [prod(shape) * dtype.itemsize for shape in shapes]
    if not (is_large(sum(sizes), like) and all(sizes)):
        return [like.new_zeros(shape, dtype=dtype) for shape in shapes]
    *starts, total = accumulate((size + -size % _LINE for size in sizes), initial=0)
    room = numpy.empty(total + _LINE, numpy.uint8)
    pages = room[-room.ctypes.data % _LINE :]
    torch.from_numpy(pages).zero_()
    storages = (
        torch.from_numpy(pages[start : start + size]).untyped_storage()
        for size, start in zip(sizes, starts, strict=True)
    )
    pairs = zip(storages, shapes, strict=True)
    return [like.new_empty(0, dtype=dtype).set_(own).resize_(shape) for own, shape in pairs]


def gathered(table: Tensor, index: Tensor, frozen_row: int | None = None) -> Tensor:
    """These rows of the table. Its gradient starts as `zeros`, and stays so in `frozen_row`."""
    rows: Tensor = _Gathered.apply(table, index, frozen_row)
    return rows


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(table: Tensor, index: Tensor, frozen_row: int | None) -> Tensor:
        return table.index_select(0, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int | None], output: Tensor) -> None:
        table, index, ctx.frozen_row = inputs
        ctx.shape = table.shape
        ctx.save_for_backward(index)

    @staticmethod
    def backward(ctx: Any, drows: Tensor) -> tuple[Tensor, None, None]:
        (dtable,) = zeros([ctx.shape], drows.dtype, drows)
        dtable.index_add_(0, ctx.saved_tensors[0], drows)
        if ctx.frozen_row is not None:
            dtable[ctx.frozen_row] = 0
        return dtable, None, None
