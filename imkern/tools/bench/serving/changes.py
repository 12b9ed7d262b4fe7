"""What fewer bits, or another runtime, change in the answers that a user acts on."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy

from imkern.runtime.data.row import Text
from imkern.runtime.predict.heads import Answer, Head, Labels, Reranker
from imkern.runtime.predict.tagger import ENTITIES, Tagger
from imkern.runtime.predict.vectors import EMBEDDING, Vectors, unit
from imkern.tools.bench.serving.traffic import Traffic

_NEIGHBOURS = 10
_LEAST_TEXTS, _MOST_TEXTS, _MOST_TOKENS = 32, 1000, 2**15  # BERT-base takes seconds for those


class Changes(NamedTuple):
    changed: int
    of: int
    what: str

    @property
    def share(self) -> float:
        return self.changed / max(self.of, 1)


def texts_to_compare(traffic: Traffic) -> list[Text]:
    """They all differ, or a text's nearest neighbours would be its own copies."""
    tokens = dict(zip(traffic.texts, traffic.tokens, strict=True))
    affordable = sum(total <= _MOST_TOKENS for total in accumulate(tokens.values()))
    return [*tokens][: min(max(affordable, _LEAST_TEXTS), _MOST_TEXTS)]


def _neighbours(answers: Sequence[Answer]) -> set[object]:
    """Each text with each of its nearest, by the cosine. Among few texts, fewer count as near."""
    vectors = unit(numpy.array([answer[EMBEDDING] for answer in answers], numpy.float64))
    distances = -vectors @ vectors.T
    numpy.fill_diagonal(distances, numpy.inf)
    nearest = distances.argsort(kind="stable")[:, : min(_NEIGHBOURS, len(answers) // 3)]
    return {(text, other) for text, others in enumerate(nearest.tolist()) for other in others}


def _entities(answers: Sequence[Answer]) -> set[object]:
    return {
        (text, entity["start"], entity["end"], entity["entity_group"])
        for text, answer in enumerate(answers)
        for entity in answer[ENTITIES]
    }


def _orders(answers: Sequence[Answer]) -> numpy.ndarray:
    """For each pair of rows, which has the higher score."""
    scores = numpy.array([answer["score"] for answer in answers])
    first, second = numpy.triu_indices(len(scores), 1)
    signs: numpy.ndarray = numpy.sign(scores[first] - scores[second])
    return signs


def changes(head: Head, before: Sequence[Answer], after: Sequence[Answer]) -> Changes:
    """Between two models' answers to the same texts."""
    if isinstance(head, Vectors):
        old, new = _neighbours(before), _neighbours(after)
        return Changes(len(old - new), len(old), "neighbours")
    if isinstance(head, Tagger):
        old, new = _entities(before), _entities(after)
        return Changes(len(old ^ new), len(old | new), "entities")
    if isinstance(head, Reranker):
        swapped = _orders(before) != _orders(after)
        return Changes(int(swapped.sum()), len(swapped), "orders of scores")
    column = head.column if isinstance(head, Labels) else Labels.column
    pairs = zip(before, after, strict=True)
    return Changes(sum(one[column] != other[column] for one, other in pairs), len(before), "labels")
