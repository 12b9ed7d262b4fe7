"""Jacobians of gaps with respect to one weight, kept as G = Σ e vᵀ and never formed whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from imkern.runtime.contract import Kernels, Product, Sequences

_TILE = 2**23  # elements of scratch for a Gram matrix
_BAND = 1536  # terms along each side of a block of a Gram matrix


def _segments(terms: Tensor) -> Sequences:
    offsets = torch.nn.functional.pad(terms.cumsum(0), (1, 0))
    return Sequences(offsets, int(offsets[-1]), int(terms.max()) if len(terms) else 0)


@dataclass(frozen=True)
class Factors:
    e: Tensor  # [terms, out]: cotangents of the Linear's output
    v: Tensor  # [terms, in]: its inputs
    segments: Sequences  # which terms belong to each Jacobian
    kernels: Kernels

    @classmethod
    def gather(cls, e: Tensor, v: Tensor, owner: Tensor, count: int, kernels: Kernels) -> Self:
        """Sorts terms that come in any order. `owner` numbers each one's Jacobian."""
        order = owner.argsort(stable=True)
        return cls(e[order], v[order], _segments(owner.bincount(minlength=count)), kernels)

    def __len__(self) -> int:
        return self.segments.count

    def take(self, index: Tensor) -> Self:
        offsets = self.segments.offsets
        index = index.to(offsets.device)
        segments = _segments(offsets.diff()[index])
        rows = torch.arange(segments.tokens, device=offsets.device)
        rows += (offsets[index] - segments.offsets[:-1])[segments.owner]
        return replace(self, e=self.e[rows], v=self.v[rows], segments=segments)

    def concatenated(self, other: Self) -> Self:
        e, v = torch.cat([self.e, other.e]), torch.cat([self.v, other.v])
        terms = torch.cat([part.segments.offsets.diff() for part in (self, other)])
        return replace(self, e=e, v=v, segments=_segments(terms))

    def _product(self, matrix: Tensor) -> Product:
        return self.kernels.product([matrix.contiguous()], None, self.v.dtype)

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        """a bᵀ, by the back end's product."""
        if not len(b):
            return a.new_empty(len(a), 0)
        return self._product(b).apply(a, bias=False)

    def outer_sum(self, a: Tensor, b: Tensor) -> Tensor:
        """aᵀ b, by the back end's product."""
        total = a.new_zeros(a.shape[1], b.shape[1])
        self._product(total).accumulate(total, a, b, 1.0)
        return total

    def project(self, basis: Tensor) -> Tensor:
        """Uᵀ G for each: [Jacobians, U's width, in]."""
        return self.kernels.segment_outer(self.times(self.e, basis.T), self.v, self.segments)

    def dots(self, change: Tensor) -> Tensor:
        """⟨G, change⟩ for each."""
        return self.kernels.segment_dots(self.e, self.times(self.v, change), self.segments)

    def combine(self, alpha: Tensor) -> Tensor:
        """Σ α G."""
        scaled = self.kernels.segment_scale(self.e, alpha.to(self.e), self.segments)
        return self.outer_sum(scaled, self.v)

    def norms(self) -> Tensor:
        """‖G‖ for each."""
        return torch.cat([band.gram().diagonal() for _, band in self._bands(128)]).clamp(0).sqrt()

    def gram(self, other: Self | None = None) -> Tensor:
        """⟨Gᵢ, Gⱼ⟩, with j over `other` if it is given. It picks the cheaper of two methods."""
        right = self if other is None else other
        (terms, out), (their_terms, width) = self.e.shape, right.v.shape
        by_terms = terms * their_terms * (out + width) / (2 if other is None else 1)
        formed = terms + (0 if other is None else their_terms)
        if (formed + len(self) * len(right)) * out * width < by_terms:
            return self._gram_by_tiles(right)
        return self._gram_by_terms(right)

    def _gram_by_tiles(self, other: Self) -> Tensor:
        """Forms a few rows of every G at a time."""
        gram = self.e.new_zeros(len(self), len(other))
        height = max(1, _TILE // (max(len(self), len(other)) * self.v.shape[1]))

        def tile(of: Factors, top: int) -> Tensor:
            rows = of.e[:, top : top + height]
            return self.kernels.segment_outer(rows, of.v, of.segments).flatten(1)

        for top in range(0, self.e.shape[1], height):
            ours = tile(self, top)
            gram += self.times(ours, ours if other is self else tile(other, top))
        return gram

    def _gram_by_terms(self, other: Self) -> Tensor:
        """Σ ⟨e, e'⟩ ⟨v, v'⟩ over pairs of terms, a block at a time."""
        gram = self.e.new_empty(len(self), len(other))
        columns = list(other._bands(_BAND))
        for down, a in self._bands(_BAND):
            for across, b in columns:
                if other is self and across.start < down.start:
                    gram[down, across] = gram[across, down].T
                else:
                    ee, vv = self.times(a.e, b.e), self.times(a.v, b.v)
                    gram[down, across] = self.kernels.segment_gram(ee, vv, a.segments, b.segments)
        return gram

    def _bands(self, terms: int) -> Iterator[tuple[slice, Self]]:
        """Splits the Jacobians into consecutive groups of about this many terms, as views."""
        offsets, cuts = self.segments.offsets.tolist(), [0]
        for i in range(1, len(self) + 1):
            if i == len(self) or offsets[i + 1] - offsets[cuts[-1]] > terms:
                cuts.append(i)
        for first, last in pairwise(cuts):
            rows = slice(offsets[first], offsets[last])
            segments = _segments(self.segments.offsets[first : last + 1].diff())
            band = replace(self, e=self.e[rows], v=self.v[rows], segments=segments)
            yield slice(first, last), band
