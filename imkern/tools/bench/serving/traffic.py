"""The texts that are timed, and the batches in which they come."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from imkern.runtime.data.row import Text
from imkern.runtime.predict.heads import Answer
from imkern.runtime.predict.text_model import TextModel

MOST_TEXTS = 4096
"""Of a file, drawn from all of it. No batch is larger."""


def answers(model: TextModel, texts: Sequence[Text]) -> list[Answer]:
    """All that is timed: spelling, tokens, the model and its head."""
    return [answer for group in model.groups(texts) for answer in model.answers(group)]


@dataclass(frozen=True)
class Traffic:
    texts: list[Text]  # in a random order
    tokens: list[int]  # of each text, over all its windows
    truncated: int

    @classmethod
    def drawn(cls, texts: Iterable[Text], model: TextModel) -> Self:
        """The same texts always give the same draw."""
        draw = random.Random(0).random
        sample = heapq.nsmallest(MOST_TEXTS, texts, key=lambda text: draw())
        tokens, truncated = [], 0
        for group in model.groups(sample):
            for encoded in model.encode(group):
                tokens.append(sum(len(window.ids) for window in encoded.windows))
                truncated += encoded.truncated
        return cls(sample, tokens, truncated)

    @property
    def shortest(self) -> Text:
        return self.texts[self.tokens.index(min(self.tokens))]

    def batches(self, size: int) -> Iterator[tuple[list[Text], int]]:
        """Batches without end, each with its count of tokens. Every call gives the same ones.

        No batch has one row twice, since a model answers equal texts only once.
        """
        order, shuffler = [*range(len(self.texts))], random.Random(0)
        while True:
            for start in range(0, len(order) - size + 1, size):
                chosen = order[start : start + size]
                yield [self.texts[i] for i in chosen], sum(self.tokens[i] for i in chosen)
            shuffler.shuffle(order)
