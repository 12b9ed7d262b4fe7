"""What training learns from: rows, the answers to give, and the search that changes them."""

from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.caching import cached_property
from imkern.runtime.data.rows import Row
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.predict.heads import Flagged
from imkern.tools.evaluation.thresholds import flagged_head
from imkern.tools.hardening import stages
from imkern.tools.training.words import Opponent, WordSearch

_FLAGGED, _MOST_COPIES = 0.35, 4  # a filter's flagged rows are repeated up to this share of all
_LABELLED = 0.95  # the chance that is taught for a row on which the original was wrong


def is_flagged(frozen: LiveClassifier, rows: Sequence[Row]) -> list[bool]:
    """By each row's label or, if it has none, by the model's own answer."""
    head = flagged_head(frozen)
    labels = [head.truth(row)[0] for row in rows]
    unknown = [row.text for row, label in zip(rows, labels, strict=True) if label is None]
    guesses = iter(frozen.text_logits(unknown).argmax(1).tolist())
    return [(next(guesses) if label is None else label) == head.index for label in labels]


class TrainingSet:
    """The model that is trained starts as `start`, and is taught the answers of `original`."""

    def __init__(
        self,
        original: LiveClassifier,
        start: LiveClassifier,
        rows: Sequence[Row],
        backend: str,
        seed: int,
    ) -> None:
        self._start, self._backend, self._seed = start, backend, seed
        self._frozen, self._flagged = original.frozen(None, backend), list[bool]()
        if isinstance(start.head, Flagged):
            flagged = is_flagged(self._frozen, rows)
            own = [row for row, is_own in zip(rows, flagged, strict=True) if is_own]
            lacking = round((_FLAGGED * len(rows) - len(own)) / (1 - _FLAGGED))
            copies = [*islice(cycle(own), max(min(lacking, (_MOST_COPIES - 1) * len(own)), 0))]
            rows, self._flagged = [*rows, *copies], flagged + [True] * len(copies)
        self._rows, self.texts = rows, [row.text for row in rows]

    def search(self, thesaurus: Thesaurus) -> WordSearch:
        opponent = None
        if self._flagged:
            honest = [text for text, own in zip(self.texts, self._flagged, strict=True) if not own]
            opponent = Opponent(frozenset(n for n, own in enumerate(self._flagged) if own), honest)
        return WordSearch(self.texts, thesaurus, self._start, self._seed, self._backend, opponent)

    @cached_property
    def targets(self) -> Tensor:
        """A filter learns its labels too, since the original may have missed part of a text."""
        found = stages.soft_targets(self._frozen, self.texts)
        for number, row in enumerate(self._rows if self._flagged else ()):
            if (label := self._start.head.truth(row)[0]) not in (None, int(found[number].argmax())):
                found[number] = torch.full_like(found[0], (1 - _LABELLED) / (found.shape[1] - 1))
                found[number, label] = _LABELLED
        return found
