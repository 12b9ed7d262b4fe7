"""Requirements that a model cannot tell apart, found on their tokens, and which of them wins."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy

from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.certificates.cover import variants_of
from imkern.runtime.certificates.requirements import Requirement, decisions_of
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Decision, Floats
from imkern.runtime.predict.heads import Labels

KEPT_SHARE = 0.8  # of a remain row's gap
ROLES = ("repair", "remain", "inherited")  # each overrides those after it
Seen = list[tuple[Requirement, Decision]]


def grouped(
    given: Seen, left_out: Collection[Decision], classifier: Classifier
) -> tuple[list[Requirement], list[Decision], list[list[Requirement]]]:
    """The given rows, and each group of rows and variants with its decision.

    An overridden row loses its covers. Rows to repair that are `left_out` override nothing, so they
    have groups of their own. Raises if two rows to repair conflict.
    """

    def group(seen: Seen) -> dict[tuple[Decision, bool], list[Requirement]]:
        groups = defaultdict(list)
        for row, decision in sorted(seen, key=lambda pair: ROLES.index(pair[0].role)):
            groups[decision, row.role == "repair" and decision in left_out].append(row)
        return groups

    losers = {
        row: replace(row, covers=[])
        for same in group(given).values()
        for row in same
        if row.covers and row.label not in _winning_labels(same)
    }
    given = [(losers.get(row, row), decision) for row, decision in given]
    variants = [variant for row, _ in given for variant in variants_of(row)]
    groups = group(given + decisions_of(variants, classifier)[0])
    labels = ({row.label: row for row in same if row.role == "repair"} for same in groups.values())
    if conflicts := [" and ".join(map(str, rows.values())) for rows in labels if len(rows) > 1]:
        raise ImkernError(
            "These rows to repair have the same tokens and different labels, so no model can get "
            f"both right: {display.some(conflicts)}. Keep one of each."
        )
    return [row for row, _ in given], [decision for decision, _ in groups], [*groups.values()]


def _winning_labels(same: Sequence[Requirement]) -> list[int]:
    """The labels of the group's first role, passing over rows that have no label."""
    labelled = [(row.role, row.label) for row in same if row.label is not None]
    return [label for role, label in labelled if role == labelled[0][0]]


def resolve(
    groups: Iterable[Sequence[Requirement]], logits: Floats, remain_margin: float
) -> dict[Requirement, tuple[Requirement, int]]:
    """For each requirement, a copy with its final label and margin, and the number of its group.

    `logits` has each group's present logits. An inherited row keeps its old margin, unless it would
    get a larger one as a remain row. It also keeps its floor, so that repairs cannot wear it down.
    """
    second, best = numpy.sort(logits)[:, -2:, None].swapaxes(0, 1)
    gaps = logits - numpy.where(logits == best, second, best)  # for each label
    present = zip(groups, logits.argmax(1).tolist(), gaps.tolist(), strict=True)
    resolved = {}
    for i, (same, prediction, gap_of) in enumerate(present):
        # Where remain rows disagree, the one that the model gets right stays right.
        winner = max(_winning_labels(same), key=gap_of.__getitem__, default=prediction)
        floors = (row.floor for row in same if row.floor is not None and row.label == winner)
        floor = None if same[0].role == "repair" else next(floors, KEPT_SHARE * gap_of[winner])
        for row in same:
            label = prediction if row.label is None else row.label
            kept = min(remain_margin, gap_of[label])
            margin = {"remain": kept, "inherited": max(row.margin, kept)}.get(row.role, row.margin)
            final = replace(row, label=label, margin=margin, overridden=label != winner)
            resolved[row] = replace(final, floor=floor), i
    return resolved


def notices(groups: Iterable[Sequence[Requirement]], head: Labels) -> list[str]:
    found, duplicates = [], 0
    for same in groups:
        kept = [requirement for requirement in same if not requirement.overridden]
        duplicates += max(
            sum(row.role != "inherited" and not row.from_cover for row in kept) - 1, 0
        )
        found += [
            f"{requirement} is overridden by {kept[0].where}: its label is now "
            f"{head.name(kept[0].place, kept[0].label or 0)!r}, "
            f"not {head.name(requirement.place, requirement.label or 0)!r}."
            for requirement in same
            if requirement.overridden
        ]
    if duplicates:
        found.append(f"Rows that repeat another's tokens and label, and were merged: {duplicates}.")
    return found
