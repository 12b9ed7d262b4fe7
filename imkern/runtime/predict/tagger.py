"""A tagger's head. It reads all of a text, however long."""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy

from imkern.runtime.data import other_heads
from imkern.runtime.data.row import Row, Text
from imkern.runtime.predict.decisions import Choices, Decision, Floats
from imkern.runtime.predict.encoder import Encoded, Encoder, Layout
from imkern.runtime.predict.entities import entities_of, spans_of
from imkern.runtime.predict.heads import Answer, Found, Labels

ENTITIES = "entities"


def _layout(encoded: Encoded) -> Layout:
    assert encoded.layout
    return encoded.layout


def _word_starts(text: Text) -> list[int]:
    """Where each word between spaces starts, and where one more would."""
    return [*accumulate((len(word) + 1 for word in other_heads.words(text)), initial=0)]


def _first_tokens(encoded: Encoded) -> list[int | None]:
    """Of each word between spaces, if it has any. Words that spelling has joined share a token."""
    starts, first = _word_starts(encoded.text), dict[int, int]()
    for position, (start, end) in enumerate(_layout(encoded).pieces.spans):
        if visible := encoded.text[0][start:end].lstrip():
            for place in range(bisect(starts, end - len(visible)) - 1, bisect(starts, end - 1)):
                first.setdefault(place, position)
    return [first.get(place) for place in range(len(starts) - 1)]


class Tagger(Labels):
    """Each word between spaces is a decision, and has the tag of its first token.

    Entities are made of the tokenizer's own words, which punctuation also divides.
    """

    kind, unit, column = other_heads.TAGGER, "words", other_heads.TAGS[0]
    per_token = has_f1 = True

    def encode(self, encoder: Encoder, texts: Sequence[Text]) -> list[Encoded]:
        return encoder.laid_out(texts)

    def join(self, encoded: Encoded, outputs: Sequence[Floats]) -> Floats:
        """[tokens, tags], for the whole text."""
        _, windows, positions = _layout(encoded)
        return numpy.stack(outputs)[windows, positions]

    def choices(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Choices]:
        return [
            _at(logits.argmax(1).tolist(), _first_tokens(text))
            for text, logits in zip(encoded, values, strict=True)
        ]

    def answers(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Answer]:
        return [*map(self._answer, encoded, values)]

    def _answer(self, encoded: Encoded, logits: Floats) -> Answer:
        tags = [self.names[best] for best in logits.argmax(1).tolist()]
        chances, words = self.scores(logits).max(1).tolist(), _layout(encoded).pieces.words
        between_spaces, own = _first_tokens(encoded), [word.position for word in words]
        return {
            self.column: [*_at(tags, between_spaces)],
            "confidence": [*_at(chances, between_spaces)],
            ENTITIES: entities_of(encoded.text[0], words, _at(tags, own), _at(chances, own)),
        }

    def places(self, text: Text) -> int:
        return len(other_heads.words(text))

    def decisions(self, encoded: Encoded) -> list[Decision | None]:
        _, windows, positions = _layout(encoded)
        return [
            None
            if token is None
            else Decision((encoded.windows[windows[token]],), int(positions[token]))
            for token in _first_tokens(encoded)
        ]

    def truth(self, row: Row) -> Choices:
        tags = row.labels or [None] * self.places(row.text)
        return tuple(tag and self.classes.index(tag, row.where) for tag in tags)

    def where(self, row: Row, place: int) -> str:
        return f"{row.where}, word {place + 1}"

    def spelt(self, choices: Choices) -> Any:
        return [None if tag is None else self.names[tag] for tag in choices]

    def found(self, row: Row, truth: Choices, answer: Answer) -> tuple[Found, Found]:
        """Entities, as characters and a type. One that starts in an untagged word is left out."""
        bounds = row.bounds or [(start, end - 1) for start, end in pairwise(_word_starts(row.text))]
        starts, spans = [start for start, _ in bounds], spans_of(self.spelt(truth))
        return {(starts[first], bounds[last][1], kind) for first, last, kind in spans}, {
            (entity["start"], entity["end"], entity["entity_group"])
            for entity in answer[ENTITIES]
            if truth[bisect(starts, entity["start"]) - 1] is not None
        }


def _at(values: Sequence[Any], positions: Sequence[int | None]) -> tuple[Any, ...]:
    return tuple(None if position is None else values[position] for position in positions)
