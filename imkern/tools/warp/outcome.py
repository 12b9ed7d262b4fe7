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

    @property
    def worth(self) -> int:
        return {"repaired": 2, "partial": 1}.get(self.name, 0)


def solve(problem: Problem, earlier: Sequence[Patch]) -> Outcome:
    """Anchors lower the cost only as a rule, so no row is given up for its cost with them alone."""
    outcome = _within_cost(problem, earlier)
    for_cost = outcome.name == "refused" or bool(outcome.cost and outcome.cost["left_out"])
    if not (for_cost and len(problem.anchors.rows)):
        return outcome
    problem.progress.note("The repair costs too much. It tries again without anchors.")
    reached = [weight.clone() for weight in problem.edit.weights.values()]
    if (other := _within_cost(problem.unanchored(), earlier)).worth > outcome.worth:
        return other
    problem.edit.load(reached)
    return outcome


def _within_cost(problem: Problem, earlier: Sequence[Patch], costly: Sequence[str] = ()) -> Outcome:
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
            rest = problem.without({problem.decisions[i] for i in dropped})
            again = _within_cost(rest, earlier, costly)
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
    unseen, agreed, after = problem.unseen, problem.classifier.shard.first, None
    search, hopeless = Search(problem), False
    if unseen and unseen.source == "remain":
        problem.progress.stage("estimate", len(problem.decisions))
        search.run(problem.targets.only(~(problem.held_back | left_out)))
        if agreed(torch.tensor(int(search.solved))):
            after = agreed(problem.edit.logits(unseen.rows))
        hopeless = after is None and len(problem.decisions) > _MANY
    if not hopeless:
        problem.progress.stage("solve", len(problem.decisions))
        search = search if search.can_resume else Search(problem)
        search.resume(problem.targets.only(~left_out))
    status = _checked(problem, search, left_out)
    if unseen and unseen.source == "holdout":
        after = agreed(problem.edit.logits(unseen.rows))
    return status, after


def _checked(problem: Problem, search: Search, left_out: Tensor) -> Status:
    """Checks the search's result, and if need be solves again.

    If the solve passed over a row that fell short, it goes on and runs every row. An edit with no
    view of the served precisions cannot follow their gaps. It starts over with higher margins,
    which leave room for the errors seen so far.
    """
    targets, edit, agreed = problem.targets, problem.edit, problem.classifier.shard.first
    status, solves = Status(problem, search, left_out), 1
    while True:
        if agreed(torch.tensor(int(edit.screens and status.missed_by_the_solve))):
            problem.progress.stage("solve", len(problem.decisions))
            edit.screens = False
            status = Status(problem, search.resume(targets.only(~left_out)), left_out)
        may_repeat = edit.view_count <= len(problem.served) and solves < _MOST_SOLVES
        if not (may_repeat and agreed(torch.tensor(int(status.failed_only_in_check)))):
            return status
        errors = status.errors()
        room = errors.clamp(0) + solves * errors.square().mean().sqrt() + problem.cushion
        targets = targets.raised(problem.targets.margins + room)
        problem.progress.stage("solve", len(problem.decisions))
        status, solves = Status(problem, search.run(targets.only(~left_out)), left_out), solves + 1
