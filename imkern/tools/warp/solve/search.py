"""Solving a problem. After a stall it lowers the floors, preprocesses, and may leave rows out."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from imkern.runtime import display
from imkern.tools.warp.problem import Problem, Targets
from imkern.tools.warp.progress import Progress
from imkern.tools.warp.solve.metric import Metric
from imkern.tools.warp.solve.sensitivity import raise_sensitivity
from imkern.tools.warp.solve.sequential_qp import AIM, SequentialQP

_NAMED = 10  # opponents are found for this many unmet rows


@dataclass
class Solution:
    """How the search ended. It leaves the weights in the problem's submodel."""

    solved: bool = False
    changed: bool = False  # whether the weights differ from the model's
    dropped: list[int] = field(default_factory=list)  # rows to repair that were left out
    opponents: dict[int, list[int]] = field(default_factory=dict)  # for each unmet row
    rounds: int = 0
    descent_steps: int = 0
    preprocessing: dict[str, float] | None = None
    relaxed: bool = False  # whether the floors had to be lowered


def search(problem: Problem, targets: Targets, progress: Progress | None = None) -> Solution:
    """Starts from the model's own weights.

    `targets` are the problem's own, or some of them, or the same rows with higher margins.
    """
    found, progress = Solution(), progress or Progress(shown=False)
    while stalled := _Attempts(problem, targets, found, progress).run():
        for row in stalled.unmet.nonzero()[: max(_NAMED - len(found.opponents), 0), 0].tolist():
            found.opponents[int(targets.rows[row])] = targets.rows[stalled.opponents(row)].tolist()
        leaving = with_their_variants(problem, targets, _to_leave_out(stalled, targets))
        if not problem.options.allow_partial or not (targets.repair & ~leaving).any():
            return found
        found.dropped += targets.rows[leaving].tolist()
        targets = targets.only(~leaving)
    found.solved = True
    return found


class _Attempts:
    """Those on one set of rows. Each returns its loop if it stalls."""

    def __init__(
        self, problem: Problem, targets: Targets, found: Solution, progress: Progress
    ) -> None:
        self._problem, self._targets, self._found = problem, targets, found
        self._submodel, self._progress = problem.submodel, progress
        self._start = problem.gaps[targets.rows]
        # A floor never asks for more than a row has now.
        self._floors = targets.floors.minimum(self._start.amin(1) - 2 * problem.cushion - AIM)

    def run(self) -> SequentialQP | None:
        problem, targets, found = self._problem, self._targets, self._found
        self._submodel.reset()
        as_given = targets.margins == problem.targets.margins[targets.rows]
        found.changed = not (problem.satisfied()[targets.rows] & as_given).all()
        found.preprocessing, found.relaxed = None, False
        if not found.changed:
            return None
        options = problem.options
        typical = problem.typical_jacobians(targets) if options.metric == "whitened" else ()
        self._metric = Metric.of(self._submodel.weight, options.rank, typical)
        preprocess, has_floors = (
            options.preprocess == "always",
            (self._floors > targets.margins).any(),
        )
        if not (stalled := self._attempt(self._floors, preprocess)):
            return None
        bare, in_the_way = targets.margins, stalled.unmet | stalled.alpha.any(1)
        if has_floors:
            self._say(stalled, "It tries again with smaller gaps for the remain rows.")
            stalled = self._attempt(bare, preprocess)
        if stalled and options.preprocess == "auto" and not found.dropped:
            self._say(stalled, "It tries again with preprocessing.")
            # If that stalls too, the attempt without it shows better which rows conflict.
            stalled = None if self._takes(bare, preprocess := True) else stalled
        if has_floors and not stalled:
            halved = self._floors.where(~in_the_way, self._floors / 2)
            lowered = self._floors / 2, self._floors.where(~in_the_way, bare)
            found.relaxed = True
            any(self._takes(floors, preprocess) for floors in (halved, *lowered))
        return stalled

    def _attempt(self, floors: Tensor, preprocess: bool) -> SequentialQP | None:
        submodel, found, gaps = self._submodel, self._found, self._start
        targets = self._targets._replace(margins=self._targets.margins.maximum(floors))
        submodel.reset()
        found.preprocessing = None
        if preprocess and targets.repair.any():
            found.preprocessing = raise_sensitivity(submodel, targets)
            gaps = submodel.gaps(targets.rows, targets.labels)
        loop = SequentialQP(submodel, targets, self._metric, gaps, self._problem.cushion)
        loop.run(self._progress)
        found.rounds += loop.rounds
        found.descent_steps += loop.descent_steps
        return loop if loop.unmet.any() else None

    def _takes(self, floors: Tensor, preprocess: bool) -> bool:
        """Makes an attempt, and goes back to the earlier weights if it stalls."""
        reached = [weight.clone() for weight in self._submodel.weights.values()]
        preprocessing = self._found.preprocessing
        if stalled := self._attempt(floors, preprocess):
            self._submodel.load(reached)
            self._found.preprocessing = preprocessing
        return not stalled

    def _say(self, stalled: SequentialQP, next_step: str) -> None:
        unmet = display.counted(int(stalled.unmet.sum()), "rows")
        self._progress.note(f"The solve has stalled, with {unmet} unmet. {next_step}")


def _to_leave_out(stalled: SequentialQP, targets: Targets) -> Tensor:
    """The rows to repair whose shortfall is at least half of the worst one."""
    short = stalled.missing.where(targets.repair, -torch.inf)
    if not short.max() > 0:  # only remain rows are unmet, so go by the multipliers instead
        short = stalled.alpha.sum(1).where(targets.repair, -torch.inf)
    return ~(short < short.max() / 2) & targets.repair


def with_their_variants(problem: Problem, targets: Targets, leaving: Tensor) -> Tensor:
    """A cover is certified whole or not at all, so all its variants leave together."""
    gone = (one for i in targets.rows[leaving].tolist() for one in problem.groups[i])
    lost = {cover for one in gone for cover in (one.from_cover, *one.covers) if cover}
    groups = (problem.groups[i] for i in targets.rows.tolist())
    needless = torch.tensor([all(one.from_cover in lost for one in same) for same in groups])
    return leaving | (needless & targets.repair)
