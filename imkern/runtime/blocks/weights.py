"""A layer's parameters. Schedules apply them, apply their transposes and accumulate pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

from imkern.runtime.contract import Constant, Dropout, Kernels, Norm, Product, Relative

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# A product over fewer rows than this spends much of its time on reading and writing the gradient.
_ENOUGH_ROWS = 256

Gradient: TypeAlias = "Tensor | list[tuple[Tensor, Tensor]] | None"
"""The sum so far in the state's precision, a list that records the pairs, or None if frozen."""


class Gradients(NamedTuple):
    """The gradients of one module."""

    weight: Gradient = None
    bias: Gradient = None


def with_zeros(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor] | None:
    """The biases of the blocks that one product joins. It takes all of them or none."""
    if all(bias is None for bias in biases):
        return None
    return [w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases, strict=True)]


def _is_sum(gradient: Gradient) -> TypeGuard[Tensor]:
    return not isinstance(gradient, list | None)


def _joined(grads: Sequence[Gradients]) -> Sequence[Gradients]:
    """Gradients that are the chunks of one tensor take one launch, as one module's do."""

    def whole(parts: Sequence[Gradient]) -> Tensor | None:
        base = getattr(parts[0], "_base", None)
        shared = all(_is_sum(part) and part._base is base for part in parts)
        return base if shared else None

    weight, bias = map(whole, zip(*grads, strict=True))
    complete = weight is not None and (bias is not None or all(own.bias is None for own in grads))
    return [Gradients(weight, bias)] if complete else grads


class Linear:
    """One product, for one or more modules that share an input."""

    def __init__(self, kernels: Kernels, product: Product, grads: Sequence[Gradients]) -> None:
        self._kernels, self._product, self._grads = kernels, product, _joined(grads)
        # Pairs wait to share a product, and a scale. Those of tangents, which have no bias, wait
        # apart: their inputs shrink with the loss, and integers would round them away.
        self._waiting: dict[bool, tuple[float, list[tuple[Tensor, Tensor]]]] = {}

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        return self._product.apply(x, bias=bias, skip=skip)

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        return self._product.apply_gelu(x, keep=keep)

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        return self._product.transpose(dy, into)

    def _by_module(self, dy: Tensor) -> Iterator[tuple[Gradients, Tensor]]:
        count = len(self._grads)
        return zip(self._grads, dy.chunk(count, dim=1) if count > 1 else [dy], strict=True)

    def accumulate(self, dy: Tensor, x: Tensor, scale: float, *, bias: bool) -> None:
        """Neither tensor may be written before `flush`."""
        for grads, block in self._by_module(dy):
            if isinstance(grads.weight, list):
                grads.weight.append((scale * block, x))
            if bias and _is_sum(grads.bias):
                self._kernels.column_sums(grads.bias, block, None, scale)
        if any(_is_sum(grads.weight) for grads in self._grads):
            shared, pairs = self._waiting.setdefault(bias, (scale, []))
            pairs.append((dy if scale == shared else dy * (scale / shared), x))
            if len(pairs) * len(x) >= _ENOUGH_ROWS:
                self._add(*self._waiting.pop(bias))

    def flush(self) -> None:
        """Adds the pairs that wait to the gradients."""
        while self._waiting:
            self._add(*self._waiting.popitem()[1])

    def _add(self, scale: float, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        import torch  # which a plan, having no gradients, does without

        dy, x = (own[0] if len(own) == 1 else torch.cat(own) for own in zip(*pairs, strict=True))
        for grads, block in self._by_module(dy):
            if _is_sum(grads.weight):
                self._product.accumulate(grads.weight, block, x, scale)


class LayerNorm:
    """The kernels apply a norm's diagonal weight themselves, so only its gradient is here."""

    def __init__(
        self, kernels: Kernels, weight: Constant, bias: Constant | None, grads: Gradients
    ) -> None:
        self._kernels, self._grads, self._values = kernels, grads, (weight, bias)

    def with_settings(self, eps: float, dropout: Dropout | None) -> Norm:
        return Norm(*self._values, eps, dropout)

    def accumulate(self, dy: Tensor, unit: Tensor, scale: float, *, bias: bool) -> None:
        if _is_sum(self._grads.weight):
            self._kernels.column_sums(self._grads.weight, dy, unit, scale)
        if bias and _is_sum(self._grads.bias):
            self._kernels.column_sums(self._grads.bias, dy, None, scale)


class Weights(NamedTuple):
    """A block's, ready for one back end. They can outlive a call."""

    kernels: Kernels
    dtype: torch.dtype  # of the products
    operand: torch.dtype
    state: torch.dtype
    linears: dict[str, Linear]
    norms: dict[str, LayerNorm]
    relative: Relative | None = None

    def flush(self) -> None:
        """Completes the gradients, after a backward pass."""
        for linear in self.linears.values():
            linear.flush()
