"""Spliced texts, on which training keeps the original model's answers.

A text that starts as one row and ends as another lies nearer the decision boundary than training
rows do. Matching the original model on such texts keeps that boundary from drifting.
"""

import math
import random
from collections.abc import Sequence

from imkern.runtime.data.rows import Text

WEIGHT = 3  # an anchor's loss counts this many times as much as a row's
_ROWS_PER_ANCHOR = 2


def anchors(texts: Sequence[Text], seed: int) -> list[Text]:
    chooser = random.Random(seed)
    return [_spliced(texts, chooser) for _ in range(len(texts) // _ROWS_PER_ANCHOR)]


def _spliced(texts: Sequence[Text], chooser: random.Random) -> Text:
    """Both sides of a pair are cut at the same shares of their words."""
    first, second = chooser.choices(texts, k=2)
    end, start = chooser.uniform(0.5, 1), chooser.uniform(0, 0.5)
    sides = zip(map(str.split, first), map(str.split, second), strict=False)
    return tuple(
        " ".join(head[: math.ceil(end * len(head))] + tail[int(start * len(tail)) :])
        for head, tail in sides
    )
