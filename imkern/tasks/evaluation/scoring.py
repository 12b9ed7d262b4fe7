"""Scoring models side by side on a stream of rows, in memory that does not grow with it."""

import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from imkern.data.other_heads import MULTI_LABEL, SINGLE_LABEL
from imkern.data.rows import Row, Text
from imkern.models.classifier import Classifier, choices
from imkern.models.heads import Choices, Head
from imkern.statistics import mcnemar, wilson
from imkern.tasks.evaluation.attack import Attack

FORMAT = 1
_WINDOW = 1024  # rows that are sorted into batches together
_ATTACK_WINDOW = 32
_TIMED_ALONE = 9
Item = TypeVar("Item")


class Group(NamedTuple):
    """A line of the report."""

    task: str  # AdvGLUE's, "data" for other rows, or "sample" for the rows that we attack
    kind: str  # "clean", "adversarial" for all of a task's attacks, or one attack's name


class Outcome(NamedTuple):
    """One row under each model."""

    group: Group
    row: Row
    texts: list[Text]
    labels: list[Choices]
    predictions: list[Choices]

    @property
    def right(self) -> tuple[bool, ...]:
        """For each model, whether every decision that has a label is right."""
        return tuple(
            all(label in (None, guess) for label, guess in zip(*pair, strict=True))
            for pair in zip(self.labels, self.predictions, strict=True)
        )


def windows(items: Iterable[Item], size: int = _WINDOW) -> Iterator[list[Item]]:
    stream = iter(items)
    while window := list(islice(stream, size)):
        yield window


def _labels(row: Row, classifiers: Sequence[Classifier]) -> list[Choices]:
    return [one.head.truth(row) for one in classifiers]


def count_rows(rows: Iterable[Row], classifiers: Sequence[Classifier]) -> int:
    """It finds any unknown label before the work starts."""
    return sum(bool(_labels(row, classifiers)) for row in rows)


@dataclass
class _Tally:
    heads: Sequence[Head]
    labels: Counter[Choices] = field(default_factory=Counter)
    patterns: Counter[tuple[bool, ...]] = field(default_factory=Counter)  # which models are right
    shared: Counter[int] = field(default_factory=Counter)  # for each model's F1: things in both
    either: Counter[int] = field(default_factory=Counter)  # and those of truth plus prediction

    def add(self, outcome: Outcome) -> None:
        if self.heads[0].kind in (SINGLE_LABEL, MULTI_LABEL):  # the others have no majority
            self.labels[outcome.labels[0]] += 1
        self.patterns[outcome.right] += 1
        for i, head in enumerate(self.heads):
            if (truth := head.found(labels := outcome.labels[i])) is not None:
                pairs = zip(labels, outcome.predictions[i], strict=True)
                guessed = head.found(tuple(None if a is None else b for a, b in pairs)) or set()
                self.shared[i] += len(truth & guessed)
                self.either[i] += len(truth) + len(guessed)

    def _count(self, right: int, wrong: int | None = None) -> int:
        return sum(
            rows
            for pattern, rows in self.patterns.items()
            if pattern[right] and (wrong is None or not pattern[wrong])
        )

    def summary(self) -> dict[str, Any]:
        rows, models = self.patterns.total(), len(self.heads)
        f1 = [2 * self.shared[i] / count if count else None for i, count in self.either.items()]
        return ({"f1": f1} if f1 else {}) | {
            "rows": rows,
            "majority": max(self.labels.values()) / rows if self.labels else None,
            "accuracy": [self._count(i) / rows for i in range(models)],
            "interval": [wilson(self._count(i), rows) for i in range(models)],
            "paired": [
                {
                    "models": [i, j],
                    "only_right": (only := [self._count(i, j), self._count(j, i)]),
                    "p": mcnemar(*only),
                }
                for i, j in combinations(range(models), 2)
            ],
        }


