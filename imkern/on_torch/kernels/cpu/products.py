"""Matrix products on live weights, which are read where they lie or are packed for one call."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from imkern.on_torch.kernels.blas import BlasProduct
from imkern.on_torch.kernels.cpu.packed import PackedProduct
from imkern.on_torch.kernels.rows import NativeRows
from imkern.runtime.compiled.processor import WINOGRAD_WIDTH, library, native_instructions
from imkern.runtime.contract import Product

# A gradient over fewer rows saves less by Winograd's rule than it spends on rotating a side.
_WINOGRAD_ROWS = 384
_WINOGRAD_LOOP_ROWS = 48  # the same for a solver's backward pass, which rotates a weight once


class _NativeProduct:
    """Takes the blocks one by one: joining them would cost as much as a short product."""

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None, dtype: torch.dtype
    ) -> None:
        self._weights = [weight.to(dtype) for weight in weights]
        self._biases = [bias.to(dtype) for bias in biases] if biases else [None] * len(weights)
        self._heights = [weight.shape[0] for weight in weights]
        self._gemm = library().gemm

    def _blocks(self, y: Tensor | None) -> Sequence[Tensor | None]:
        if y is None or len(self._heights) == 1:
            return [y] * len(self._heights)
        return y.split_with_sizes(self._heights, dim=1)

    def _rows_for(self, x: Tensor) -> Tensor:
        return x.new_empty(x.shape[0], sum(self._heights))

    def _apply(self, x: Tensor, bias: bool, *outputs: Tensor | None) -> None:
        blocks = map(self._blocks, outputs)
        for weight, offset, *block in zip(self._weights, self._biases, *blocks, strict=True):
            self._gemm(x, weight, True, offset if bias else None, 1.0, False, *block)

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        self._apply(x, bias, skip, None, y := self._rows_for(x))
        return y

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        m = self._rows_for(x)
        self._apply(x, True, None, m, z := self._rows_for(x) if keep else m)
        return z, m

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        dx = dy.new_empty(dy.shape[0], self._weights[0].shape[1]) if into is None else into
        for i, (weight, block) in enumerate(zip(self._weights, self._blocks(dy), strict=True)):
            self._gemm(block, weight, False, None, 1.0, i > 0 or into is not None, None, None, dx)
        return dx

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        if dy.shape[0]:
            # The product reads its left side in place, and by columns it would miss the cache.
            left = dy.new_empty(dy.shape[1], dy.shape[0])
            library().transpose(dy, left)
            self._gemm(left, x, False, None, scale, True, None, None, into)


class _RoundingProduct:
    """A 16-bit product in fp32, on rounded operands. torch's own fallback is 80 times slower."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        dtype: torch.dtype,
        repeated: bool,
    ) -> None:
        self._dtype = dtype
        self._exact = product(
            [*map(self._rounded, weights)], biases, torch.float32, repeated=repeated
        )

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).float()

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        return self._exact.apply(self._rounded(x), bias=bias, skip=skip)

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        return self._exact.apply_gelu(self._rounded(x), keep=keep)

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        return self._exact.transpose(self._rounded(dy), into)

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        self._exact.accumulate(into, self._rounded(dy), self._rounded(x), scale)


class _WinogradProduct:
    """Takes the rule where it pays. An answer must ignore its batch, so only gradients go by rows.

    A `repeated` weight is packed once for many products, and its transposes give answers too.
    """

    def __init__(self, plain: Product, winograd: Product, repeated: bool) -> None:
        self._plain, self._winograd, self._repeated = plain, winograd, repeated
        forwards = winograd if repeated else plain
        self.apply, self.apply_gelu = forwards.apply, forwards.apply_gelu

    def _for(self, dy: Tensor) -> Product:
        return self._winograd if len(dy) >= _WINOGRAD_ROWS else self._plain

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        return (self._winograd if self._repeated else self._for(dy)).transpose(dy, into)

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        self._for(dy).accumulate(into, dy, x, scale)


@cache
def _torch_is_fast(dtype: torch.dtype) -> bool:
    """Whether it has oneDNN's product for this 16-bit type on this processor."""
    name = f"_is_mkldnn_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)())


def product(
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    dtype: torch.dtype,
    *,
    repeated: bool = False,
    tokens: int | None = None,
) -> Product:
    """A solver's loop is `repeated`: it multiplies often enough to pay for packing in fp32 too.

    Its backward pass gives the number of its `tokens`.
    """
    wide = min(sum(map(len, weights)), weights[0].shape[1]) >= WINOGRAD_WIDTH
    under_autocast = dtype == torch.bfloat16 and weights[0].dtype == torch.float32
    if wide and under_autocast and native_instructions("int16") == "winograd_int16":
        return PackedProduct(weights, biases, "int16", "unrotated_int16")
    if dtype == torch.bfloat16 and native_instructions("bf16"):
        return PackedProduct(weights, biases, "bf16")
    if dtype.itemsize == 2 and _torch_is_fast(dtype):
        return BlasProduct(weights, biases, dtype, NativeRows(lambda device: library()).gelu)
    if dtype.itemsize == 2:
        return _RoundingProduct(weights, biases, dtype, repeated)
    in_fp32 = dtype == torch.float32
    if repeated and in_fp32:
        plain: Product = PackedProduct(weights, biases, "fp32")
    else:
        plain = _NativeProduct(weights, biases, dtype)
    few = tokens is not None and tokens < _WINOGRAD_LOOP_ROWS
    if wide and in_fp32 and not few and native_instructions("fp32") == "winograd_fp32":
        winograd = PackedProduct(weights, biases, "fp32", "winograd_fp32")
        return _WinogradProduct(plain, winograd, repeated)
    return plain


repeated_product = partial(product, repeated=True)
