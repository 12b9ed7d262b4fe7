"""A greedy attack on the model at hand, by synonyms or by typos.

It uses only the model's outputs. A gradient would flatter a model whose gradients are noisy, as
those of an unconverged inner loop are.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

import torch

from imkern.data.rows import Text
from imkern.data.variants import KEYBOARD, WORD
from imkern.models.classifier import Classifier, by_text, choices, gaps
from imkern.models.heads import Choices

MAX_CHANGES = 3  # words of a row
_CANDIDATES = 3  # for each word
_PROBES = 48  # words of a long row whose importance is measured
_NEIGHBOURS = {key: row[i - 1 if i else 1] for row in KEYBOARD for i, key in enumerate(row)}

Place = tuple[int, int]  # which text of a pair, and which of its pieces
Changes = Mapping[Place, str]


def typos(word: str) -> list[str]:
    """One letter swapped with the next, left out or mistyped. The first and the last stay."""
    if len(word) < 4:
        return []
    inner = range(1, len(word) - 1)
    kinds = [
        [word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in inner[:-1]],
        [word[:i] + word[i + 1 :] for i in inner],
        [word[:i] + _NEIGHBOURS.get(word[i], word[i]) + word[i + 1 :] for i in inner],
    ]
    chooser = random.Random(word)
    return [typo for kind in kinds if (typo := chooser.choice(kind)) != word]


class _Target:
    def __init__(self, text: Text, label: Choices) -> None:
        self.label, self._pieces = label, [WORD.split(part) for part in text]
        self.words = {
            (part, i): pieces[i]
            for part, pieces in enumerate(self._pieces)
            for i in range(1, len(pieces), 2)
        }

    def changed(self, changes: Changes) -> Text:
        return tuple(
            "".join(changes.get((part, i), piece) for i, piece in enumerate(pieces))
            for part, pieces in enumerate(self._pieces)
        )


class Attack:
    def __init__(self, classifier: Classifier, synonyms: Mapping[str, Sequence[str]]) -> None:
        def substitutes(word: str) -> list[str]:
            found = synonyms.get(word.lower(), ())[:_CANDIDATES]
            return [other.capitalize() if word[0].isupper() else other for other in found]

        self._classifier = classifier
        self._kinds: dict[str, Callable[[str], list[str]]] = {
            "synonyms": substitutes,
            "typos": typos,
        }

    def __call__(
        self, texts: Sequence[Text], labels: Sequence[Choices]
    ) -> dict[str, list[tuple[Text, Choices]]]:
        """For "none" and each kind, each row's worst text that was found, and its prediction."""
        targets = [_Target(text, label) for text, label in zip(texts, labels, strict=True)]
        start = self._try([(target, [{}]) for target in targets])
        places = self._by_importance(targets, [gap[0] > 0 for gap, _ in start])
        results = {
            "none": [(text, guess[0]) for text, (_, guess) in zip(texts, start, strict=True)]
        }
        for kind, candidates in self._kinds.items():
            states: list[tuple[Changes, float, Choices]] = [({}, g[0], p[0]) for g, p in start]
            queues = [
                [(place, words) for place in order if (words := candidates(target.words[place]))]
                for target, order in zip(targets, places, strict=True)
            ]
            for turn in range(MAX_CHANGES):
                trials: list[list[Changes]] = [
                    [{**changes, queue[turn][0]: word} for word in queue[turn][1]]
                    if gap > 0 and turn < len(queue)
                    else []
                    for (changes, gap, _), queue in zip(states, queues, strict=True)
                ]
                outcomes = self._try(list(zip(targets, trials, strict=True)))
                states = [
                    min([state, *zip(tried, *outcome, strict=True)], key=lambda state: state[1])
                    for state, tried, outcome in zip(states, trials, outcomes, strict=True)
                ]
            results[kind] = [
                (target.changed(changes), guess)
                for target, (changes, _, guess) in zip(targets, states, strict=True)
            ]
        return results

    def _by_importance(self, targets: Sequence[_Target], right: list[bool]) -> list[list[Place]]:
        """Each row's words, the one whose loss lowers the gap most first."""
        probes = []
        for target, wanted in zip(targets, right, strict=True):
            usable = [
                place
                for place, word in target.words.items()
                if wanted and any(candidates(word) for candidates in self._kinds.values())
            ]
            probes.append(random.Random(0).sample(usable, min(len(usable), _PROBES)))
        outcomes = self._try(
            [(t, [{p: ""} for p in places]) for t, places in zip(targets, probes, strict=True)]
        )
        return [
            [place for _, place in sorted(zip(gap, places, strict=True))]
            for (gap, _), places in zip(outcomes, probes, strict=True)
        ]

    def _try(
        self, trials: Sequence[tuple[_Target, Sequence[Changes]]]
    ) -> list[tuple[list[float], list[Choices]]]:
        """For each row's changes, the least gap among their decisions, and their predictions."""
        texts = [target.changed(changes) for target, tried in trials for changes in tried]
        truth = [label for t, tried in trials for _ in tried for label in t.label]
        places = self._classifier.decisions(texts)[0]
        logits = self._classifier.decide_each(places)
        found = gaps(logits, torch.tensor([label or 0 for label in truth], dtype=torch.int64))
        found[torch.tensor([label is None for label in truth], dtype=torch.bool)] = torch.inf
        least = map(min, by_text(found.nan_to_num(torch.inf), places))
        guesses = iter(choices(logits, places))
        return [
            (list(islice(least, len(tried))), list(islice(guesses, len(tried))))
            for _, tried in trials
        ]
