"""Which rows the stages learn from, which choose among them, and which the report scores."""

import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

from imkern.errors import ImkernError
from imkern.runtime.data.other_heads import fields_of
from imkern.runtime.data.rows import Row, Text, read_rows
from imkern.runtime.data.set_aside import is_set_aside, recorded_share
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.heads import Flagged

_HELD_OUT, _MOST_HELD_OUT = 0.2, 1000
FEWEST = 10  # different texts
_MAY_BE_TRAINED = (
    "The model may have been trained on the rows that are scored, and its figures are then too "
    "high. Give rows that it has never seen as --holdout."
)
_NEEDS_HOLDOUT = (
    "A filter's threshold must be set on rows that the model has never seen, and it may have been "
    "trained on these. It would then flag more new honest texts than you allow. Give a few hundred "
    "unseen rows as --holdout (in Python, holdout=)."
)


class Split(NamedTuple):
    """No text is in two parts."""

    learning: list[Row]  # shuffled
    choosing: list[Row]
    scoring: list[Row]
    labelled: bool  # if not, the original model's predictions serve as labels
    notices: list[str]

    @property
    def texts(self) -> list[Text]:
        return [row.text for row in self.learning]


def split(
    classifier: Classifier,
    rows: Sequence[Row],
    holdout: Sequence[Row] | None,
    guarded: Collection[Text],
    seed: int,
) -> Split:
    """No text that is to be repaired is held out, nor one that `imkern train` has learnt.

    The rows that choose set a filter's threshold, so a filter needs rows that are surely unseen.
    """
    is_filter = isinstance(classifier.head, Flagged)

    def has_label(row: Row) -> bool:
        return None not in classifier.head.truth(row)

    def different(some: Sequence[Row]) -> list[Row]:
        plain = (row._replace(original=None, attack=None, task=None) for row in some)
        found = [*{row.text: row for row in sorted(plain, key=has_label)}.values()]
        found.sort(key=lambda row: row.text)
        return random.Random(seed).sample(found, len(found))

    own, share, notices = different(rows), recorded_share(classifier.model.config) or 0.0, []
    if len(own) < FEWEST:
        raise ImkernError(f"There are {len(own)} different texts, and hardening needs {FEWEST}.")
    aside = [row for row in own if is_set_aside(row.text, share)]
    unseen, given = {row.text for row in aside}, different(holdout or ())
    if share and holdout:
        trained = {row.text for row in own} - unseen
        if repeated := sum(row.text in trained for row in given):
            notices.append(
                f"Held-out rows that are training rows too, and are not scored: {repeated:,}."
            )
        given = [row for row in given if row.text not in trained]
    aside = aside if len(aside) >= FEWEST else []
    if not (holdout or aside):
        if is_filter:
            raise ImkernError(_NEEDS_HOLDOUT)
        notices.append(_MAY_BE_TRAINED)
    free = [row for row in (given if holdout else aside or own) if row.text not in guarded]
    count = len(free) if holdout or aside else min(round(_HELD_OUT * len(own)), _MOST_HELD_OUT)
    known = list(filter(has_label, free))
    labelled = 2 * len(known) >= min(count, len(free)) > 0
    labelled &= len(known) > 1 or any(map(has_label, own))  # which could choose the stages
    held = (known if labelled else free)[:count]
    unseen |= (scored := {row.text for row in held})
    spare = [row for row in aside if row.text not in scored and row.text not in guarded]
    spare = list(filter(has_label, spare)) if labelled else spare
    half = len(held) // 2
    parts = (spare, held) if len(spare) >= max(half // 2, FEWEST) else (held[:half], held[half:])
    if not parts[0]:  # a holdout of one row cannot be shared
        if is_filter:
            raise ImkernError(_NEEDS_HOLDOUT)
        others = [row for row in own if row.text not in scored and row.text not in guarded]
        parts = [row for row in others if has_label(row) or not labelled][: FEWEST // 2], held
        unseen |= {row.text for row in parts[0]}
    learning = [row for row in own if row.text not in unseen]
    if not (learning and all(parts)):
        raise ImkernError("The rows to hold out must differ from the others. Give more rows.")
    return Split(learning, *parts, labelled, notices)


def with_predictions(frozen: Classifier, rows: Sequence[Row]) -> list[Row]:
    """The rows, each with the model's answer as its label."""
    head = frozen.head
    answers = map(head.spelt, frozen.choices([row.text for row in rows]))
    given = [
        fields_of(head.kind, row.text) | {head.column: answer}
        for row, answer in zip(rows, answers, strict=True)
    ]
    return read_rows(given, head.reading(None), most=len(given))
