"""The JSON Lines that `eval` writes: every row's outcome, and the mistakes alone."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, TextIO

from imkern.data import results
from imkern.tasks.evaluation.scoring import Outcome
from imkern.text import as_json


class Lines:
    """Call it with each outcome. `names` holds each model's classes, and `keep` the columns."""

    def __init__(
        self,
        names: Sequence[Sequence[str]],
        keep: Sequence[str],
        predictions: TextIO | None,
        mistakes: TextIO | None,
    ) -> None:
        self._names, self._predictions, self._mistakes = names, predictions, mistakes
        self._keep = results.kept_names(keep, {*results.PREDICTION, *results.MISTAKE})
        self._written: set[bytes] = set()

    @property
    def mistakes(self) -> int:
        return len(self._written)

    def __call__(self, outcome: Outcome) -> None:
        if not (self._predictions or self._mistakes):
            return
        labels, guesses = (
            [of[index] for of, index in zip(self._names, indices, strict=True)]
            for indices in (outcome.labels, outcome.predictions)
        )
        head = {"format": results.FORMAT, **outcome.group._asdict(), "where": outcome.row.where}
        kept = dict(zip(self._keep, outcome.row.kept, strict=True))
        if self._predictions:
            body: dict[str, Any] = {
                "labels": labels,
                "predictions": guesses,
                "texts": outcome.texts,
            }
            self._predictions.write(as_json(head | body | kept) + "\n")
        cases = zip(outcome.texts, outcome.labels, outcome.predictions, strict=True)
        for text in (text for text, label, guess in cases if guess != label):
            # An original that several attacks share, or a row that the sample repeats, comes once.
            key = hashlib.sha256(json.dumps([text, labels]).encode()).digest()[:16]
            if self._mistakes and key not in self._written:
                self._written.add(key)
                seen = zip(outcome.texts, guesses, strict=True)
                body = dict(zip(results.TEXTS, text, strict=False))
                body["label"] = results.most_telling(labels)
                body["predictions"] = [guess if its == text else None for its, guess in seen]
                self._mistakes.write(as_json(head | body | kept) + "\n")
