"""Matrix products by the BLAS behind torch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _stack(blocks: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return blocks[0].to(dtype) if len(blocks) == 1 else torch.cat(list(blocks)).to(dtype)


def _add_product(into: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    if into.dtype == a.dtype:
        return into.addmm_(a, b, alpha=scale)
    if into.is_cuda:  # only there can torch write a 16-bit product straight to fp32
        return torch.addmm(into, a, b, out_dtype=into.dtype, alpha=scale, out=into)
    return into.add_(a @ b, alpha=scale)


class BlasProduct:
    """Joins the blocks into one weight in `dtype`, so that Q, K and V are one product."""

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], dtype: torch.dtype
    ) -> None:
        self._weight = _stack(weights, dtype)
        self._bias = _stack(biases, dtype)
        self._dtype = dtype

    def apply(self, x: Tensor, *, bias: bool) -> Tensor:
        y = torch.nn.functional.linear(
            x.to(self._dtype), self._weight, self._bias if bias else None
        )
        return y.to(x.dtype)

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        if into is None:
            return (dy.to(self._dtype) @ self._weight).to(dy.dtype)
        return _add_product(into, dy.to(self._dtype), self._weight, 1.0)

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        _add_product(into, dy.to(self._dtype).T, x.to(self._dtype), scale)
