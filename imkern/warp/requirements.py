"""The rows that a repair must hold, with duplicates and conflicts settled on their tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from imkern import text
from imkern.data.rows import Row, Text
from imkern.models.classifier import Classifier, Tokens

ROLES = ("repair", "remain", "inherited")  # each overrides those after it


@dataclass
class Requirement:
    """One row as the user gave it."""

    text: Text
    label: int | None  # None keeps the present prediction
    role: str
    margin: float
    where: str
    overridden: bool = False

    def __str__(self) -> str:
        return f"{self.where} ({text.quoted(self.text)})"


def requirements_of(
    rows: Iterable[Row], role: str, margin: float, classifier: Classifier
) -> list[Requirement]:
    index = classifier.classes.index
    return [
        Requirement(row.text, row.label and index(row.label, row.where), role, margin, row.where)
        for row in rows
    ]


def group(
    requirements: Sequence[Requirement], tokens: Sequence[Tokens]
) -> dict[Tokens, list[Requirement]]:
    """The requirements that a model cannot tell apart. Raises if two rows to repair conflict."""
    groups = defaultdict(list)
    for requirement, key in zip(requirements, tokens, strict=True):
        groups[key].append(requirement)
    conflicts = []
    for same in groups.values():
        if len(labels := {g.label: g for g in same if g.role == "repair"}) > 1:
            conflicts.append(" and ".join(map(str, labels.values())))
    if conflicts:
        raise ValueError(
            "These rows to repair have the same tokens and different labels, so no model can get "
            f"both right: {text.some(conflicts)}. Keep one of each."
        )
    return dict(groups)


def settle(
    same: Sequence[Requirement], prediction: int, gap_of: Sequence[float], remain_margin: float
) -> tuple[int, float]:
    """The label and the margin that a group must hold. Its requirements are updated to match.

    `gap_of` is the present gap for each label. An inherited row keeps its old margin, unless it
    would get a larger one as a remain row.
    """
    labelled = [requirement for requirement in same if requirement.label is not None]
    first = min((requirement.role for requirement in labelled), key=ROLES.index, default=None)
    # Where remain rows disagree, the one that the model gets right stays right.
    label = max(
        (g.label for g in labelled if g.role == first and g.label is not None),
        key=gap_of.__getitem__,
        default=prediction,
    )
    for requirement in same:
        requirement.label = prediction if requirement.label is None else requirement.label
        requirement.overridden = requirement.label != label
        as_remain = min(remain_margin, gap_of[requirement.label])
        if requirement.role == "remain":
            requirement.margin = as_remain
        elif requirement.role == "inherited":
            requirement.margin = max(requirement.margin, as_remain)
    return label, max(requirement.margin for requirement in same if not requirement.overridden)


def notices(groups: Iterable[Sequence[Requirement]], names: Sequence[str]) -> list[str]:
    found, duplicates = [], 0
    for same in groups:
        kept = [requirement for requirement in same if not requirement.overridden]
        duplicates += max(sum(requirement.role != "inherited" for requirement in kept) - 1, 0)
        found += [
            f"{requirement} is overridden by {kept[0].where}: its label is now "
            f"{names[kept[0].label or 0]!r}, not {names[requirement.label or 0]!r}."
            for requirement in same
            if requirement.overridden
        ]
    if duplicates:
        found.append(f"Rows that repeat another's tokens and label, and were merged: {duplicates}.")
    return found
