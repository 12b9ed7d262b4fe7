"""Solving a problem. After a stall it asks for less, preprocesses, and may leave rows out."""

from typing import Self

import torch
from torch import Tensor

from imkern.runtime import display
from imkern.runtime.predict.decisions import Decision
from imkern.tools.warp.linearise.inner_edit import InnerEdit
from imkern.tools.warp.problem import Problem, Targets
from imkern.tools.warp.solve.screen import gaps_above
from imkern.tools.warp.solve.sensitivity import raise_sensitivity
from imkern.tools.warp.solve.sequential_qp import SequentialQP

_NAMED = 10  # opponents are found for this many unmet rows


class Search:
    """Its attributes say how the last run ended, whose weights are in the problem's edit."""

    solved = False
    changed = False  # whether the weights differ from the model's
    relaxed = False  # whether the floors had to be lowered
    preprocessing: dict[str, float] | None = None
    rounds = descent_steps = 0  # of all runs

    def __init__(self, problem: Problem) -> None:
        self._problem, self._edit, self._gaps = problem, problem.edit, problem.gaps.clone()
        self.held = problem.targets  # the last that were met, with their floors as their margins

    def run(self, targets: Targets) -> Self:
        """Starts from the model's own weights.

        `targets` are the problem's own, or some of them, or the same rows with higher margins.
        """
        problem, self._targets = self._problem, targets
        self.dropped: list[int] = []  # rows to repair that were left out
        self.opponents: dict[Decision, list[str]] = {}  # of each unmet row
        while stalled := self._attempts():
            numbers = targets.rows.tolist()
            for row in stalled.unmet.nonzero()[: max(_NAMED - len(self.opponents), 0), 0].tolist():
                against = [str(problem.groups[numbers[i]][0]) for i in stalled.opponents(row)]
                self.opponents[problem.decisions[numbers[row]]] = against
            leaving = with_their_variants(problem, targets, _to_leave_out(stalled, targets))
            if not problem.options.allow_partial or not (targets.repair & ~leaving).any():
                break
            self.dropped += targets.rows[leaving].tolist()
            self._targets = targets = targets.only(~leaving)
        self.solved = not stalled
        return self

    @property
    def can_resume(self) -> bool:
        """Below the head, where rows are dear, if the last run needed only its first attempt."""
        plain = self.solved and not (self.relaxed or self.preprocessing or self.dropped)
        return isinstance(self._edit, InnerEdit) and self.changed and plain

    def resume(self, targets: Targets) -> Self:
        """As `run`, but it goes on from the last run's weights if it can."""
        if self.can_resume:
            known = torch.isin(targets.rows, self.held.rows) & self._edit.screens
            gaps, new = self._gaps[targets.rows], targets.only(~known)
            raised = targets.raised(self._problem.floors(targets))
            gaps[~known] = gaps_above(self._edit, new.rows, new.labels, raised.margins[~known])
            if not self._loop(raised, gaps):
                return self
        return self.run(targets)

    def _attempts(self) -> SequentialQP | None:
        """All those on one set of rows. Like each of them, it returns the loop that stalled."""
        problem, targets, bare = self._problem, self._targets, self._targets.margins
        self._edit.reset()
        as_given = bare == problem.targets.margins[targets.rows]
        self.changed = not (problem.satisfied()[targets.rows] & as_given).all()
        self.preprocessing, self.relaxed = None, False
        if not self.changed:
            return None
        self._metric, self._start = problem.metric(targets), problem.gaps[targets.rows]
        floors = problem.floors(targets)
        preprocess, has_floors = problem.options.preprocess == "always", (floors > bare).any()
        if len(problem.anchors.rows):
            if not self._attempt(floors, preprocess, anchored=True):
                return None
            problem.progress.note("The solve has stalled. It tries again without anchors.")
        if not (stalled := self._attempt(floors, preprocess)):
            return None
        in_the_way = stalled.unmet | stalled.alpha.any(1)
        if has_floors:
            self._say(stalled, "It tries again with smaller gaps for the remain rows.")
            stalled = self._attempt(bare, preprocess)
        if stalled and problem.options.preprocess == "auto" and not self.dropped:
            self._say(stalled, "It tries again with preprocessing.")
            # If that stalls too, the attempt without it shows better which rows conflict.
            stalled = None if self._takes(bare, preprocess := True) else stalled
        if has_floors and not stalled:
            halved, gone = (floors.where(~in_the_way, lower) for lower in (floors / 2, bare))
            self.relaxed = True
            any(self._takes(lowered, preprocess) for lowered in (halved, floors / 2, gone))
        return stalled

    def _attempt(
        self, floors: Tensor, preprocess: bool, anchored: bool = False
    ) -> SequentialQP | None:
        edit, gaps, self.preprocessing = self._edit, self._start, None
        targets = self._targets.raised(floors)
        edit.reset()
        if preprocess and targets.repair.any():
            self.preprocessing = raise_sensitivity(edit, targets)
            gaps = edit.gaps(targets.rows, targets.labels)
        if anchored:
            anchors = self._problem.anchors
            targets = Targets(*map(torch.cat, zip(targets, anchors, strict=True)))
            gaps = torch.cat([gaps, edit.gaps(anchors.rows, anchors.labels)])
        return self._loop(targets, gaps)

    def _loop(self, targets: Targets, gaps: Tensor) -> SequentialQP | None:
        loop = SequentialQP(self._edit, targets, self._metric, gaps, self._problem.cushion)
        loop.run(self._problem.progress)
        self.rounds += loop.rounds
        self.descent_steps += loop.descent_steps
        if loop.unmet.any():
            return loop
        given = targets.rows < len(self._gaps)  # and no anchor
        self.held, self._gaps[targets.rows[given]] = targets.only(given), loop.gaps[given]
        return None

    def _takes(self, floors: Tensor, preprocess: bool) -> bool:
        """Makes an attempt, and goes back to the earlier weights if it stalls."""
        reached = [weight.clone() for weight in self._edit.weights.values()]
        preprocessing = self.preprocessing
        if stalled := self._attempt(floors, preprocess):
            self._edit.load(reached)
            self.preprocessing = preprocessing
        return not stalled

    def _say(self, stalled: SequentialQP, next_step: str) -> None:
        unmet = display.counted(int(stalled.unmet.sum()), "rows")
        self._problem.progress.note(f"The solve has stalled, with {unmet} unmet. {next_step}")


def _to_leave_out(stalled: SequentialQP, targets: Targets) -> Tensor:
    """The rows to repair whose shortfall is at least half of the worst one."""
    short = stalled.missing.where(targets.repair, -torch.inf)
    if not short.max() > 0:  # only remain rows are unmet, so go by the multipliers instead
        short = stalled.alpha.sum(1).where(targets.repair, -torch.inf)
    return ~(short < short.max() / 2) & targets.repair


def with_their_variants(problem: Problem, targets: Targets, leaving: Tensor) -> Tensor:
    """A cover is certified whole or not at all, so all its variants leave together."""
    gone = (row for i in targets.rows[leaving].tolist() for row in problem.groups[i])
    lost = {cover for row in gone for cover in (row.from_cover, *row.covers) if cover}
    groups = (problem.groups[i] for i in targets.rows.tolist())
    needless = torch.tensor([all(row.from_cover in lost for row in same) for same in groups])
    return leaving | (needless & targets.repair)
