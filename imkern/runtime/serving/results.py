"""From the model's rows to what is said of each text, for many requests at once."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy

from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.heads import Answer, Flagged, Labels, MultiLabel, Reranker
from imkern.runtime.predict.tagger import ENTITIES, Tagger
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.serving.encoding import Tokenized
from imkern.runtime.serving.protocol import RefusalError

Seconds = tuple[float, float, float]  # in tokenization, in the queue and in inference


class Ran(NamedTuple):
    """A request that the model has run."""

    tokenized: Tokenized
    rows: Floats
    seconds: Seconds


class Result(NamedTuple):
    """What is said of one request's texts. A model fills the fields that its kind has."""

    tokens: int
    truncated: list[int]  # indices of the texts that were truncated
    seconds: Seconds
    values: Sequence[Floats] | Floats  # each text's logits or vectors
    answers: Sequence[Answer]  # of a tagger, and among candidate labels
    names: Sequence[str]  # of a classifier's labels
    scores: Sequence[list[float]]  # for each of those
    rankings: Sequence[list[int]]  # their numbers, best first


def results_of(
    model: TextModel, activation: str | None, requests: Sequence[Ran]
) -> tuple[list[Result], list[str]]:
    """Also returns all of the model's own labels that were given."""
    head, texts = model.head, [text for request in requests for text in request.tokenized.texts]
    rows = numpy.concatenate([request.rows for request in requests], dtype=head.dtype)
    if not numpy.isfinite(rows).all():
        raise RefusalError("inference", "The model's outputs are not finite.")
    values: Sequence[Floats] | Floats
    answers, scores, rankings, given = [], [], [], []
    names = head.classes.names if isinstance(head, Labels) else ()
    if head.per_token:
        lengths = [length for request in requests for length in request.tokenized.windows.lengths]
        values = model.joined(texts, numpy.split(rows, [*accumulate(lengths[:-1])]))
        if isinstance(head, Tagger):
            answers = head.answers(texts, values)
            given = [entity["entity_group"] for answer in answers for entity in answer[ENTITIES]]
    elif isinstance(head, Vectors):
        values = head.vectors(rows)
    elif isinstance(head, Labels):
        joins = isinstance(head, Flagged) or len(rows) > len(texts)  # else a text has its one row
        values = logits = numpy.array(model.joined(texts, rows)) if joins else rows
        scores, rankings = head.scores(logits, activation).tolist(), head.ranking(logits).tolist()
        if isinstance(head, MultiLabel):
            given = [name for own in head.choices(texts, [*logits]) for name in head.spelt(own)]
        elif not isinstance(head, Reranker):
            given = [names[ranking[0]] for ranking in rankings]
    else:
        answers = head.answers(texts, values := model.joined(texts, rows))
    found, start = [], 0
    for (own_texts, windows, truncated, _), _, seconds in requests:
        own = slice(start, start := start + len(own_texts))
        said = values[own], answers[own], names, scores[own], rankings[own]
        found.append(Result(windows.tokens, truncated, seconds, *said))
    return found, given
