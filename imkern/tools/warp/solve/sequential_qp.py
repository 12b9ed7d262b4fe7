"""The outer loop: linearise the gaps, solve the QP, search along its step, and repeat."""

import torch
from torch import Tensor

from imkern.runtime.contract import state_dtype
from imkern.tools.warp.linearise.edit import Edit
from imkern.tools.warp.linearise.head_edit import HeadEdit
from imkern.tools.warp.problem import AIM, Targets, sufficient_gaps
from imkern.tools.warp.progress import Progress
from imkern.tools.warp.solve import qp
from imkern.tools.warp.solve.descent import descend
from imkern.tools.warp.solve.metric import Metric
from imkern.tools.warp.solve.patience import Patience
from imkern.tools.warp.solve.screen import gaps_above, screened

MAX_ROUNDS = 300
_CAP = 25.0  # the largest α of a row to repair in one round: WARP's λ / ρ
_REMAIN_CAPS = 1e4  # a remain row's cap is this many times higher, but finite, so the QP is bounded
_EARLY = 1  # all rows are measured again after this many rounds, since the first step is largest
_JOINING = 256  # the most constraints that one round adds, for an edit below the head
_MANY = 128  # with more unmet rows than this, an edit in the head starts by descent
_LARGE = 768  # active constraints. With more, a round takes long, and must gain much to go on.
_HALVINGS = 8


