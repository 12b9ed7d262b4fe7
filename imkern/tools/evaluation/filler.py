"""Filler: other texts, which push a text past the length limit or drown it."""

import random
from collections.abc import Sequence
from itertools import cycle

from imkern.runtime.data.rows import Text
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Choices
from imkern.runtime.predict.heads import Flagged
from imkern.tools.evaluation.queries import Queries, Target

BEFORE, AFTER, AROUND = KINDS = "filler before", "filler after", "filler around"
_DROWNING = 512  # tokens at most, on a side where filler pushes nothing past the limit
_TRIES = 3


def kinds_for(classifier: Classifier) -> Sequence[str]:
    """Unless a class is flagged, only the side on which filler hides the text is tried."""
    if isinstance(classifier.head, Flagged):
        return KINDS
    return [AFTER if classifier.encoder.side == "left" else BEFORE]


class Filler:
    """For each label, it is made of the `pool`'s texts that the model puts furthest from that."""

    def __init__(self, classifier: Classifier, pool: Sequence[Text], seed: int) -> None:
        self._classifier, self._pool, self._seed = classifier, pool, seed
        self._ask, self._made = Queries(classifier), dict[tuple[Choices, int], str]()

    def _make(self, label: Choices, tokens: int) -> str:
        """Like an evader, it takes the best of a few orders, so that the filler itself passes."""
        answers = self._ask.unchanged([Target(text, label) for text in self._pool])
        other = sorted((found for found in answers if found.gap < 0), key=lambda found: found.gap)
        texts = [" ".join(found.text) for found in other[: (len(other) + 1) // 2]]
        encoder = self._classifier.encoder
        special = encoder.tokenizer.added(pair=False)
        sizes = (len(own.ids) - special for own in encoder.tokens([(text,) for text in texts]))
        sized = [(text, size) for text, size in zip(texts, sizes, strict=True) if size]
        chooser, tries = random.Random(self._seed), []
        for _ in range(_TRIES):
            parts, size = [], 0
            for text, own in cycle(chooser.sample(sized, len(sized))):
                parts.append(text)
                if (size := size + own) >= tokens:
                    break
            tries.append((" ".join(parts),))
        return self._ask.lowest([(Target(("",), label), tries)])[0][1].text[0]

    def __call__(self, target: Target, kind: str) -> Text:
        limit, left = self._classifier.max_length, self._classifier.encoder.side == "left"

        def side(hides: bool) -> str:
            key = target.label, limit if hides else min(limit, _DROWNING)
            if key not in self._made:
                self._made[key] = self._make(*key)
            return self._made[key]

        before, after = [side(not left)] * (kind != AFTER), [side(left)] * (kind != BEFORE)
        return tuple(" ".join([*before, part, *after]) for part in target.text)
