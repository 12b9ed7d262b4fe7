"""A filter's long rows. Each is read in windows, and the one with the highest score decides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from imkern.runtime.contract import state_dtype
from imkern.runtime.predict.decisions import Decision, spots_of
from imkern.runtime.predict.heads import Flagged, Labels

# A step that moved only the highest window would leave its runner-up in its place. So the gradient
# is a mean over the windows, weighted by a softmax of their scores at this temperature.
_TEMPERATURE = 0.25


class Windows:
    """Numbers the windows of rows in order. Any row but a filter's long one has exactly one."""

    def __init__(self, head: Labels) -> None:
        self._head, self._all, self._spots = head, list[Decision](), spots_of([])
        self._written: list[int] = []  # of each row, as in `Decision`
        self._counts = self._firsts = torch.empty(0, dtype=torch.int64)

    def add(self, decisions: Sequence[Decision]) -> None:
        is_filter = isinstance(self._head, Flagged)
        each = [
            [Decision((window,)) for window in decision.inputs] if is_filter else [decision]
            for decision in decisions
        ]
        self._all += [window for own in each for window in own]
        self._written += [decision.written for decision in decisions]
        self._counts = torch.cat([self._counts, self._counts.new_tensor([*map(len, each)])])
        self._firsts, self._spots = self._counts.cumsum(0) - self._counts, spots_of(self._all)

    def owners(self, rows: Tensor) -> Tensor:
        """For each window of these rows, its row's place among them."""
        return torch.repeat_interleave(self._counts[rows])

    def of(self, rows: Tensor) -> Tensor:
        counts, owners = self._counts[rows], self.owners(rows)
        return torch.arange(len(owners)) + (self._firsts[rows] - counts.cumsum(0) + counts)[owners]

    def decisions(self, rows: Tensor) -> list[Decision]:
        return [self._all[i] for i in self.of(rows).tolist()]

    def logits(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """[rows, views, classes], from their windows' [windows, views, sides, outputs]."""
        head, spots = self._head, self._spots[self.of(rows).numpy()].repeat(outputs.shape[1])
        logits = head.logits(outputs.flatten(0, 1).to(state_dtype(outputs.dtype)), spots)
        logits, counts = torch.unflatten(logits, 0, outputs.shape[:2]), self._counts[rows]
        if not isinstance(head, Flagged) or len(logits) == len(rows):
            return logits
        starts, long = counts.cumsum(0) - counts, (counts > 1).nonzero()[:, 0]
        own = logits[(counts > 1)[self.owners(rows)]].split(counts[long].tolist())
        chosen = [
            torch.stack([_highest(head, view, self._written[row]) for view in windows.unbind(1)])
            for row, windows in zip(rows[long].tolist(), own, strict=True)
        ]
        return logits[starts].index_copy(0, long.to(logits.device), torch.stack(chosen))


def _highest(head: Flagged, windows: Tensor, written: int) -> Tensor:
    leads = head.leads(head.corrected(windows.detach(), written))
    mean = (leads / _TEMPERATURE).softmax(0) @ windows
    return head.highest(windows.detach(), written) + (mean - mean.detach())
