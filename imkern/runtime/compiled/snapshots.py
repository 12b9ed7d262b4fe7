"""Weights in the forms that C++ reads, which share no memory with a model or with its files."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy

from imkern.runtime.arrays import BF16, DType, HostArray, cast, drop_pages, mapping_of
from imkern.runtime.compiled.processor import library
from imkern.runtime.container import threads

LINE = 16  # floats in a cache line
_PIECE = 2**20  # values, of which a mapped table has more if it is worth keeping out of memory


class PackedWeight(NamedTuple):
    """[outputs, inputs], in the order in which one kind of instruction reads it. See packed.h."""

    words: HostArray
    bias: HostArray
    scales: HostArray  # this and the next two are for rotated rows
    excesses: HostArray
    factors: HostArray


def on_lines(size: int) -> HostArray:
    """Zeros in fp32 that start at a cache line."""
    room = numpy.zeros(size + LINE, numpy.float32)
    return room[-room.ctypes.data // room.itemsize % LINE :][:size]


def rooms(products: Sequence[tuple[tuple[int, int], str]]) -> list[HostArray]:
    """For the words of weights with these shapes and instructions.

    They share one array, since numpy asks for huge pages only for a large one.
    """
    sizes = [getattr(library().packed, name).size(*shape) for shape, name in products]
    return numpy.split(on_lines(sum(sizes)), [*accumulate(sizes)])[:-1]


def pack(
    blocks: Sequence[HostArray],
    biases: Sequence[HostArray | None],
    instructions: str,
    room: HostArray | None = None,
    gains: HostArray | float = 1.0,
) -> PackedWeight:
    """Joins the blocks of rows, and their biases. `gains` are the inputs' likely sizes."""
    kernel = getattr(library().packed, instructions)
    outputs, inputs = sum(map(len, blocks)), blocks[0].shape[1]
    words = on_lines(kernel.size(outputs, inputs)) if room is None else room
    columns, factors = outputs + -outputs % kernel.block_columns, on_lines(inputs)
    factors[:] = 1 / gains
    offset, scales, excesses = on_lines(3 * columns).reshape(3, columns)
    narrow = (cast(block, DType.FLOAT32) if block.itemsize > 4 else block for block in blocks)
    given = [block.view(numpy.uint16) if block.dtype == BF16 else block for block in narrow]
    kernel.pack_stored(given, inputs, threads(), words, scales, excesses, factors)
    for start, bias in zip(accumulate(map(len, blocks), initial=0), biases, strict=False):
        if bias is not None:
            offset[start : start + len(bias)] = cast(bias, DType.FLOAT32)
    for block in blocks:
        drop_pages(block)
    return PackedWeight(words, offset, scales, excesses, factors)


def copied(array: HostArray, dtype: DType) -> HostArray:
    """A large table from a mapped file goes to a temporary file, if one can be written.

    Then only the rows that are looked up take memory. The model's own file would not do, since it
    may be overwritten while the model is served.
    """
    if array.size > _PIECE and mapping_of(array):
        with suppress(OSError), TemporaryFile() as file:
            for piece in numpy.array_split(array, array.size // _PIECE):
                file.write(numpy.ascontiguousarray(cast(piece, dtype)).data)
                drop_pages(array)
            file.flush()
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return numpy.frombuffer(pages, dtype.in_numpy).reshape(array.shape)
    copy = cast(array, dtype).copy()
    drop_pages(array)
    return copy
