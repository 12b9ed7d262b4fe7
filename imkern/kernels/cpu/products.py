"""Matrix products on weights as they lie in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imkern.kernels.blas import BlasProduct
from imkern.kernels.contract import Product
from imkern.kernels.cpu.compiled import library


class _NativeProduct:
    """Takes the blocks one by one: joining them would cost as much as a short product."""

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], dtype: torch.dtype
    ) -> None:
        self._weights = [weight.to(dtype) for weight in weights]
        self._biases = [bias.to(dtype) for bias in biases]
        self._heights = [weight.shape[0] for weight in weights]
        self._gemm = library().gemm

    def _blocks(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes(self._heights, dim=1) if len(self._heights) > 1 else [y]

    def apply(self, x: Tensor, *, bias: bool) -> Tensor:
        y = x.new_empty(x.shape[0], sum(self._heights))
        for weight, offset, block in zip(self._weights, self._biases, self._blocks(y), strict=True):
            self._gemm(x, weight, True, offset if bias else None, 1.0, False, block)
        return y

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        dx = dy.new_empty(dy.shape[0], self._weights[0].shape[1]) if into is None else into
        for i, (weight, block) in enumerate(zip(self._weights, self._blocks(dy), strict=True)):
            self._gemm(block, weight, False, None, 1.0, i > 0 or into is not None, dx)
        return dx

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        if dy.shape[0]:
            # The product reads its left side in place, and by columns it would miss the cache.
            left = dy.new_empty(dy.shape[1], dy.shape[0])
            library().transpose(dy, left)
            self._gemm(left, x, False, None, scale, True, into)


def product(weights: Sequence[Tensor], biases: Sequence[Tensor], dtype: torch.dtype) -> Product:
    """16-bit products go to torch, which knows the processor's instructions for them."""
    kind = BlasProduct if dtype.itemsize == 2 else _NativeProduct
    return kind(weights, biases, dtype)