class SequentialQP:
    """Changes `edit.weight`. Each constraint is a cell of a [rows, rivals] table of gaps."""

    def __init__(
        self, edit: Edit, targets: Targets, metric: Metric, gaps: Tensor, cushion: float
    ) -> None:
        """`gaps` are those of the targets' rows, at the edit's present weights."""
        self._edit, self._targets, self._metric = edit, targets, metric
        self._in_head = isinstance(edit, HeadEdit)  # where every row is cheap
        self._exact = edit.weight.to(state_dtype(edit.weight.dtype), copy=True)  # before rounding
        self._cushion, self._cap = cushion, _CAP
        self._needed = sufficient_gaps(targets.margins, cushion)[:, None]
        self._aim = targets.margins[:, None] + cushion + max(cushion, AIM)
        self._current = torch.ones(len(gaps), dtype=torch.bool)  # rows whose gaps are up to date
        self._doubt = torch.zeros_like(gaps[:, 0])  # how far those that did not run may be off
        self._working = torch.zeros(gaps.shape, dtype=torch.bool)  # constraints in the QP
        self.gaps = gaps.clone()
        self.alpha = torch.zeros_like(self.gaps)
        self.rounds = self.descent_steps = 0

    @property
    def missing(self) -> Tensor:
        """How far each row's gap is below its margin plus the cushion."""
        return self._targets.margins + self._cushion - self.gaps.amin(1)

    @property
    def unmet(self) -> Tensor:
        """Which rows are unmet. A gap that is NaN counts as unmet."""
        return ~(self.missing <= 0)

    def run(self, progress: Progress, most_rounds: int = MAX_ROUNDS) -> None:
        """Runs until every gap is sufficient, or progress stalls."""
        if isinstance(self._edit, HeadEdit) and int(self.unmet.sum()) > _MANY:
            self._exact, self.descent_steps, cap = descend(
                self._edit, self._metric, self._targets, self._aim, progress
            )
            self._current[:], self._cap = False, max(_CAP, cap)
            self._refresh()
            if (left := int(self.unmet.sum())) > _MANY:
                progress.note(
                    f"The solve is likely to stall: {left:,} rows are unmet after its first stage. "
                    "One layer can tell only so many rows apart. Give fewer, or --allow-partial."
                )
        patience, while_large = Patience(12, 0.95), Patience(2, 0.7)
        while self.rounds < most_rounds and not (patience.stalled or while_large.stalled):
            if self._in_head or self.rounds <= _EARLY or not self._short().any():
                self._refresh()
                if not self._short().any():
                    return
            if self._grow_working_set():
                patience.reset()
                while_large.reset()
            moved = self._round()
            self.rounds += 1
            progress.unmet(int(self.unmet.sum()))
            if not moved:
                break
            patience.record(shortfall := self._shortfall(self.gaps, self._aim))
            if int(self.alpha.count_nonzero()) > _LARGE:
                while_large.record(shortfall)
        self._refresh()

    def _short(self) -> Tensor:
        return self.gaps < self._needed

    def _shortfall(self, gaps: Tensor, target: Tensor) -> float:
        return float((target - gaps).clamp(0).square().sum())

    def _measure(self, rows: Tensor) -> Tensor:
        return self._edit.gaps(self._targets.rows[rows], self._targets.labels[rows])

    def _refresh(self) -> None:
        """Brings every gap up to date, unless it lies further from its aim than any has moved."""
        edit, stale = self._edit, (~self._current).nonzero()[:, 0]
        targets, aim, doubt = self._targets.only(stale), self._aim[stale, 0], self._doubt[stale]

        def measure(part: Tensor) -> Tensor:
            return gaps_above(edit, targets.rows[part], targets.labels[part], aim[part])

        if edit.screens:
            self.gaps[stale], more = screened(self.gaps[stale], aim + doubt, measure)
            self._doubt[stale] = (doubt + more).where(more > 0, 0)
        else:
            self.gaps[stale] = edit.gaps(targets.rows, targets.labels)
        self._current[:] = True

    def _grow_working_set(self) -> bool:
        """Adds constraints against rows' strongest rivals. Returns whether a short row is new."""
        slack, rival = (self.gaps - self._aim).min(1)
        rows = torch.arange(len(slack))
        if not self._in_head:
            joining = (slack < 0) & ~self._working[rows, rival]
            rows = slack.where(joining, torch.inf).argsort()[: min(_JOINING, int(joining.sum()))]
        new = ~self._working[rows].any(1) & (slack[rows] < 0)
        self._working[rows, rival[rows]] = True
        return bool(new.any())

    def _round(self) -> bool:
        targets, (rows, rivals) = self._targets, self._working.nonzero().T
        factors = self._edit.factors(targets.rows[rows], targets.labels[rows], rivals)
        shortfall, warm = (self._aim - self.gaps)[rows, rivals], self.alpha[rows, rivals]
        cap = self._cap * torch.where(targets.repair[rows], 1.0, _REMAIN_CAPS).double()
        step, self.alpha[rows, rivals] = qp.solve(
            factors, self._metric, shortfall, cap, warm, self._cushion / 2
        )
        del factors
        return self._step(step)

    def _step(self, step: Tensor) -> bool:
        """Halves the step until the real shortfall of the working set falls."""
        rows = self._working.any(1).nonzero()[:, 0]
        target = self._aim[rows].where(self._working[rows], -torch.inf)
        before = self._shortfall(self.gaps[rows], target)
        for size in (0.5**n for n in range(_HALVINGS)):
            self._edit.weight.copy_(moved := self._exact + size * step)
            gaps = self._measure(rows)
            if self._shortfall(gaps, target) < before * (1 - 0.1 * size):
                self._exact, self.gaps[rows], self._current = moved, gaps, self._working.any(1)
                return True
        self._edit.weight.copy_(self._exact)
        return False

    def opponents(self, row: int, most: int = 3) -> list[int]:
        """The rows whose constraints pushed hardest against this one's in the last QP."""
        targets, (rows, rivals) = self._targets, self.alpha.nonzero().T
        weights = self.alpha[rows, rivals] * (rows != row)
        rows = torch.cat([torch.tensor([row]), rows])
        rivals = torch.cat([self.gaps[row].argmin()[None], rivals])
        factors = self._edit.factors(targets.rows[rows], targets.labels[rows], rivals)
        factors = self._metric.into(factors)
        push = factors.take(torch.tensor([0])).gram(factors)[0, 1:].cpu() * weights
        return list(dict.fromkeys(int(rows[1 + i]) for i in push.argsort()[:most] if push[i] < 0))
