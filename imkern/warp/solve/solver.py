"""The outer loop: linearise, solve the QP, take what the real model allows of the step, repeat."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from imkern.kernels.contract import state_dtype
from imkern.warp.linearise.submodel import Submodel
from imkern.warp.solve import qp
from imkern.warp.solve.descent import descend
from imkern.warp.solve.metric import Metric
from imkern.warp.solve.patience import Patience

MAX_ROUNDS = 300
_CAP = 25.0  # on a repair row's α in one round: WARP's λ / ρ
_REMAIN_CAPS = 1e4  # as many caps in place of none, so that a QP in conflict still has a solution
_AIM = 0.02  # above each margin and its cushion
_EARLY = 1  # rounds after which all rows are measured anyway: the first step is the largest
_JOINING = 256  # constraints in one round, below the head
_MANY = 128  # unmet rows, past which an edit in the head starts by descent
_HALVINGS = 8


class Problem(NamedTuple):
    """One entry for each row."""

    rows: Tensor  # in the submodel
    labels: Tensor
    margins: Tensor
    repair: Tensor  # bool: False for a row that must remain

    def only(self, chosen: Tensor) -> "Problem":
        return Problem(*(column[chosen] for column in self))


def enough(margins: Tensor | float, cushion: float) -> Tensor:
    """The gaps at which to stop: half a cushion more is for the rounding of the final check."""
    return torch.as_tensor(margins, dtype=torch.float64) + 1.5 * cushion


class Solver:
    """Changes `submodel.weight`. A constraint is a cell of a [rows, rivals] table of gaps."""

    def __init__(
        self, submodel: Submodel, problem: Problem, metric: Metric, gaps: Tensor, cushion: float
    ) -> None:
        """`gaps` are the problem's rows' at the submodel's present weights."""
        self._submodel, self._problem, self._metric = submodel, problem, metric
        wide = state_dtype(submodel.weight.dtype)
        self._exact = submodel.weight.to(wide, copy=True)  # before rounding
        self._cushion, self._cap = cushion, _CAP
        self._needed = enough(problem.margins, cushion)[:, None]
        self._target = problem.margins[:, None] + cushion + max(cushion, _AIM)
        self._fresh = torch.ones(len(gaps), dtype=torch.bool)
        self._watched = torch.zeros(gaps.shape, dtype=torch.bool)
        self.gaps = gaps.clone()
        self.alpha = torch.zeros_like(self.gaps)
        self.rounds = self.descent_steps = 0

    @property
    def missing(self) -> Tensor:
        """What each row's gap lacks of its margin and the cushion."""
        return self._problem.margins + self._cushion - self.gaps.amin(1)

    @property
    def unmet(self) -> Tensor:
        """For each row. NaN is unmet too."""
        return ~(self.missing <= 0)

    def run(self, report: Callable[[int], object] = lambda unmet: None) -> None:
        """Until every gap is enough, or there is no more progress."""
        if self._submodel.in_head and int(self.unmet.sum()) > _MANY:
            rows = self._problem.rows, self._problem.labels, self._target
            self._exact, self.descent_steps, reach = descend(
                self._submodel, self._metric, *rows, report
            )
            self._fresh[:], self._cap = False, max(_CAP, reach)
        patience = Patience(12, 0.95)
        while self.rounds < MAX_ROUNDS and patience:
            if self._submodel.in_head or self.rounds <= _EARLY or not self._short().any():
                self._refresh()
                if not self._short().any():
                    return
            if self._watch():
                patience.forget()
            moved = self._round()
            self.rounds += 1
            report(int(self.unmet.sum()))
            if not moved:
                break
            patience.note(self._shortfall(self.gaps, self._target))
        self._refresh()

    def _short(self) -> Tensor:
        return self.gaps < self._needed

    def _shortfall(self, gaps: Tensor, target: Tensor) -> float:
        return float((target - gaps).clamp(0).square().sum())

    def _measure(self, rows: Tensor) -> Tensor:
        return self._submodel.gaps(self._problem.rows[rows], self._problem.labels[rows])

    def _refresh(self) -> None:
        stale = (~self._fresh).nonzero()[:, 0]
        self.gaps[stale], self._fresh[:] = self._measure(stale), True

    def _watch(self) -> bool:
        """Each row's strongest rival joins if it is too close. Says if a row is new to us."""
        slack, rival = (self.gaps - self._target).min(1)
        rows = torch.arange(len(slack))
        if not self._submodel.in_head:
            joining = (slack < 0) & ~self._watched[rows, rival]
            rows = slack.where(joining, torch.inf).argsort()[: min(_JOINING, int(joining.sum()))]
        new = ~self._watched[rows].any(1) & (slack[rows] < 0)
        self._watched[rows, rival[rows]] = True
        return bool(new.any())

    def _round(self) -> bool:
        problem, (rows, rivals) = self._problem, self._watched.nonzero().T
        factors = self._submodel.factors(problem.rows[rows], problem.labels[rows], rivals)
        shortfall, warm = (self._target - self.gaps)[rows, rivals], self.alpha[rows, rivals]
        cap = self._cap * torch.where(problem.repair[rows], 1.0, _REMAIN_CAPS).double()
        step, self.alpha[rows, rivals] = qp.solve(
            factors, self._metric, shortfall, cap, warm, self._cushion / 2
        )
        del factors
        return self._step(step)

    def _step(self, step: Tensor) -> bool:
        """Halves the step until the real shortfall of the watched constraints falls."""
        rows = self._watched.any(1).nonzero()[:, 0]
        target = self._target[rows].where(self._watched[rows], -torch.inf)
        before = self._shortfall(self.gaps[rows], target)
        for size in (0.5**n for n in range(_HALVINGS)):
            self._submodel.weight.copy_(moved := self._exact + size * step)
            gaps = self._measure(rows)
            if self._shortfall(gaps, target) < before * (1 - 0.1 * size):
                self._exact, self.gaps[rows], self._fresh = moved, gaps, self._watched.any(1)
                return True
        self._submodel.weight.copy_(self._exact)
        return False

    def opponents(self, row: int, most: int = 3) -> list[int]:
        """The rows whose constraints pushed hardest against this one's in the last QP."""
        problem, (rows, rivals) = self._problem, self.alpha.nonzero().T
        weights = self.alpha[rows, rivals] * (rows != row)
        rows = torch.cat([torch.tensor([row]), rows])
        rivals = torch.cat([self.gaps[row].argmin()[None], rivals])
        factors = self._submodel.factors(problem.rows[rows], problem.labels[rows], rivals)
        factors = self._metric.into(factors)
        push = factors.take(torch.tensor([0])).gram(factors)[0, 1:].cpu() * weights
        return list(dict.fromkeys(int(rows[1 + i]) for i in push.argsort()[:most] if push[i] < 0))
