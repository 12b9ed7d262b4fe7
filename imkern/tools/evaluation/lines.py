"""The JSON Lines that `eval` writes: every row's outcome, and the mistakes alone."""

import hashlib
import json
from collections.abc import Sequence
from typing import TextIO

from imkern.runtime.data import results
from imkern.runtime.data.other_heads import fields_of
from imkern.runtime.display import as_json
from imkern.runtime.predict.heads import Labels
from imkern.tools.evaluation.tally import Outcome


class Lines:
    """Writes each outcome that it is called with. `keep` names the input columns to copy.

    An attack may change a text's true label, so its texts are mistakes only `with_attacks`.
    """

    def __init__(
        self,
        heads: Sequence[Labels],
        keep: Sequence[str],
        predictions: TextIO | None,
        mistakes: TextIO | None,
        with_attacks: bool,
    ) -> None:
        self._with_attacks = with_attacks
        self._heads, self._predictions, self._mistakes = heads, predictions, mistakes
        own = heads[0].column, *fields_of(heads[0].kind, [""] * 3)
        self._keep = results.kept_names(keep, {*results.PREDICTION, *results.MISTAKE, *own})
        self._written: set[bytes] = set()

    @property
    def mistakes(self) -> int:
        return len(self._written)

    def __call__(self, outcome: Outcome) -> None:
        if not (self._predictions or self._mistakes):
            return
        labels, guesses = (
            [head.spelt(choices) for head, choices in zip(self._heads, indices, strict=True)]
            for indices in (outcome.labels, outcome.predictions)
        )
        head = {"format": results.FORMAT, **outcome.group._asdict(), "where": outcome.row.where}
        kept = dict(zip(self._keep, outcome.row.kept, strict=True))
        if self._predictions:
            body: dict[str, object] = {"labels": labels, "predictions": guesses}
            self._predictions.write(as_json(head | body | {"texts": outcome.texts} | kept) + "\n")
        if outcome.group.kind != "clean" and not self._with_attacks:
            return
        cases = zip(outcome.texts, outcome.right, strict=True)
        for text in (text for text, right in cases if not right):
            # An original that several attacks share, or a row that the sample repeats, comes once.
            key = hashlib.sha256(json.dumps([text, labels]).encode()).digest()[:16]
            if self._mistakes and key not in self._written:
                self._written.add(key)
                seen = zip(outcome.texts, guesses, strict=True)
                body = fields_of(self._heads[0].kind, text)
                single = isinstance(labels[0], str)
                body[self._heads[0].column] = results.clearest_name(labels) if single else labels[0]
                body["predictions"] = [guess if its == text else None for its, guess in seen]
                self._mistakes.write(as_json(head | body | kept) + "\n")
