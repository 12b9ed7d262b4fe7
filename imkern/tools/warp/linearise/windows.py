"""A filter's long rows. Each is read in windows, and the one with the highest score decides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imkern.runtime.predict.decisions import Decision
from imkern.runtime.predict.heads import Flagged, Labels

# A step that moved only the highest window would leave its runner-up in its place. So the gradient
# is a mean over the windows, weighted by a softmax of their scores at this temperature.
_TEMPERATURE = 0.25


class Windows:
    """Numbers the windows of rows in order. Any row but a filter's long one has exactly one."""

    def __init__(self, head: Labels) -> None:
        self._filter = head if isinstance(head, Flagged) else None
        self.counts = self._firsts = torch.empty(0, dtype=torch.int64)

    def add(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Returns a decision for each of their windows."""
        each = [
            [Decision((window,)) for window in one.inputs] if self._filter else [one]
            for one in decisions
        ]
        self.counts = torch.cat([self.counts, self.counts.new_tensor([*map(len, each)])])
        self._firsts = self.counts.cumsum(0) - self.counts
        return [window for own in each for window in own]

    def owners(self, rows: Tensor) -> Tensor:
        """For each window of these rows, its row's place among them."""
        return torch.repeat_interleave(self.counts[rows])

    def of(self, rows: Tensor) -> Tensor:
        counts, owners = self.counts[rows], self.owners(rows)
        return torch.arange(len(owners)) + (self._firsts[rows] - counts.cumsum(0) + counts)[owners]

    def highest(self, logits: Tensor, rows: Tensor) -> Tensor:
        """[rows, views, classes], from those of their windows."""
        if not self._filter or len(logits) == len(rows):
            return logits
        counts = self.counts[rows]
        starts, long = counts.cumsum(0) - counts, (counts > 1).nonzero()[:, 0]
        own = logits[(counts > 1)[self.owners(rows)]].split(counts[long].tolist())
        chosen = [torch.stack([self._one(view) for view in one.unbind(1)]) for one in own]
        return logits[starts].index_copy(0, long.to(logits.device), torch.stack(chosen))

    def _one(self, windows: Tensor) -> Tensor:
        assert self._filter
        mean = (self._filter.leads(windows.detach()) / _TEMPERATURE).softmax(0) @ windows
        return self._filter.highest(windows.detach()) + (mean - mean.detach())
