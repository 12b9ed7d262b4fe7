"""The terms of `contract.Relative`, on tensors of the shape [sequences, heads, length, ...]."""

import torch
from torch import Tensor

from imkern.runtime.contract import Heads, Relative, TableGradients


class PositionTerms:
    def __init__(self, heads: Heads, relative: Relative) -> None:
        assert relative.places is not None
        places, radius = heads.sequences.pad(relative.places), len(relative.buckets) // 2
        distances = (places[:, :, None] - places[:, None]).clamp(-radius, radius)
        self._buckets = relative.buckets[distances + radius]  # [sequences, queries, keys]
        self._relative, self._heads = relative, heads.number

    def _split(self, table: Tensor) -> Tensor:
        return torch.unflatten(table, 0, (self._heads, -1))

    def with_products(self, s: Tensor, q: Tensor, k: Tensor) -> Tensor:
        """s + q·keys[:, b] + k·queries[:, b]."""
        relative, each_head = self._relative, self._buckets[:, None].expand_as(s)
        if relative.keys is not None:
            s = s + (q @ self._split(relative.keys)).gather(3, each_head)
        if relative.queries is not None:
            s = s + (k @ self._split(relative.queries)).mT.gather(2, each_head)
        return s

    def with_bias(self, s: Tensor) -> Tensor:
        bias = self._relative.bias
        return s if bias is None else s + bias[self._buckets].movedim(3, 1)

    def pull_back(self, ds: Tensor, dq: Tensor, dk: Tensor) -> tuple[Tensor, Tensor]:
        """dq and dk, with what reaches them through `with_products` from the scores' cotangent."""
        relative, buckets = self._relative, self._buckets

        def through(table: Tensor | None, ds: Tensor, buckets: Tensor) -> Tensor | float:
            if table is None:
                return 0.0
            return relative.scale * _by_bucket(ds, buckets, table.shape[1]) @ self._split(table).mT

        dq = dq + through(relative.keys, ds, buckets)
        return dq, dk + through(relative.queries, ds.mT, buckets.mT)

    def accumulate(self, ds: Tensor, q: Tensor, k: Tensor, *, bias: bool) -> None:
        """Adds the tables' (cotangent, input) pairs. Pass `bias=False` with tangents of q and k."""
        into, buckets = self._relative.into or TableGradients(), self._buckets
        if bias and into.bias is not None:
            into.bias.add_(_by_bucket(ds, buckets, len(into.bias)).sum((0, 2)).T, alpha=into.scale)
        for total, x, own, index in (
            (into.keys, q, ds, buckets),
            (into.queries, k, ds.mT, buckets.mT),
        ):
            if total is not None:
                pairs = (x.mT @ _by_bucket(own, index, total.shape[1])).sum(0)
                total.add_(pairs.flatten(0, 1), alpha=into.scale * self._relative.scale)


def _by_bucket(ds: Tensor, buckets: Tensor, count: int) -> Tensor:
    """Each row's sum over the columns in each of `count` buckets: a gather's transpose.

    An embedding's gradient is such a sum, and unlike `scatter_add` it takes no atomics on a GPU.
    """
    sequences, heads, length, _ = ds.shape
    rows = torch.arange(sequences * length, device=ds.device).view(sequences, length, 1)
    sums: Tensor = torch.ops.aten.embedding_dense_backward(
        ds.movedim(1, 3), rows * count + buckets, sequences * length * count, -1, False
    )
    return sums.view(sequences, length, count, heads).movedim(3, 1)
