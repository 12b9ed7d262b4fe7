"""LoRA in training: y = x Wᵀ + dropout(x) Aᵀ Bᵀ, which needs no gradient of W.

With its mask fixed, the second term is linear in x. So it joins the three verbs on a weight, and
every schedule and solver takes it as it takes W.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from imkern.runtime.blocks.weights import Gradients, Linear
from imkern.runtime.contract import Dropout, Kernels, Product


class Adapter(NamedTuple):
    module: str  # one of the block's `MODULES`
    p: float  # of its dropout
    # Numbers its mask, after the block's own. DeBERTa's q, k and v share one if one Linear has all.
    site: int
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], times LoRA's scale


class Term(NamedTuple):
    """An adapter within one product. Its matrices are operands, and their gradients state."""

    adapter: Adapter
    columns: slice  # of the product's outputs
    da: Tensor | None
    db: Tensor | None


class AdaptedLinear(Linear):
    def __init__(
        self, kernels: Kernels, product: Product, grads: Sequence[Gradients], terms: Sequence[Term]
    ) -> None:
        super().__init__(kernels, product, grads)
        self._terms, self._masks = terms, dict[int, Tensor]()

    def draw_masks(self, tokens: int, seed: Tensor, first_site: int) -> None:
        """For one call. Each is the back end's dropout of relu(1)."""
        for _, p, site, a, _ in (term.adapter for term in self._terms if term.adapter.p > 0):
            ones, dropout = a.new_ones(tokens, a.shape[1]), Dropout(p, seed, first_site + site)
            self._masks[site] = self._kernels.activate(ones, "relu", False, dropout)

    def _dropped(self, x: Tensor, adapter: Adapter) -> Tensor:
        return x * self._masks[adapter.site] if adapter.site in self._masks else x

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        y = super().apply(x, bias=bias, skip=skip)
        for own, columns, _, _ in self._terms:
            _add_product(y[:, columns], self._dropped(x, own) @ own.a.T, own.b.T)
        return y

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        z = self.apply(x, bias=True)
        return z, self._kernels.gelu(z)

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        dx = super().transpose(dy, into)
        for own, columns, _, _ in self._terms:
            dx += self._dropped(dy[:, columns] @ own.b @ own.a, own)
        return dx

    def accumulate(self, dy: Tensor, x: Tensor, scale: float, *, bias: bool) -> None:
        super().accumulate(dy, x, scale, bias=bias)
        for own, columns, da, db in self._terms:
            dropped = self._dropped(x, own)
            if da is not None:
                _add_product(da, (dy[:, columns] @ own.b).T, dropped, scale)
            if db is not None:
                _add_product(db, dy[:, columns].T, dropped @ own.a.T, scale)


def _add_product(into: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    if into.dtype == left.dtype:
        into.addmm_(left, right, alpha=scale)
    else:
        into.add_(left @ right, alpha=scale)
