"""The `cuda` back end: the kernels of csrc/cuda, and Triton's for all that those leave out."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.kernels import triton
from imkern.on_torch.kernels.blas import BlasProduct
from imkern.on_torch.kernels.cuda.compiled import library
from imkern.on_torch.kernels.cuda.inference_rows import InferenceRows
from imkern.on_torch.kernels.rows import NativeRows

_BAND = 64  # rows that one block of `column_sums` adds up

_rows = NativeRows(lambda device: library(device))
product = partial(BlasProduct, gelu=_rows.gelu)
inference_rows = InferenceRows(lambda device: library(device))


@cache
def __getattr__(name: str) -> Any:
    """The contract's other operations."""
    return getattr(_rows if name in vars(NativeRows) else triton, name)


def check(device: torch.device) -> None:
    library(device)


def column_sums(into: Tensor, dy: Tensor, x: Tensor | None, scale: float) -> None:
    bands = into.new_empty(-(-dy.shape[0] // _BAND), dy.shape[1])
    library(dy.device).column_sums(into, dy, x, scale, bands)
