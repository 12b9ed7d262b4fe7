"""Tokens' rows, their positions and their neighbours. All results are state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imkern.runtime.contract import Lookup, Rotary, Sequences, state_dtype


def embed(start: Tensor | None, lookups: Sequence[Lookup]) -> Tensor:
    """The sum of `start` and, for each (table, index), the table's rows at the index."""
    terms = [] if start is None else [start]
    first, *others = terms + [table.index_select(0, rows) for table, rows in lookups]
    return sum(others, first.to(state_dtype(first.dtype)))


def angles(positions: Tensor, frequencies: Tensor, factor: float, dtype: torch.dtype) -> Rotary:
    """Each token's cosines and sines. They are computed in fp32, as transformers computes them."""
    turns = positions[:, None].float() * frequencies.float()
    return Rotary((turns.cos() * factor).to(dtype), (turns.sin() * factor).to(dtype))


def neighbours(x: Tensor, sequences: Sequences, places: Tensor, radius: int) -> Tensor:
    """For each token, the rows from `radius` places before it to as many after it, side by side.

    A place with no token gives zeros. A product with the result is a convolution.
    """
    keys = places + (sequences.owner << 32)
    wanted = keys[:, None] + torch.arange(-radius, radius + 1, device=x.device)
    rows = torch.searchsorted(keys, wanted).clamp_max(len(x) - 1)
    return x[rows].where((keys[rows] == wanted)[..., None], 0).flatten(1)
