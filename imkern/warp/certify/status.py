"""Which guarantees hold, judged by plain forward passes of the repaired model."""

from typing import Any

import torch
from torch import Tensor

from imkern.models.classifier import Classifier, gaps
from imkern.warp.certify.radius import radii
from imkern.warp.job import Job
from imkern.warp.solve.search import SearchResult
from imkern.warp.solve.solver import cushion


def _margins(job: Job, found: SearchResult) -> Tensor:
    """A row that must only not get worse has its starting gap for a margin, up to rounding.

    The solver lifts such rows clear of it. If nothing had to change, the rounding is allowed for.
    """
    margins = job.problem.margins.clone()
    if found.rounds == 0:
        weak = margins == gaps(job.logits, job.problem.labels)
        margins[weak & ~job.problem.repair] -= cushion(job.submodel.weight.dtype, job.logits)
    return margins


def _holding(job: Job, found: SearchResult, logits: Tensor) -> Tensor:
    holds = gaps(logits, job.problem.labels) >= _margins(job, found)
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
    labels, head = (
        torch.tensor([requirement.label for _, requirement in placed]),
        job.structure.head,
    )
    measured: dict[str, list[Any]] = {}
    for when, model, values in (
        ("before", job.classifier.model, job.logits[index]),
        ("after", repaired.model, logits[index]),
    ):
        measured[f"gap_{when}"] = gaps(values, labels).tolist()
        reach = radii(model, head, values, labels).tolist() if head else [None] * len(placed)
        measured[f"radius_{when}"] = reach
    margins, holds = _margins(job, found).tolist(), _holding(job, found, logits).tolist()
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