class Evaluation:
    """Feed it rows with `score`, then `attack` a sample of them, then read `record`."""

    def __init__(
        self,
        classifiers: Sequence[Classifier],
        sample: int = 0,
        seed: int = 0,
        observe: Callable[[Outcome], object] = lambda outcome: None,
    ) -> None:
        self._classifiers, self._observe = classifiers, observe
        heads = [one.head for one in classifiers]
        self._tallies: dict[Group, _Tally] = defaultdict(lambda: _Tally(heads))
        self._sample: list[Row] = []
        self._size, self._chooser, self._seen = sample, random.Random(seed), 0
        self._seconds, self._truncated = [0.0] * len(classifiers), [0] * len(classifiers)
        self._scored = 0
        self._first: list[Text] = []

    def score(self, rows: Iterable[Row], total: int | None = None, *, sample: bool = True) -> None:
        with tqdm(desc="Scoring", total=total, unit="row", leave=False) as bar:
            for window in windows(rows):
                cases = [case for row in window for case in _cases(row)]
                texts = [row.text for _, row in cases]
                self._first = self._first or texts[:_TIMED_ALONE]
                guesses = [self._predict(i, texts) for i in range(len(self._classifiers))]
                self._scored += len(texts)
                for (group, row), *guess in zip(cases, *guesses, strict=True):
                    labels = _labels(row, self._classifiers)
                    self._add(Outcome(group, row, [row.text] * len(guess), labels, guess))
                    if sample and group.kind == "clean":
                        self._consider(row)
                bar.update(len(window))

    def _predict(self, model: int, texts: Sequence[Text]) -> list[Choices]:
        classifier = self._classifiers[model]
        places, truncated = classifier.decisions(texts)
        if not self._scored:
            classifier.alone().decide_each(places[:1])  # a first call may build kernels
        start = time.perf_counter()
        guesses = choices(classifier.decide_each(places), places)
        self._seconds[model] += time.perf_counter() - start
        self._truncated[model] += sum(truncated)
        return guesses

    def _add(self, outcome: Outcome) -> None:
        task, kind = outcome.group
        if task != "sample" and kind != "clean":
            self._tallies[Group(task, "adversarial")].add(outcome)
        self._tallies[outcome.group].add(outcome)
        self._observe(outcome)

    def _consider(self, row: Row) -> None:
        """Reservoir sampling, since files are often sorted by label."""
        self._seen += 1
        if len(self._sample) < self._size:
            self._sample.append(row)
        elif (slot := self._chooser.randrange(self._seen)) < self._size:
            self._sample[slot] = row

    def attack(self, synonyms: Mapping[str, Sequence[str]]) -> None:
        attacks = [Attack(one, synonyms) for one in self._classifiers]
        with tqdm(desc="Attacking", total=len(self._sample), unit="row", leave=False) as bar:
            for rows in windows(self._sample, _ATTACK_WINDOW):
                texts = [row.text for row in rows]
                labels = [_labels(row, self._classifiers) for row in rows]
                found = [
                    attack(texts, [of[i] for of in labels]) for i, attack in enumerate(attacks)
                ]
                for kind in found[0]:
                    group = Group("sample", "clean" if kind == "none" else kind)
                    for n, row in enumerate(rows):
                        worst, guesses = zip(*(of[kind][n] for of in found), strict=True)
                        self._add(Outcome(group, row, list(worst), labels[n], list(guesses)))
                bar.update(len(rows))

    def _alone(self, classifier: Classifier) -> float:
        seconds = []
        for places in classifier.decisions(self._first)[0]:
            start = time.perf_counter()
            classifier.decide_each([places])
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    def record(self, names: Sequence[str]) -> dict[str, Any]:
        tasks = list(dict.fromkeys(group.task for group in self._tallies))
        first = {"clean": 0, "adversarial": 1}
        order = sorted(self._tallies, key=lambda g: (tasks.index(g.task), first.get(g.kind, 2), g))
        return {
            "format": FORMAT,
            "head": self._classifiers[0].head.kind,
            "models": [
                {
                    "name": name,
                    "truncated": self._truncated[i],
                    "batched_s": self._seconds[i] / self._scored,
                    "alone_s": self._alone(self._classifiers[i].alone()),
                }
                for i, name in enumerate(names)
            ],
            "groups": [g._asdict() | self._tallies[g].summary() for g in order],
        }


def _cases(row: Row) -> Iterator[tuple[Group, Row]]:
    """An attacked row is scored as it is, and as it was before the attack."""
    task = row.task or ("data" if row.attack is None else "log")
    if row.original:
        yield Group(task, "clean"), row._replace(text=row.original)
    yield Group(task, row.attack or "clean"), row
