"""The rows that must hold after a repair. Duplicates and conflicts are found on their tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy

from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.data.rows import Row, Text
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Decision, Floats
from imkern.runtime.predict.heads import Labels
from imkern.runtime.text.edits import Rule

KEPT_SHARE = 0.8  # of a remain row's gap. docs/benchmarks.md has the measurements behind it.
ROLES = ("repair", "remain", "inherited")  # each overrides those after it


@dataclass(frozen=True, eq=False)
class Cover:
    """The promise that a row's variants under `rule` have `margin`."""

    rule: Rule
    margin: float
    exceptions: frozenset[Text] = frozenset()  # variants that a later repair gave another label


@dataclass(frozen=True, eq=False)
class Requirement:
    """One decision of a row as the user gave it, or of a variant of that row."""

    text: Text
    label: int | None  # None keeps the present prediction
    role: str
    margin: float
    where: str
    place: int = 0  # which of the text's decisions this is
    covers: list[Cover] = field(default_factory=list)
    from_cover: Cover | None = None  # set for a variant
    overridden: bool = False  # by another label for the same tokens
    floor: float | None = None  # the gap that it keeps, unless nothing can be repaired otherwise

    def __str__(self) -> str:
        return f"{self.where} ({display.quoted(self.text)})"


def requirements_of(
    rows: Iterable[Row], role: str, margin: float, classifier: Classifier
) -> list[Requirement]:
    """A word with no tag is left out, unless it is to remain as it is."""
    head = classifier.head
    return [
        Requirement(row.text, label, role, margin, head.where(row, place), place)
        for row in rows
        for place, label in enumerate(head.truth(row))
        if label is not None or role == "remain"
    ]


def decisions_of(
    requirements: Sequence[Requirement], classifier: Classifier
) -> tuple[list[tuple[Requirement, Decision]], int]:
    """Each requirement with its decision, and the number of rows that were truncated.

    A word that has no token is left out. If it has to be right, this raises.
    """
    texts = list(dict.fromkeys(requirement.text for requirement in requirements))
    found = dict(zip(texts, zip(*classifier.decisions(texts), strict=True), strict=True))
    seen = []
    for requirement in requirements:
        if decision := found[requirement.text][0][requirement.place]:
            seen.append((requirement, decision))
        elif requirement.role in ("repair", "inherited"):
            raise ImkernError(
                f"{requirement} has no token, so the model gives it no tag. Remove the word."
            )
    rows = (one for one in requirements if not (one.from_cover or one.place))
    return seen, sum(found[row.text][1] for row in rows)


def check_readable(rows: Sequence[Requirement], classifier: Classifier) -> None:
    """Repairing a row of unknown tokens would change the answer for every text like it."""
    tokenizer, first = classifier.encoder.tokenizer, {row.text: row for row in reversed(rows)}
    unknown = tokenizer.unknown_id
    marks, unreadable = tokenizer.special_ids - {unknown}, []
    for text, decisions in zip(first, classifier.decisions([*first])[0], strict=True):
        inputs = next((one.inputs for one in decisions if one), ())
        ids = [token for tokens in inputs for token in tokens.ids if token not in marks]
        unreadable += [str(first[text])] * (2 * sum(token == unknown for token in ids) > len(ids))
    if unreadable:
        raise ImkernError(
            f"The model cannot read {display.some(unreadable[::-1])}: most tokens are unknown to "
            "it. A repair would change its answer for every such text, such as a lone emoji. Run "
            "`imkern harden` first, whose spelling correction undoes disguises, or remove the row."
        )


def group(seen: Iterable[tuple[Requirement, Decision]]) -> dict[Decision, list[Requirement]]:
    """Groups the requirements that a model cannot tell apart, each group in the order of `ROLES`.

    Raises if two rows to repair conflict.
    """
    groups = defaultdict(list)
    for requirement, decision in sorted(seen, key=lambda pair: ROLES.index(pair[0].role)):
        groups[decision].append(requirement)
    conflicts = []
    for same in groups.values():
        if len(labels := {g.label: g for g in same if g.role == "repair"}) > 1:
            conflicts.append(" and ".join(map(str, labels.values())))
    if conflicts:
        raise ImkernError(
            "These rows to repair have the same tokens and different labels, so no model can get "
            f"both right: {display.some(conflicts)}. Keep one of each."
        )
    return dict(groups)


def winning_labels(same: Sequence[Requirement]) -> list[int]:
    """The labels of the group's first role, passing over rows that have no label."""
    labelled = [(one.role, one.label) for one in same if one.label is not None]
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
        winner = max(winning_labels(same), key=gap_of.__getitem__, default=prediction)
        floors = (one.floor for one in same if one.floor is not None and one.label == winner)
        floor = None if same[0].role == "repair" else next(floors, KEPT_SHARE * gap_of[winner])
        for one in same:
            label = prediction if one.label is None else one.label
            kept = min(remain_margin, gap_of[label])
            margin = {"remain": kept, "inherited": max(one.margin, kept)}.get(one.role, one.margin)
            final = replace(one, label=label, margin=margin, overridden=label != winner)
            resolved[one] = replace(final, floor=floor), i
    return resolved


def notices(groups: Iterable[Sequence[Requirement]], head: Labels) -> list[str]:
    found, duplicates = [], 0
    for same in groups:
        kept = [requirement for requirement in same if not requirement.overridden]
        duplicates += max(
            sum(one.role != "inherited" and not one.from_cover for one in kept) - 1, 0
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
