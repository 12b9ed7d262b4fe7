"""Products on a tensor that is packed for them, in any of a frozen model's precisions."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from imkern.runtime.arrays import as_numpy, as_tensor
from imkern.runtime.caching import cached_property
from imkern.runtime.compiled import snapshots
from imkern.runtime.compiled.processor import best, library

_unused: dict[int, list[Tensor]] = defaultdict(list)  # by size, and at most one layer's at a time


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
        if kernel.rotated:
            offset = None if bias is None else as_numpy(bias)
            packed = snapshots.pack([as_numpy(weight)], [offset], instructions)
            self.arrays: list[Tensor | None] = [*map(as_tensor, packed)]
            return
        if (precision, weight.dtype) != ("bf16", torch.bfloat16):
            weight = weight.float()
        size = kernel.size(self.outputs, inputs)
        try:
            words = (_unused[size] if recycled else []).pop()
        except IndexError:
            words = weight.new_empty(size, dtype=torch.float32)
        if recycled:
            weakref.finalize(self, _unused[size].append, words)
        transposed = weight.stride(0) == 1
        source = weight.T if transposed else weight
        kernel.pack(source if source.stride(1) == 1 else source.contiguous(), transposed, words)
        spare = (0, -self.outputs % kernel.block_columns)
        self.arrays = [words, None if bias is None else pad(bias, spare), None, None, None]

    def multiply(
        self, x: Tensor, bias: bool, skip: Tensor | None, activated: Tensor | None, out: Tensor
    ) -> Tensor:
        words, offset, *columns = self.arrays
        scratch = None if self._instructions == "fp32" else self._scratch(out)
        offset = offset if bias else None
        self._kernel.gemm(x, False, scratch, words, offset, *columns, 1.0, skip, activated, out)
        return out

    def add_product(self, into: Tensor, x: Tensor, scale: float) -> None:
        """into += scale * xᵀ Wᵀ."""
        self._kernel.gemm(x, True, self._scratch(into), *self.arrays, scale, into, None, into)

    def _scratch(self, out: Tensor) -> Tensor:
        return out.new_empty((len(out) + -len(out) % self._kernel.group) * self._converted_width)


class PackedProduct:
    """A product on fp32 operands. It packs the weight, and its transpose, on their first use."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] | None,
        precision: str,
        instructions: str | None = None,
    ) -> None:
        self._weight = weights[0] if len(weights) == 1 else torch.cat(list(weights))
        self._bias = None if biases is None else torch.cat(list(biases)).float()
        self._kind = precision, instructions

    @cached_property
    def forwards(self) -> _PackedTensor:
        return _PackedTensor(self._weight, self._bias, *self._kind)

    @cached_property
    def backwards(self) -> _PackedTensor:
        return _PackedTensor(self._weight.T, None, *self._kind)

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        y = x.new_empty(len(x), self.forwards.outputs)
        return self.forwards.multiply(x, bias, skip, None, y)

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        m = x.new_empty(len(x), self.forwards.outputs)
        return self.forwards.multiply(x, True, None, m, torch.empty_like(m) if keep else m), m

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        dx = dy.new_empty(len(dy), self.backwards.outputs) if into is None else into
        return self.backwards.multiply(dy, False, into, None, dx)

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        """The sum is over tokens, so x takes the weight's place. For fp32 and native bf16."""
        if len(x):
            _PackedTensor(x.T, None, *self._kind, recycled=False).add_product(into, dy, scale)
