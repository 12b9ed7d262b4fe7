"""Whether a repair costs too much on other rows, and which of its rows are to blame."""

import torch
from torch import Tensor

from imkern.runtime.certificates.certificate import Record
from imkern.runtime.predict.decisions import gaps, rival_gaps
from imkern.tools.warp.problem import Problem, Targets, Unseen

_CHANCE = 2  # by default a class may always lose this many rows, since a small one does by chance
_HARMED = 256  # rows on which blame is measured
_BATCH = 64


def wrong(scores: Record, when: str) -> int:
    """How many of a class's rows are wrong "before", "after", or in the "first" model."""
    return round(float(scores["rows"] * (1 - scores[f"accuracy_{when}"])))


def too_costly(
    effects: Record | None, points: float, by_default: bool, since: str = "before"
) -> list[str]:
    """The classes that lose more than `points`, or else "all" if only the whole does.

    Any repair flips rows near the boundary both ways. So by default a class may lose one standard
    error more, which is the root of the number of its rows that became wrong or right.
    """

    def is_over(scores: Record, flips: int = 0) -> bool:
        allowed = points * scores["rows"] / 100
        allowed = max(allowed + flips**0.5, _CHANCE) if by_default else allowed
        return bool(wrong(scores, "after") - wrong(scores, since) > allowed)

    if not effects or f"accuracy_{since}" not in effects:
        return []
    over = [own["label"] for own in effects["classes"] if is_over(own, own["flips"][since])]
    return over or ["all"] * is_over(effects)


def costliest(problem: Problem, targets: Targets, unseen: Unseen, after: Tensor) -> Tensor:
    """The rows to repair that need a change, the costliest first. It resets the edit.

    A row's cost is how far the step that repairs it alone lowers the gaps of the rows that became
    wrong. With b its shortfall and G its Jacobian, that is -b ⟨G, Σ G_wrong⟩ / ‖G‖².
    """
    edit, metric = problem.edit, problem.metric(targets)
    broken = (gaps(unseen.logits, unseen.labels) > 0) & (gaps(after, unseen.labels) <= 0)
    broken = broken.nonzero()[:_HARMED, 0]
    rivals = rival_gaps(after, unseen.labels).argmin(1)
    harmed = edit.factors(unseen.rows[broken], unseen.labels[broken], rivals[broken])
    harm = metric.into(harmed).combine(torch.ones(len(broken)))

    start, rivals = problem.gaps[targets.rows].min(1)
    short, costs = (targets.repair & (start < targets.margins)).nonzero()[:, 0], []
    for part in short.split(_BATCH) if len(short) else ():
        own = metric.into(edit.factors(targets.rows[part], targets.labels[part], rivals[part]))
        slopes = (own.dots(harm) / own.norms().square().clamp_min(1e-30)).cpu()
        costs += (slopes * (start - targets.margins)[part]).tolist()
    return targets.rows[short[torch.tensor(costs).argsort(descending=True, stable=True)]]
