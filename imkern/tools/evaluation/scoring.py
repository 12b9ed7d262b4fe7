"""Scoring models side by side on a stream of rows, in memory that does not grow with it."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product, zip_longest
from typing import Any, Generic, TypeVar

from imkern.runtime.data.row import in_groups
from imkern.runtime.data.rows import Row, Text
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Choices
from imkern.runtime.predict.heads import Answer
from imkern.runtime.progress import progress_bar
from imkern.tools.evaluation import certify
from imkern.tools.evaluation.attack import KINDS, SEARCHES, Attack, Threat
from imkern.tools.evaluation.characters import worst_single_edit
from imkern.tools.evaluation.queries import Attempt
from imkern.tools.evaluation.tally import Group, Outcome, Tally, as_written, with_text

FORMAT = 1
_ATTACK_WINDOW = 32
_TIMED_ALONE = 9
_EXAMPLES = 2  # successful attacks of each kind on each model
_ATTACKED_HERE = ("sample", "certified", "searched")
_POOL = 200  # texts that filler is made from
Item = TypeVar("Item")


def _labels(row: Row, classifiers: Sequence[Classifier]) -> list[Choices]:
    return [classifier.head.truth(row) for classifier in classifiers]


def count_rows(rows: Iterable[Row], classifiers: Sequence[Classifier]) -> int:
    """Counts the rows, and raises for an unknown label before any work starts."""
    return sum(bool(_labels(row, classifiers)) for row in rows)


class _Reservoir(Generic[Item]):
    """A uniform sample of a stream, since files are often sorted by label."""

    def __init__(self, size: int, seed: int) -> None:
        self.items: list[Item] = []
        self._size, self._chooser, self._seen = size, random.Random(seed), 0

    def consider(self, item: Item) -> None:
        self._seen += 1
        if len(self.items) < self._size:
            self.items.append(item)
        elif (slot := self._chooser.randrange(self._seen)) < self._size:
            self.items[slot] = item

    def drawn(self, count: int | None) -> list[Item]:
        """`count` items. They are drawn, since the sample may still be in the stream's order."""
        if count is None or count >= len(self.items):
            return self.items
        return random.Random(0).sample(self.items, count)


