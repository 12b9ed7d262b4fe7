"""Getting a job solved: by preprocessing if it stalls, then by leaving rows out if allowed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from imkern.warp.job import Job
from imkern.warp.solve.sensitivity import raise_sensitivity
from imkern.warp.solve.solver import Problem, Solver

_NAMED = 10  # unmet rows whose opponents are looked for


@dataclass
class SearchResult:
    """The weights are left in the job's submodel."""

    solved: bool = False
    changed: bool = False  # whether the weights differ from the model's
    dropped: list[int] = field(default_factory=list)  # rows to repair that were left out
    opponents: dict[int, list[int]] = field(default_factory=dict)  # of rows that were not met
    rounds: int = 0
    descent_steps: int = 0
    preprocessing: dict[str, float] | None = None


def search(
    job: Job, problem: Problem, report: Callable[[int], object] = lambda n: None
) -> SearchResult:
    """Starts from the model's own weights. `report` hears how many rows each round leaves unmet."""
    found, submodel, options = SearchResult(), job.submodel, job.options

    def attempt(problem: Problem, preprocess: bool) -> Solver | None:
        """Returns the solver if it stalls."""
        submodel.reset()
        gaps, found.preprocessing = job.gaps[problem.rows], None
        as_given = problem.margins == job.problem.margins[problem.rows]
        found.changed = not (job.satisfied()[problem.rows] & as_given).all()
        if not found.changed:
            return None
        metric = job.metric(problem)
        if preprocess and problem.repair.any():
            found.preprocessing = raise_sensitivity(submodel, problem)
            gaps = submodel.gaps(problem.rows, problem.labels)
        solver = Solver(submodel, problem, metric, gaps, job.cushion)
        solver.run(report)
        found.rounds += solver.rounds
        found.descent_steps += solver.descent_steps
        return solver if solver.unmet.any() else None

    stalled = attempt(problem, options.preprocess == "always")
    if stalled and options.preprocess == "auto":
        reached = [weight.clone() for weight in submodel.weights.values()]
        if attempt(problem, True) is None:
            stalled = None
        else:  # the plain attempt shows better what is in the way
            submodel.load(reached)
            found.preprocessing = None
    while stalled:
        for row in stalled.unmet.nonzero()[: max(_NAMED - len(found.opponents), 0), 0].tolist():
            against = problem.rows[stalled.opponents(row)].tolist()
            found.opponents[int(problem.rows[row])] = against
        leaving = _with_their_covers(job, problem, _to_leave_out(stalled, problem))
        if not options.allow_partial or not (problem.repair & ~leaving).any():
            return found
        found.dropped += problem.rows[leaving].tolist()
        problem = problem.only(~leaving)
        stalled = attempt(problem, options.preprocess == "always")
    found.solved = True
    return found


def _to_leave_out(solver: Solver, problem: Problem) -> Tensor:
    """The rows to repair that are furthest from their margins: those within half of the worst."""
    short = solver.missing.where(problem.repair, -torch.inf)
    if not short.max() > 0:  # only remain rows are unmet, so blame whichever pushes hardest
        short = solver.alpha.sum(1).where(problem.repair, -torch.inf)
    return ~(short < short.max() / 2) & problem.repair


def _with_their_covers(job: Job, problem: Problem, leaving: Tensor) -> Tensor:
    """A cover is certified whole or not at all, so its other variants need not be held."""
    groups = [job.groups[i] for i in problem.rows.tolist()]
    gone = (
        one for same, left in zip(groups, leaving.tolist(), strict=True) if left for one in same
    )
    lost = {cover for one in gone for cover in (one.under, *one.covers) if cover}
    idle = torch.tensor([all(one.under in lost for one in same) for same in groups])
    return leaving | (idle & problem.repair)
