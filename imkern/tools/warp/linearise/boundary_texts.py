"""Texts near the model's decision boundary, made from the remain rows.

A repair does most harm near the boundary, and remain rows mostly lie far from it. Two rows with
different labels, joined into one text, lie nearer. They only shape the metric, and need no label.
"""

import math
import random
from collections.abc import Sequence
from itertools import zip_longest

from imkern.runtime.data.rows import Text

_MOST = 512
_SHARE = 0.4  # of the given texts, which keeps the cost under half a pass over all rows


def boundary_texts(texts: Sequence[Text], labels: Sequence[int]) -> list[Text]:
    """Each text is used once at most."""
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
