"""Solving a problem, checking the result on the real model, and holding it to its cost."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from imkern.runtime.certificates.certificate import Record
from imkern.tools.costs import COSTS
from imkern.tools.warp.certify.cost import costliest, too_costly
from imkern.tools.warp.certify.side_effects import first_logits, side_effects
from imkern.tools.warp.certify.status import Status
from imkern.tools.warp.patch import Patch
from imkern.tools.warp.problem import Problem
from imkern.tools.warp.solve.search import Search, with_their_variants

_MOST_SOLVES = 6  # each with higher margins, if an edit below the head fails in a served precision
_MANY = 20_000  # rows. With more, a trial that stalls stands for the real solve, which is harder.
_NAMED = 5  # of the costliest rows
_LEFT_OUT = 10  # a partial repair leaves out one row in this many at a time, or a single one


class Outcome(NamedTuple):
    """The weights are in the edit of the status's problem."""

    name: str  # that of the status, or "refused"
    status: Status
    effects: Record | None = None
    cost: Record | None = None  # None if there were no rows to judge it on


def solve(problem: Problem, earlier: Sequence[Patch], costly: Sequence[str] = ()) -> Outcome:
    """`costly` names the rows that the problem leaves out for their cost."""
    options, unseen, agreed = problem.options, problem.unseen, problem.classifier.shard.first
    first = first_logits(problem, unseen, earlier) if unseen else None
    usual = COSTS[bool(unseen and unseen.labelled)]
    limit = usual if options.max_cost is None else options.max_cost, options.max_cost is None
    left_out, costly = problem.left_out.clone(), [*costly]
    while True:
        status, after = _attempt(problem, left_out)
        dropped = agreed(status.dropped.long()).nonzero()[:, 0].tolist()
        if any(problem.groups[i][-1].role != "repair" for i in dropped):
            # Such a row took the place of a guarded or remain row, which must now hold by itself.
            again = solve(problem.without({problem.decisions[i] for i in dropped}), earlier, costly)
            again.status.search.opponents |= status.search.opponents
            return again
        if unseen is None or after is None:
            return Outcome(status.name, status)
        effects = side_effects(problem, unseen, after, first)
        over = too_costly(effects, *limit)
        if refused := over and status.name != "failed":
            order = agreed(costliest(problem, problem.targets.only(~left_out), unseen, after))
            leaves = options.allow_partial and len(order) > 1
            named = order[: max(len(order) // _LEFT_OUT, 1) if leaves else _NAMED]
            costly += [str(problem.groups[i][0]) for i in named.tolist()]
            if leaves:
                left_out[named] = True
                left_out = with_their_variants(problem, problem.targets, left_out)
                continue
        cost = {
            "limit": limit[0],
            "over": over,
            "over_since_first": too_costly(effects, *limit, "first"),
            "costliest": costly[:_NAMED] if over else [],
            "left_out": [] if over else costly,
        }
        name = "refused" if refused else status.name
        return Outcome(name, status, effects, cost if effects["rows"] else None)


def _attempt(problem: Problem, left_out: Tensor) -> tuple[Status, Tensor | None]:
    """Also returns the logits of the unseen rows, unless a trial repair stalls."""
    unseen, agreed, after, stalled = problem.unseen, problem.classifier.shard.first, None, None
    if unseen and unseen.source == "remain":
        problem.progress.stage("estimate", len(problem.decisions))
        trial = Search(problem).run(problem.targets.only(~(problem.held_back | left_out)))
        if agreed(torch.tensor(int(trial.solved))):
            after = agreed(problem.edit.logits(unseen.rows))
        elif len(problem.decisions) > _MANY:
            stalled = trial
    status = _checked(problem, left_out, stalled)
    if unseen and unseen.source == "holdout":
        after = agreed(problem.edit.logits(unseen.rows))
    return status, after


def _checked(problem: Problem, left_out: Tensor, stalled: Search | None) -> Status:
    """Solves and checks, and if need be starts over with higher margins.

    That is for an edit with no view of the served precisions. Its solve cannot follow their gaps,
    and can only leave room for the errors seen so far.
    """
    targets, search, agreed = problem.targets, Search(problem), problem.classifier.shard.first
    may_repeat = problem.edit.view_count <= len(problem.served)
    for attempt in range(1, _MOST_SOLVES + 1):
        problem.progress.stage("solve", len(problem.decisions))
        screened = agreed(torch.tensor(int(problem.edit.screen is not None)))
        status = Status(problem, stalled or search.run(targets.only(~left_out)), left_out)
        if screened and agreed(torch.tensor(int(status.missed_by_the_solve))):
            problem.edit.screen = None
            status = Status(problem, search.run(targets.only(~left_out)), left_out)
        if not (may_repeat and agreed(torch.tensor(int(status.failed_only_in_check)))):
            break
        errors = status.errors()
        room = errors.clamp(0) + attempt * errors.square().mean().sqrt() + problem.cushion
        targets = targets._replace(margins=targets.margins.maximum(problem.targets.margins + room))
    return status
