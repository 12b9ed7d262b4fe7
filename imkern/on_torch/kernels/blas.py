"""Matrix products by the BLAS behind torch."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch._subclasses import FakeTensor


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes microseconds to do nothing, and on a GPU the host is the limit of training."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _stack(blocks: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return blocks[0].to(dtype) if len(blocks) == 1 else torch.cat(list(blocks)).to(dtype)


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def writes_fp32(a: Tensor) -> bool:
    """Whether torch can write a product of these 16-bit operands straight to fp32."""
    if not a.is_cuda:
        return False
    if a.dtype == torch.bfloat16:
        return _capability(a.device) >= (8, 0)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def _add_product(total: Tensor, a: Tensor, b: Tensor, scale: float, out: Tensor | None) -> Tensor:
    # Without data, addmm takes mixed dtypes, and torch 2.11 fails on `out_dtype`.
    if total.dtype == a.dtype or a.is_meta or isinstance(a, FakeTensor):
        return torch.addmm(total, a, b, alpha=scale, out=out)
    if writes_fp32(a):
        return torch.addmm(total, a, b, out_dtype=total.dtype, alpha=scale, out=out)
    return torch.add(total, a @ b, alpha=scale, out=out)


class BlasProduct:
    """Joins the blocks into one weight in `dtype`, so that Q, K and V are one product.

    Its epilogues are operations of their own. `gelu` is the back end's.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        dtype: torch.dtype,
        gelu: Callable[[Tensor], Tensor] = torch.nn.functional.gelu,
    ) -> None:
        self.weight = _stack(weights, dtype)
        self.bias = None if biases is None else _stack(biases, dtype)
        self._dtype, self._gelu = dtype, gelu

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        left, offset = _as(x, self._dtype), self.bias if bias else None
        if skip is None:
            return _as(torch.nn.functional.linear(left, self.weight, offset), x.dtype)
        return _add_product(skip if offset is None else skip + offset, left, self.weight.T, 1, None)

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        z = self.apply(x, bias=True)
        return z, self._gelu(z)

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        if into is None:
            return _as(_as(dy, self._dtype) @ self.weight, dy.dtype)
        return _add_product(into, _as(dy, self._dtype), self.weight, 1.0, into)

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        _add_product(into, _as(dy, self._dtype).T, _as(x, self._dtype), scale, into)
