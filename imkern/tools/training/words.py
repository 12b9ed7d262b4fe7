"""Training against words: each row is joined by the worst changed text that a search finds."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.rows import Text
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.text.candidates import CHARACTERS, RandomChanges, runs_of
from imkern.runtime.text.disguises import LOSSY, disguised
from imkern.runtime.text.edits import Change, Place, changed
from imkern.runtime.text.tokenizer import Tokens
from imkern.tools.evaluation.limits import MAX_CHANGES
from imkern.tools.training.schedule import MicroBatch

PERIOD = 8  # steps that share one snapshot of the model
_STRETCHES, _TRIES = 12, 12  # a row is ranked in so many parts, and a part gets so many changes
# One edit can take all the meaning from a shorter row, and learning to guess it costs accuracy.
_FEWEST_WORDS = 6
# A row meets one kind of change, since the worst of all kinds would hardly ever be a synonym.
_KINDS = {CHARACTERS: 0.45, "typos": 0.4, "synonyms": 0.15}
_OWN_SYNONYMS = 0.85  # their weight, if they are the user's
_DISGUISED, _FILLED, _FILLER = 0.1, 0.35, 3  # shares of the rows, and the most texts on a side
_CUT, _LEAST_KEPT = 0.5, 0.4  # the share of a filter's rows that are cut, and of a row's words

Key = tuple[int, int]  # a step and a row


class Opponent(NamedTuple):
    """One who wants only the `flagged` rows misread, and hides them among `honest` texts."""

    flagged: frozenset[int]
    honest: Sequence[Text]


@dataclass
class _Row:
    """One row under one kind of change."""

    number: int
    text: Text
    kind: str
    chooser: random.Random
    stretches: list[list[Place]]  # of the words that are yet to be changed
    changes: list[Change] = field(default_factory=list)
    loss: float = -math.inf

    @property
    def worst(self) -> Text:
        return changed(self.text, *self.changes)


Trials = Sequence[tuple[_Row, Sequence[Text]]]
Scorer = Callable[[Trials], list[list[tuple[float, bool]]]]  # a loss, and whether the text fools


def _stretches(words: Sequence[Place]) -> list[list[Place]]:
    count = min(len(words), _STRETCHES)
    bounds = (len(words) * part // max(count, 1) for part in range(count + 1))
    return [[*words[start:end]] for start, end in pairwise(bounds)]


class WordSearch:
    """Searches for a changed text that fools the model, or else has the highest loss.

    It ranks a row's words by deleting them, and changes those that matter most, one at a time.
    The result depends only on the seed, the step, the row and the model.
    """

    def __init__(
        self,
        texts: Sequence[Text],
        thesaurus: Thesaurus,
        classifier: LiveClassifier,
        seed: int,
        backend: str,
        opponent: Opponent | None = None,
    ) -> None:
        self._texts, self._seed, self._backend, self._opponent = texts, seed, backend, opponent
        self._tokenizer = classifier.encoder.tokenizer
        self._draw = RandomChanges(self._tokenizer.whole_words, thesaurus.unreserved)
        self._kinds = _KINDS | ({"synonyms": _OWN_SYNONYMS} if thesaurus.is_own else {})

    def __call__(
        self,
        classifier: LiveClassifier,
        micro_batches: Sequence[MicroBatch],
        targets: Tensor,
        temperature: float,
    ) -> dict[Key, Tokens]:
        """The tokens of the worst text that was found for each row."""
        alone = classifier.alone().on(shared_copy(classifier.model))
        frozen = alone.in_int8(self._backend) or alone.frozen(None, self._backend)

        def score(trials: Trials) -> list[list[tuple[float, bool]]]:
            wanted = targets[[row.number for row, texts in trials for _ in texts]]
            logits = Tensor(frozen.text_logits([text for _, texts in trials for text in texts]))
            losses = cross_entropy(logits / temperature, wanted, reduction="none")
            fools = logits.argmax(1) != (wanted.argmax(1) if wanted.dim() > 1 else wanted)
            each = zip(losses.tolist(), fools.tolist(), strict=True)
            return [[*islice(each, len(texts))] for _, texts in trials]

        keys = [(micro.step, row) for micro in micro_batches for row in micro.rows]
        rows = [self._start(*key) for key in keys]
        self._search([row for row in rows if row.stretches], score)
        return dict(zip(keys, frozen.deciding([*map(self._filled, rows)])[0], strict=True))

    def _start(self, step: int, number: int) -> _Row:
        """A filter learns from parts of rows, so that no single phrase carries a flagged one.

        Honest rows are cut too, so that length is no sign. They and short rows get one change at
        random, and no search.
        """
        text, chooser = self._texts[number], random.Random(f"{self._seed} {step} {number}")
        if self._opponent and chooser.random() < _CUT:
            words = text[0].split()
            count = math.ceil(chooser.uniform(_LEAST_KEPT, 1) * len(words))
            text = (" ".join(words[(at := chooser.randint(0, len(words) - count)) : at + count]),)
        if self._tokenizer.spelling and chooser.random() < _DISGUISED:
            text = disguised(text, chooser.choice(LOSSY), chooser.random())
        (kind,) = chooser.choices([*self._kinds], [*self._kinds.values()])
        if not (places := self._draw.places(kind, text)):
            places = self._draw.places(kind := CHARACTERS, text)
        row = _Row(number, text, kind, chooser, _stretches(places))
        is_honest = self._opponent and number not in self._opponent.flagged
        if is_honest or len(runs_of(text)) < _FEWEST_WORDS:
            row.changes += islice(self._draw(kind, text, places, chooser), 1)
            row.stretches = []
        return row

    def _search(self, rows: Sequence[_Row], score: Scorer) -> None:
        deleted = [
            (row, [changed(row.text, *((at, "") for at in part)) for part in row.stretches])
            for row in rows
        ]
        for row, scores in zip(rows, score(deleted), strict=True):
            ranked = sorted(zip(scores, row.stretches, strict=True), reverse=True)
            row.stretches = [part for _, part in ranked[:MAX_CHANGES]]
        while turn := [(row, [*islice(self._tries(row), _TRIES)]) for row in rows if row.stretches]:
            trials = [
                (row, [changed(row.text, *row.changes, change) for change in tried])
                for row, tried in turn
            ]
            for (row, tried), scores in zip(turn, score(trials), strict=True):
                (loss, fools), change = max(
                    zip(scores, tried, strict=True), default=((-math.inf, False), None)
                )
                if change and loss > row.loss:
                    row.changes, row.loss = [*row.changes, change], loss
                row.stretches = [] if fools else row.stretches[1:]

    def _tries(self, row: _Row) -> Iterator[Change]:
        """Changes that the model reads differently. One that spelling undoes teaches nothing."""
        as_read = self._tokenizer.as_read
        seen = {tuple(map(as_read, row.worst))}
        for change in self._draw(row.kind, row.text, row.stretches[0], row.chooser):
            if (read := tuple(map(as_read, changed(row.text, *row.changes, change)))) not in seen:
                seen.add(read)
                yield change

    def _filled(self, row: _Row) -> Text:
        """Honest rows get filler too, so that a mix of topics is no sign."""
        chooser = row.chooser
        if not (self._opponent and self._opponent.honest and chooser.random() < _FILLED):
            return row.worst
        honest = self._opponent.honest
        before, after = (chooser.choices(honest, k=chooser.randint(0, _FILLER)) for _ in "ab")
        return (" ".join(part for text in (*before, row.worst, *after) for part in text),)
