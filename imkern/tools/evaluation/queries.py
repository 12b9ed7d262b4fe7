"""Asking a model about changed texts, and finding the words that matter most to it."""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy

from imkern.runtime.data.rows import Text
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Choices, Decision, Floats, choices, gaps
from imkern.runtime.text.edits import Place, changed, words_of


class Attempt(NamedTuple):
    text: Text
    gap: float  # the smallest gap among the text's decisions that have a label
    prediction: Choices


def worst_of(attempts: Iterable[Attempt]) -> Attempt:
    return min(attempts, key=lambda attempt: attempt.gap)


class Target:
    """A labelled text that is attacked."""

    def __init__(
        self, text: Text, label: Choices, find: Callable[[Text], dict[Place, str]] = words_of
    ) -> None:
        self.text, self.label, self.words = text, label, find(text)

    def changed(self, changes: Mapping[Place, str]) -> Text:
        return changed(self.text, *changes.items())


class Queries:
    """Remembers the logits by tokens, since spelling correction makes many texts the same."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier, self.reads_as_written = classifier, classifier.reads_as_written
        self._places: dict[Text, list[Decision | None]] = {}
        unseen = numpy.full(len(classifier.head.names), math.nan)
        self._logits: dict[Decision | None, Floats] = {None: unseen}

    def __call__(self, trials: Sequence[tuple[Target, Sequence[Text]]]) -> list[list[Attempt]]:
        """For each target, the answers to its texts."""
        texts = [text for _, tried in trials for text in tried]
        if not texts:
            return [[] for _ in trials]
        fresh = [text for text in dict.fromkeys(texts) if text not in self._places]
        self._places.update(zip(fresh, self._classifier.decisions(fresh)[0], strict=True))
        places = [self._places[text] for text in texts]
        flat = [decision for text in places for decision in text]
        new = [choice for choice in dict.fromkeys(flat) if choice and choice not in self._logits]
        self._logits.update(zip(new, self._classifier.decide(new), strict=True))
        logits = numpy.stack([self._logits[decision] for decision in flat])
        truth = [label for target, tried in trials for _ in tried for label in target.label]
        found = gaps(logits, numpy.array([label or 0 for label in truth]))
        found[numpy.isnan(found) | [label is None for label in truth]] = math.inf
        each = iter(found.tolist())
        least = [min(islice(each, len(text))) for text in places]
        answers = map(Attempt, texts, least, choices(logits, places))
        return [list(islice(answers, len(tried))) for _, tried in trials]

    def lowest(
        self, trials: Sequence[tuple[Target, Sequence[Text]]], ranker: "Queries | None" = None
    ) -> list[tuple[int, Attempt]]:
        """For each target, which text `ranker` gives the lowest gap, and this model's answer."""
        gaps_of = ([attempt.gap for attempt in found] for found in (ranker or self)(trials))
        best = [each.index(min(each)) for each in gaps_of]
        answers = self([(t, [texts[n]]) for (t, texts), n in zip(trials, best, strict=True)])
        return [(n, answer) for n, (answer,) in zip(best, answers, strict=True)]

    def as_read(self, text: Text) -> Text:
        return tuple(map(self._classifier.encoder.tokenizer.as_read, text))

    def fits(self, target: Target, text: Text) -> bool:
        """Whether the target's labels serve for this text. A tagger needs as many words."""
        return self._classifier.head.places(text) == len(target.label)

    def unchanged(self, targets: Sequence[Target]) -> list[Attempt]:
        return [answer for (answer,) in self([(target, [target.text]) for target in targets])]

    def by_importance(self, targets: Sequence[Target], most: int) -> list[list[Place]]:
        """Up to `most` words of each target, ordered by how far deleting each lowers the gap."""
        probes = [random.Random(0).sample([*t.words], min(len(t.words), most)) for t in targets]
        pairs = list(zip(targets, probes, strict=True))
        answers = self([(t, [t.changed({p: ""}) for p in places]) for t, places in pairs])
        return [
            [place for _, place in sorted(zip((a.gap for a in found), places, strict=True))]
            for found, places in zip(answers, probes, strict=True)
        ]
