"""The rows that must hold after a repair."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.data.row import Row, Text
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Decision
from imkern.runtime.text.edits import Rule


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
    rows = (row for row in requirements if not (row.from_cover or row.place))
    return seen, sum(found[row.text][1] for row in rows)


def check_readable(rows: Sequence[Requirement], classifier: Classifier) -> None:
    """Repairing a row of unknown tokens would change the answer for every text like it."""
    tokenizer, first = classifier.encoder.tokenizer, {row.text: row for row in reversed(rows)}
    unknown = tokenizer.unknown_id
    marks, unreadable = tokenizer.special_ids - {unknown}, []
    for text, decisions in zip(first, classifier.decisions([*first])[0], strict=True):
        each = (own.inputs[: len(own.inputs) - own.written] for own in decisions if own)
        inputs = next(each, ())  # as its spelling reads it
        ids = [token for tokens in inputs for token in tokens.ids if token not in marks]
        unreadable += [str(first[text])] * (2 * sum(token == unknown for token in ids) > len(ids))
    if unreadable:
        raise ImkernError(
            f"The model cannot read {display.some(unreadable[::-1])}: most tokens are unknown to "
            "it. A repair would change its answer for every such text, such as a lone emoji. Run "
            "`imkern harden` first, whose spelling correction undoes disguises, or remove the row."
        )
