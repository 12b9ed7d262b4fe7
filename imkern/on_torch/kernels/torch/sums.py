"""Gradients of biases and LayerNorm weights."""

from torch import Tensor


def column_sums(into: Tensor, dy: Tensor, x: Tensor | None, scale: float) -> None:
    into.add_((dy if x is None else dy * x).sum(0, dtype=into.dtype), alpha=scale)
