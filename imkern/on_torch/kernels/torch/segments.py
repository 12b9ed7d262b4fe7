"""Runs of rows: each one's first, and sums over the terms of each of WARP's Jacobians."""

from torch import Tensor

from imkern.runtime.contract import Sequences


def first_rows(x: Tensor, sequences: Sequences) -> Tensor:
    if not len(x):
        return x.new_zeros(sequences.count, x.shape[1])
    starts, empty = sequences.offsets[:-1], sequences.offsets.diff() == 0
    return x[starts.clamp_max(len(x) - 1)].masked_fill(empty[:, None], 0)


def segment_outer(e: Tensor, v: Tensor, segments: Sequences) -> Tensor:
    return segments.pad(e).mT @ segments.pad(v)


def segment_dots(a: Tensor, b: Tensor, segments: Sequences) -> Tensor:
    return segments.pad((a * b).sum(1)).sum(1)


def segment_scale(e: Tensor, alpha: Tensor, segments: Sequences) -> Tensor:
    return e * alpha[segments.owner, None]


def segment_gram(ee: Tensor, vv: Tensor, down: Sequences, across: Sequences) -> Tensor:
    return across.pad(down.pad(ee * vv).sum(1).T).sum(1).T
