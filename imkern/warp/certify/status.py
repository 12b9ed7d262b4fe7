"""Which guarantees hold, judged by plain forward passes of the repaired model."""

from typing import Any

import torch
from torch import Tensor

from imkern.models.classifier import Classifier, gaps
from imkern.warp.certify.radius import gap_slopes, radii
from imkern.warp.job import Job
from imkern.warp.solve.search import SearchResult


def _margins(job: Job, found: SearchResult, logits: Tensor) -> Tensor:
    """The solver lifts each row a cushion clear of its margin.

    If nothing had to change, a remain row that is closer has the cushion taken off instead.
    """
    margins = job.problem.margins
    if found.changed:
        return margins
    return margins.minimum(_sure_gaps(job, logits)).where(job.satisfied(), margins)


def _sure_gaps(job: Job, logits: Tensor) -> Tensor:
    return gaps(logits, job.problem.labels) - job.cushion


def _holding(job: Job, found: SearchResult, logits: Tensor) -> Tensor:
    holds = _sure_gaps(job, logits) >= _margins(job, found, logits)
    holds[found.dropped] = False
    return holds


def status_of(job: Job, found: SearchResult, logits: Tensor) -> str:
    unmet = int((~_holding(job, found, logits)).sum())
    if not unmet:
        return "repaired"
    return "partial" if found.solved and unmet == len(found.dropped) else "failed"


def rows_of(
    job: Job, found: SearchResult, repaired: Classifier, logits: Tensor
) -> list[dict[str, Any]]:
    """One for each row that was given: those to repair, those to remain, then inherited ones."""
    place = {id(requirement): i for i, same in enumerate(job.groups) for requirement in same}
    placed = [(place[id(requirement)], requirement) for requirement in job.given]
    index = torch.tensor([i for i, _ in placed])
    labels, head = torch.tensor([given.label for given in job.given]), job.structure.head
    measured: dict[str, list[Any]] = {}
    for when, model, values in (
        ("before", job.classifier.model, job.logits[index]),
        ("after", repaired.model, logits[index]),
    ):
        measured[f"gap_{when}"] = gaps(values, labels).tolist()
        measured[f"radius_{when}"] = [None] * len(placed)
        if head:
            reach = radii(gap_slopes(model, head), values, labels, job.cushion)
            measured[f"radius_{when}"] = reach.tolist()
    margins, holds = _margins(job, found, logits).tolist(), _holding(job, found, logits).tolist()
    return [
        {
            "text": requirement.text[0],
            "text_pair": requirement.text[1] if len(requirement.text) > 1 else None,
            "label": repaired.classes.names[requirement.label or 0],
            "label_id": requirement.label,
            "role": requirement.role,
            "where": requirement.where,
            "status": "overridden" if requirement.overridden else "holds" if holds[i] else "unmet",
            "margin": requirement.margin
            if requirement.overridden
            else min(requirement.margin, margins[i]),
            **{name: values[n] for name, values in measured.items()},
            "opposed_by": [
                str(job.groups[j][0]) for j in found.opponents.get(i, []) if not holds[i]
            ],
        }
        for n, (i, requirement) in enumerate(placed)
    ]
