"""Products on a tensor that is packed for them, in any of a frozen model's precisions."""

import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from imkern.runtime.caching import cached_property
from imkern.runtime.compiled.processor import best, library

# By size, with room for one layer's.
_unused: dict[int, deque[Tensor]] = defaultdict(lambda: deque(maxlen=8))
_MOST_TOKENS = 3072  # in one sum: int16 rounds a longer one more coarsely, and it leaves the cache


class _PackedTensor:
    """A `snapshots.PackedWeight` in tensors."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        precision: str,
        instructions: str | None,
        *,
        recycled: bool = True,
    ) -> None:
        """With `recycled`, its memory goes to the next of its size, which saves page faults."""
        self._instructions = instructions = instructions or best(precision, precision != "fp32")
        self._kernel = kernel = getattr(library().packed, instructions)
        self.outputs, inputs = weight.shape
        self._converted_width = kernel.converted_width(inputs)
        if (precision, weight.dtype) != ("bf16", torch.bfloat16):
            weight = weight.float()
        size, spare = kernel.size(self.outputs, inputs), -self.outputs % kernel.block_columns
        try:
            self.words = (_unused[size] if recycled else deque()).pop()
        except IndexError:
            self.words = weight.new_empty(size, dtype=torch.float32)
        if recycled:
            weakref.finalize(self, _unused[size].append, self.words)
        self._bias = None if bias is None else pad(bias, (0, spare))
        self._scaling: tuple[Tensor | None, ...] = None, None, None
        if kernel.scaled:
            self._scaling = *weight.new_zeros(2, self.outputs + spare), weight.new_ones(inputs)
        transposed = weight.stride(0) == 1
        source = weight.T if transposed else weight
        source = source if source.stride(1) == 1 else source.contiguous()
        kernel.pack(source, transposed, self._arrays(bias=False))

    def _arrays(self, bias: bool) -> tuple[Tensor | None, ...]:
        return self.words, self._bias if bias else None, *self._scaling

    def multiply(
        self, x: Tensor, bias: bool, skip: Tensor | None, activated: Tensor | None, out: Tensor
    ) -> Tensor:
        scratch = None if self._instructions == "fp32" else self._scratch(out)
        self._kernel.gemm(x, False, scratch, self._arrays(bias), 1.0, skip, activated, out)
        return out

    def add_product(self, into: Tensor, x: Tensor, scale: float) -> None:
        """into += scale * xᵀ Wᵀ."""
        arrays = self._arrays(bias=False)
        self._kernel.gemm(x, True, self._scratch(into), arrays, scale, into, None, into)

    def _scratch(self, out: Tensor) -> Tensor:
        rows = out.shape[0]
        return out.new_empty((rows + -rows % self._kernel.group) * self._converted_width)


class PackedProduct:
    """A product on fp32 operands. It packs the weight, and its transpose, on their first use."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        precision: str,
        instructions: str | None = None,
    ) -> None:
        self._weights, self._biases, self._kind = weights, biases, (precision, instructions)

    @cached_property
    def _weight(self) -> Tensor:
        return self._weights[0] if len(self._weights) == 1 else torch.cat(list(self._weights))

    @cached_property
    def forwards(self) -> _PackedTensor:
        bias = None if self._biases is None else torch.cat(list(self._biases)).float()
        return _PackedTensor(self._weight, bias, *self._kind)

    @cached_property
    def backwards(self) -> _PackedTensor:
        return _PackedTensor(self._weight.T, None, *self._kind)

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        y = x.new_empty(x.shape[0], self.forwards.outputs)
        return self.forwards.multiply(x, bias, skip, None, y)

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        m = x.new_empty(x.shape[0], self.forwards.outputs)
        return self.forwards.multiply(x, True, None, m, torch.empty_like(m) if keep else m), m

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        dx = dy.new_empty(dy.shape[0], self.backwards.outputs) if into is None else into
        return self.backwards.multiply(dy, False, into, None, dx)

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        """The sum is over tokens, so x takes the weight's place."""
        for start in range(0, len(x), _MOST_TOKENS):
            rows = slice(start, start + _MOST_TOKENS)
            packed = _PackedTensor(x[rows].T, None, *self._kind, recycled=False)
            packed.add_product(into, dy[rows], scale)
