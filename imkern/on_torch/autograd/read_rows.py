"""The backward pass of a last layer, of whose output a loss reads only a few rows.

A classifier reads each text's first token, and a masked-language loss about one token in seven.
The other rows have a cotangent of 0 in every product after attention. Finding them in the
cotangent needs no knowledge of the head.
"""

from torch import Tensor

from imkern.runtime.contract import Product


def read_rows(dh: Tensor) -> Tensor | None:
    """The rows whose cotangent is not 0, if they are few enough to be worth gathering."""
    if len(dh) < 2 or 2 * dh[:, 0].count_nonzero() > len(dh):  # which spares most layers the rest
        return None
    rows = dh.ne(0).any(1).nonzero()[:, 0]
    return rows if 2 * len(rows) <= len(dh) else None


class OnRows:
    """A product whose cotangents are 0 outside `rows`. It takes one pair to accumulate."""

    def __init__(self, product: Product, rows: Tensor) -> None:
        self._product, self._rows = product, rows

    def apply(self, x: Tensor, *, bias: bool, skip: Tensor | None = None) -> Tensor:
        return self._product.apply(x, bias=bias, skip=skip)

    def apply_gelu(self, x: Tensor, *, keep: bool) -> tuple[Tensor, Tensor]:
        return self._product.apply_gelu(x, keep=keep)

    def transpose(self, dy: Tensor, into: Tensor | None = None) -> Tensor:
        dx = self._product.transpose(dy[self._rows])
        into = dx.new_zeros(len(dy), dx.shape[1]) if into is None else into
        return into.index_add_(0, self._rows, dx)

    def accumulate(self, into: Tensor, dy: Tensor, x: Tensor, scale: float) -> None:
        self._product.accumulate(into, dy[self._rows], x[self._rows], scale)
