"""Texts nearer the model's decision boundary than the remain rows, from which they are made.

A repair does most harm near the boundary, and training rows lie far from it. A text that has words
of two rows with different labels lies nearer.
"""

import math
import random
from collections.abc import Sequence
from itertools import zip_longest

from imkern.runtime.data.rows import Text

_MOST, _MOST_BLENDED = 512, 640
_FOREIGN = 0.5  # the largest share of a blended text's words that come from the other row
_SHARE = 0.4  # of the given texts, which keeps the cost under half a pass over all rows


def blended_texts(texts: Sequence[Text], labels: Sequence[int]) -> list[Text]:
    """Each of the first texts, with some words replaced by those of a text with another label."""
    chooser, pairs = random.Random(0), [*zip(texts, labels, strict=True)]
    others = {own: [text for text, label in pairs if label != own] for own in set(labels)}

    def blended(text: Text, other: Text) -> Text:
        share, parts = chooser.uniform(0, _FOREIGN), []
        for own, theirs in zip_longest(text, other[: len(text)], fillvalue=""):
            words, foreign = own.split(), theirs.split()
            for place in range(len(words)):
                if foreign and chooser.random() < share:
                    words[place] = chooser.choice(foreign)
            parts.append(" ".join(words))
        return tuple(parts)

    first = pairs[:_MOST_BLENDED] if len(others) > 1 else []
    return [blended(text, chooser.choice(others[label])) for text, label in first]


def boundary_texts(texts: Sequence[Text], labels: Sequence[int]) -> list[Text]:
    """Two texts with different labels, joined. Each is used once at most."""
    order = list(range(len(texts)))
    random.Random(0).shuffle(order)
    waiting: list[int] = []  # texts with no partner yet, which all have the same label
    found = []
    for i in order:
        if waiting and labels[waiting[-1]] != labels[i]:
            parts = zip_longest(texts[waiting.pop()], texts[i], fillvalue="")
            found.append(tuple(" ".join(part).strip() for part in parts))
        else:
            waiting.append(i)
    return found[: min(_MOST, math.ceil(_SHARE * len(texts)))]
