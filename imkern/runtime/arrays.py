"""Arrays and their dtypes, for code that runs with torch and without it."""

from __future__ import annotations

import mmap
import sys
from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy
from numpy.typing import NDArray

from imkern.runtime.caching import cached_property

if TYPE_CHECKING:
    import torch

HostArray: TypeAlias = NDArray[Any]
Array: TypeAlias = Union[HostArray, "torch.Tensor"]
"""A numpy array, which may be read-only and unaligned as a mapped file's is, or a live tensor."""

BF16 = numpy.dtype([("bf16", "<u2")])
"""numpy has no bf16, so an array of this dtype holds its bits."""


class DType(StrEnum):
    """Each has torch's name for a value."""

    INT8, INT16, INT64 = "int8", "int16", "int64"
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = "float16", "bfloat16", "float32", "float64"

    @cached_property
    def in_numpy(self) -> numpy.dtype[Any]:
        return BF16 if self is DType.BFLOAT16 else numpy.dtype(self.value)

    @cached_property
    def in_torch(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.value)
        return dtype

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def state(self) -> DType:
        """The precision of the state when the products run in this one."""
        return self if self is DType.FLOAT64 else DType.FLOAT32

    def __repr__(self) -> str:
        return self.value


@cache
def as_dtype(dtype: DType | torch.dtype | numpy.dtype[Any] | str) -> DType:
    """Raises `ValueError` for one that no model here can have."""
    if isinstance(dtype, numpy.dtype) and dtype == BF16:
        return DType.BFLOAT16
    return dtype if isinstance(dtype, DType) else DType(str(dtype).removeprefix("torch."))


def array_types() -> tuple[type, ...]:
    """For `isinstance`. There are no tensors until something has imported torch."""
    return numpy.ndarray, getattr(sys.modules.get("torch"), "Tensor", numpy.ndarray)


def cast(array: HostArray, dtype: DType) -> HostArray:
    """It rounds as torch does, and returns the array itself if that has the dtype."""
    if array.dtype == dtype.in_numpy:
        return array
    if array.dtype == BF16:
        array = (array["bf16"].astype(numpy.uint32) << 16).view(numpy.float32)
    if dtype is not DType.BFLOAT16:
        return array.astype(dtype.in_numpy, copy=False)
    bits = array.astype(numpy.float32).view(numpy.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return numpy.where(numpy.isnan(array), 0x7FC0, nearest_even).astype(numpy.uint16).view(BF16)


def as_numpy(array: Array) -> HostArray:
    """It shares the memory of a tensor on the CPU, and may be read-only."""
    if isinstance(array, numpy.ndarray):
        return array
    import torch

    # `Tensor.numpy` would forbid resizing the tensor's storage for good, which FSDP does.
    if (tensor := array.detach().cpu()).dtype == torch.bfloat16:
        return numpy.from_dlpack(tensor.view(torch.int16)).view(BF16)
    return numpy.from_dlpack(tensor)


def as_tensor(array: Array) -> torch.Tensor:
    """It shares the memory of a numpy array that is writable, aligned and contiguous."""
    if not isinstance(array, numpy.ndarray):
        return array
    import torch

    if array.dtype == BF16:
        return as_tensor(array.view(numpy.int16)).view(torch.bfloat16)
    return torch.from_numpy(array if array.flags.carray else array.copy())


def mapping_of(array: HostArray) -> mmap.mmap | None:
    """The read-only mapping of a file in which the array lies."""
    owner: object = array
    while isinstance(owner, numpy.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None


def drop_pages(array: HostArray) -> None:
    """Or all of a model's file would count as this process's memory as it is read."""
    if mapping := mapping_of(array):
        mapping.madvise(mmap.MADV_DONTNEED)
