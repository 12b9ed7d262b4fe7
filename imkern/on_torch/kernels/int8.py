"""Products in int8 as their formulas, on torch's integer product. The method is the CPU's.

With H orthogonal and any factors f, x·w = H(f x) · H(w / f). The factors balance the two sides'
channels, and H spreads each outlier over a group of them, so that one scale suits a whole row.
Terms lie within ±127, so the sums of up to 133,000 of them are exact in 32 bits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

TOP = 127
LEAST_PEAK = 2.0**-100  # stands for a smaller one, so that a row of zeros has a scale
_STEP, _LARGEST_GROUP = 64, 256


class Quantized(NamedTuple):
    """Rotated rows. Each is its values times its scale, which is not finite unless the row was."""

    values: Tensor  # [rows, padded width], int8
    scales: Tensor  # [rows], fp32


def padded_width(width: int) -> int:
    return width + -width % _STEP


def group_of(width: int) -> int:
    """How many channels of such a row are rotated together."""
    return math.gcd(padded_width(width), _LARGEST_GROUP)


def empty_quantized(rows: int, width: int, device: torch.device) -> Quantized:
    values = torch.empty(rows, padded_width(width), dtype=torch.int8, device=device)
    return Quantized(values, values.new_empty(rows, dtype=torch.float32))


def quantize(x: Tensor, origin: Tensor | None, factors: Tensor) -> Quantized:
    """H((x - origin) factors), rounded over each row's range. H's entries are ±1."""
    width, y = x.shape[1], x.float() if origin is None else x.float() - origin
    y = pad(y * factors, (0, padded_width(width) - width))
    for level in range(group_of(width).bit_length() - 1):
        low, high = y.unflatten(1, (-1, 2, 2**level)).unbind(2)
        y = torch.stack((low + high, low - high), 2).flatten(1)
    scales = y.abs().amax(1).clamp_min(LEAST_PEAK) / TOP
    return Quantized((y / scales[:, None]).round().to(torch.int8).contiguous(), scales)


def library_sums(x: Tensor, weight: Tensor) -> Tensor:
    """x weightᵀ in int32. On CUDA, torch takes more than 16 rows, and outputs in eights."""
    rows, outputs = len(x), len(weight)
    x = x if rows > 16 else pad(x, (0, 0, 0, 32 - rows))
    weight = pad(weight, (0, 0, 0, -outputs % 8)) if outputs % 8 else weight
    return torch._int_mm(x, weight.T)[:rows, :outputs].contiguous()


def _signs(count: int) -> Tensor:
    """A fixed sequence of ±1 with no pattern, or H would gather a row's mean in one channel."""
    bits = numpy.arange(count, dtype=numpy.uint32)
    for _ in range(3):
        bits = (bits ^ bits >> 15) * numpy.uint32(0x9E3779B1) + 1
    return torch.from_numpy(1 - 2 * (bits >> 31).astype(numpy.float32))


def _factors(weight: Tensor, norm: Sequence[Tensor]) -> Tensor:
    """They level the rows' channels, to judge by the weight and by the norm that feeds it.

    A channel that the weight makes little of is often large in the rows, and half of that
    difference moves to them. So are those where the norm's weight or bias stands out.
    """
    levelled = (weight / weight.abs().amax(1, keepdim=True)).nan_to_num(0.0)
    squares = levelled.square().sum(0)
    factors = (squares / squares.max().clamp_min(1)).clamp_min(1e-30) ** 0.25
    if norm:
        sizes = torch.stack([*norm]).square().sum(0).sqrt()
        middle = sizes.sort().values[len(sizes) // 2]
        factors /= (sizes / middle.where(middle > 0, 1)).clamp(1, 16)
    return factors * _signs(len(factors)).to(factors.device)


class Int8Product:
    """A frozen weight, as [outputs, terms] in fp32. Its rows must come from its own `quantize`.

    `norm` has the weight and any bias of the norm that gives those rows. Results are `operand`s.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, norm: Sequence[Tensor], operand: torch.dtype
    ) -> None:
        self.factors, self.bias, self.operand = _factors(weight, norm), bias, operand
        self.weight = quantize(weight, None, 1 / (self.factors * group_of(weight.shape[1])))

    def quantize(self, x: Tensor, origin: Tensor | None) -> Quantized:
        return quantize(x, origin, self.factors)

    def apply(self, x: Quantized, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        y = library_sums(x.values, self.weight.values) * x.scales[:, None] * self.weight.scales
        y = y + self.bias if bias and self.bias is not None else y
        return y.to(self.operand) if skip is None else (y + skip).to(skip.dtype)

    def apply_gelu(self, x: Quantized, *, keep: bool) -> tuple[Tensor, Tensor]:
        z = self.apply(x, bias=True)
        return z, gelu(z)

    def transpose(self, dy: Quantized, into: Tensor | None = None) -> Tensor:
        """For a weight that was given transposed."""
        return self.apply(dy, bias=False, skip=into)