class Evaluation:
    """Feed it rows with `score`, then `attack` or `certify` a sample, then read `record`.

    With `flagged`, the sample has only rows of that class of the first model. `observe` sees each
    outcome but those of disguises and filler, which make poor rows for a repair.
    """

    def __init__(
        self,
        classifiers: Sequence[Classifier],
        sample: int = 0,
        seed: int = 0,
        observe: Callable[[Outcome], object] = lambda outcome: None,
        flagged: int | None = None,
    ) -> None:
        self._classifiers, self._observe, self._flagged = classifiers, observe, flagged
        self._tallies: dict[Group, Tally] = {}
        self._sample, self._pool = _Reservoir[Row](sample, seed), _Reservoir[Text](_POOL, seed)
        self._seconds, self._truncated = [0.0] * len(classifiers), [0] * len(classifiers)
        self._scored = 0
        self._first: list[Text] = []
        self._threat: Threat | None = None
        self._examples: dict[tuple[int, str], list[dict[str, Any]]] = defaultdict(list)

    def score(self, rows: Iterable[Row], total: int | None = None, *, sample: bool = True) -> None:
        with progress_bar("Scoring", total) as bar:
            for window in in_groups(rows):
                cases = [case for row in window for case in _cases(row)]
                scored = [row for _, row in cases]
                self._first = self._first or [row.text for row in scored[:_TIMED_ALONE]]
                found = [self._predict(i, scored) for i in range(len(self._classifiers))]
                self._scored += len(scored)
                for (group, row), *each in zip(cases, *found, strict=True):
                    labels = _labels(row, self._classifiers)
                    guesses, answers = zip(*each, strict=True)
                    self._add(Outcome(group, row, [row.text] * len(each), labels, guesses, answers))
                    if sample and group.kind == "clean":
                        self.fill_with([row.text])
                        if self._flagged is None or labels[0] == (self._flagged,):
                            self._sample.consider(row)
                bar.update(len(window))

    def _predict(self, model: int, rows: Sequence[Row]) -> list[tuple[Choices, Answer]]:
        classifier, head = self._classifiers[model], self._classifiers[model].head
        if not self._scored:  # a first call may build kernels
            classifier.alone().choices([rows[0].text])
        start, count = time.perf_counter(), len(rows)
        # A tagger's row also runs as it was written. Where its tokens are the same, that is free.
        written = [as_written(row) for row in rows if head.per_token]
        encoded = classifier.encode([*(row.text for row in rows), *written])
        values = classifier.values(encoded)
        self._seconds[model] += time.perf_counter() - start
        self._truncated[model] += sum(text.truncated for text in encoded[:count])
        answers = head.answers(encoded[-count:], values[-count:]) if head.has_f1 else [{}] * count
        return [*zip(head.choices(encoded[:count], values[:count]), answers, strict=True)]

    def fill_with(self, texts: Iterable[Text]) -> None:
        """Offers texts for an attack's filler, as `score` does with those of its rows."""
        for text in texts:
            self._pool.consider(text)

    def _add(self, outcome: Outcome) -> None:
        task, kind = outcome.group
        given = task not in _ATTACKED_HERE
        for group in (*[Group(task, "adversarial")] * (given and kind != "clean"), outcome.group):
            if group not in self._tallies:
                heads = [classifier.head for classifier in self._classifiers]
                self._tallies[group] = Tally(heads, by_class=given and kind == "clean")
            self._tallies[group].add(outcome)
        if task != "sample" or kind in ("clean", *SEARCHES):
            self._observe(outcome)

    def attack(
        self, threat: Threat, count: int | None = None, rankers: Sequence[Classifier | None] = ()
    ) -> None:
        """Attacks `count` rows of the sample, or all. `rankers` has one for each model."""
        self._threat = threat
        pairs = zip_longest(self._classifiers, rankers)
        attacks = [Attack(model, threat, ranker, self._pool.items) for model, ranker in pairs]
        self._change("sample", self._sample.drawn(count), attacks, "Attacking", _ATTACK_WINDOW)

    def certify(self, count: int | None = None) -> None:
        for task, search in ("certified", certify.certify), ("searched", worst_single_edit):
            searches = [partial(search, classifier) for classifier in self._classifiers]
            self._change(task, self._sample.drawn(count), searches, "Trying every edit", 1)

    def _change(
        self,
        task: str,
        sample: Sequence[Row],
        searches: Sequence[Callable[[list[Text], list[Choices]], dict[str, list[Attempt]]]],
        doing: str,
        window: int,
    ) -> None:
        with progress_bar(doing, len(sample)) as bar:
            for rows in in_groups(sample, window):
                texts = [row.text for row in rows]
                labels = [_labels(row, self._classifiers) for row in rows]
                found = [run(texts, [of[i] for of in labels]) for i, run in enumerate(searches)]
                kinds = [kind for kind in found[0] if all(kind in of for of in found)]
                for kind, (n, row) in product(kinds, enumerate(rows)):
                    worst, _, guesses = zip(*(of[kind][n] for of in found), strict=True)
                    answers = [
                        model.answers([as_written(with_text(row, text))])[0]
                        if model.head.has_f1
                        else {}
                        for model, text in zip(self._classifiers, worst, strict=True)
                    ]
                    self._add(Outcome(Group(task, kind), row, worst, labels[n], guesses, answers))
                    for model, of in enumerate(found):
                        self._note(model, kind, of["clean"][n], of[kind][n])
                bar.update(len(rows))

    def _note(self, model: int, kind: str, before: Attempt, after: Attempt) -> None:
        shown = kind in SEARCHES or kind not in KINDS
        if shown and before.gap > 0 >= after.gap and len(self._examples[model, kind]) < _EXAMPLES:
            spelt = self._classifiers[model].head.spelt
            self._examples[model, kind].append(
                {"model": model, "kind": kind, "text": before.text, "changed": after.text}
                | {"label": spelt(before.prediction), "prediction": spelt(after.prediction)}
            )

    def _alone(self, classifier: Classifier) -> float:
        seconds = []
        for text in self._first:
            start = time.perf_counter()
            classifier.choices([text])
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    def record(self, names: Sequence[str]) -> dict[str, Any]:
        tasks = list(dict.fromkeys(group.task for group in self._tallies))
        first = {kind: n for n, kind in enumerate(("clean", "adversarial", *KINDS))}
        order = sorted(
            self._tallies, key=lambda g: (tasks.index(g.task), first.get(g.kind, len(first)), g)
        )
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
            "attack": self._threat and self._threat.record(),
            "examples": [shown for key in sorted(self._examples) for shown in self._examples[key]],
        }


def _cases(row: Row) -> Iterator[tuple[Group, Row]]:
    """An attacked row is scored as it is, and as it was before the attack."""
    task = row.task or ("data" if row.attack is None else "log")
    if row.original:
        yield Group(task, "clean"), row._replace(text=row.original)
    yield Group(task, row.attack or "clean"), row
