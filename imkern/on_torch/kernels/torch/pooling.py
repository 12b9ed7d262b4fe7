"""From tokens to a text's vector. All results are state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imkern.runtime.contract import Sequences


def normalize(x: Tensor) -> Tensor:
    """Rows of length 1."""
    return torch.nn.functional.normalize(x, dim=1)


def pool(x: Tensor, sequences: Sequences, skipped: Tensor | None, modes: Sequence[str]) -> Tensor:
    """[sequences, modes * width], over each sequence's rows but its first `skipped`.

    `modes` are among `POOLINGS`. A sequence with no such row gets zeros.
    """
    padded = sequences.pad(x)
    numbers, lengths = torch.arange(padded.shape[1], device=x.device), sequences.offsets.diff()
    first, last = 0 if skipped is None else skipped[:, None], lengths[:, None] - 1
    used = (numbers >= first) & (numbers <= last)
    counts = used.sum(1, keepdim=True).clamp_min(1).to(x.dtype)
    ranks = used * (numbers + 1).to(x.dtype)
    weights = {
        "first": used & (numbers == first),
        "last": used & (numbers == last),
        "mean": used / counts,
        "mean_sqrt": used / counts.sqrt(),
        "weighted_mean": ranks / ranks.sum(1, keepdim=True).clamp_min(1),
    }

    def pooled(mode: str) -> Tensor:
        if mode != "max":
            return (weights[mode].to(x.dtype)[:, None] @ padded)[:, 0]
        return padded.where(used[..., None], -torch.inf).amax(1).where(used.any(1, True), 0)

    return torch.cat([pooled(mode) for mode in modes], dim=1)
