"""The allowance for rounding."""

import torch
from torch import Tensor


def cushion(dtype: torch.dtype, *values: Tensor) -> float:
    """How far a gap may move in other batches and on other hardware, for logits like `values`."""
    largest = max(float(one.abs().max()) for one in values)
    return max(1e-3, 4 * torch.finfo(dtype).eps * largest)
