"""Solving a problem, checking the result on the real model, and holding it to its cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from imkern.tools.costs import COSTS
from imkern.tools.warp.certify.check import Check, check
from imkern.tools.warp.certify.cost import costliest, too_costly
from imkern.tools.warp.certify.side_effects import first_logits, side_effects
from imkern.tools.warp.certify.status import Status
from imkern.tools.warp.patch import Patch
from imkern.tools.warp.problem import Problem, Unseen
from imkern.tools.warp.progress import Progress
from imkern.tools.warp.solve.search import Solution, search, with_their_variants

_MOST_SOLVES = 6  # each with higher margins, if an edit below the head fails in a served precision
_MANY = 20_000  # rows. With more, a trial that stalls stands for the real solve, which is harder.
_NAMED = 5  # of the costliest rows
_LEFT_OUT = 10  # a partial repair leaves out one row in this many at a time, or a single one


@dataclass(frozen=True, eq=False)
class Outcome:
    """The weights are in the problem's submodel."""

    name: str  # that of the status, or "refused"
    solution: Solution
    checked: Check
    status: Status
    effects: dict[str, Any] | None
    cost: dict[str, Any] | None  # None if there were no rows to judge it on


def solve(
    problem: Problem, unseen: Unseen | None, earlier: Sequence[Patch], progress: Progress
) -> Outcome:
    """`unseen` are the rows on which side effects are measured."""
    options, agreed = problem.options, problem.classifier.shard.first
    first = first_logits(problem, unseen, earlier) if unseen else None
    usual = COSTS[bool(unseen and unseen.labelled)]
    limit = usual if options.max_cost is None else options.max_cost, options.max_cost is None
    left_out, costly = torch.zeros_like(problem.held_back), list[int]()
    while True:
        solution, checked, status, after = _attempt(problem, unseen, left_out, progress)
        if unseen is None or after is None:
            return Outcome(status.name, solution, checked, status, None, None)
        effects = side_effects(problem, unseen, after, first)
        over, named = too_costly(effects, *limit), list[int]()
        if over and status.name != "failed":
            targets = problem.targets.only(~left_out)
            order = agreed(costliest(problem, targets, unseen, after))
            named, leaving = order[:_NAMED].tolist(), order[: max(len(order) // _LEFT_OUT, 1)]
            if options.allow_partial and len(order) > 1:
                costly += leaving.tolist()
                left_out[leaving] = True
                left_out = with_their_variants(problem, problem.targets, left_out)
                continue
        cost = {
            "limit": limit[0],
            "over": over,
            "over_since_first": too_costly(effects, *limit, "first"),
            "costliest": [str(problem.groups[i][0]) for i in [*costly, *named][:_NAMED] if over],
            "left_out": [str(problem.groups[i][0]) for i in costly if not over],
        }
        name = "refused" if over and status.name != "failed" else status.name
        return Outcome(name, solution, checked, status, effects, cost if effects["rows"] else None)


def _attempt(
    problem: Problem, unseen: Unseen | None, left_out: Tensor, progress: Progress
) -> tuple[Solution, Check, Status, Tensor | None]:
    """Also returns the logits of the `unseen` rows, unless a trial repair stalls."""
    agreed, after, stalled = problem.classifier.shard.first, None, None
    if unseen and unseen.source == "remain":
        progress.stage("estimate", len(problem.decisions))
        trial = search(problem, problem.targets.only(~(problem.held_back | left_out)), progress)
        if agreed(torch.tensor(int(trial.solved))):
            after = agreed(problem.submodel.logits(unseen.rows))
        elif len(problem.decisions) > _MANY:
            stalled = trial
    solution, checked, status = _checked(problem, left_out, stalled, progress)
    if unseen and unseen.source == "holdout":
        after = agreed(problem.submodel.logits(unseen.rows)) if unseen.given else unseen.logits
    return solution, checked, status, after


def _checked(
    problem: Problem, left_out: Tensor, stalled: Solution | None, progress: Progress
) -> tuple[Solution, Check, Status]:
    """Solves and checks, and if need be starts over with higher margins.

    That is for an edit below the head. A served precision rounds differently after each change
    there, so the solve cannot follow its gaps, and can only leave room for the errors seen so far.
    """
    targets, rounds, first = problem.targets, 0, problem.classifier.shard.first
    may_repeat = problem.served and not problem.submodel.in_head
    for attempt in range(1, _MOST_SOLVES + 1):
        progress.stage("solve", len(problem.decisions))
        solution = stalled or search(problem, targets.only(~left_out), progress)
        solution.dropped += left_out.nonzero()[:, 0].tolist()
        rounds += solution.rounds
        progress.stage("check", len(problem.decisions))
        checked = check(problem, progress.advance)
        status = Status(problem, solution, checked)
        if not (may_repeat and first(torch.tensor(int(status.failed_only_in_check)))):
            break
        errors = checked.errors(targets.labels)
        room = errors.clamp(0) + attempt * errors.square().mean().sqrt() + problem.cushion
        targets = targets._replace(margins=targets.margins.maximum(problem.targets.margins + room))
    return replace(solution, rounds=rounds), checked, status
