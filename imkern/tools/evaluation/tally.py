"""Counting the outcomes of one line of a report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from imkern.runtime.data.other_heads import MULTI_LABEL, RERANKER, SINGLE_LABEL
from imkern.runtime.data.rows import Row, Text
from imkern.runtime.predict.decisions import Choices
from imkern.runtime.predict.heads import Answer, Labels
from imkern.tools.statistics import mcnemar, paired_change, wilson


class Group(NamedTuple):
    """A line of the report."""

    task: str  # an AdvGLUE task, "data" for the user's rows, or a search of imkern's own
    kind: str  # "clean", "adversarial" for all of a task's attacks, or one attack's name


class Outcome(NamedTuple):
    """One row under each model."""

    group: Group
    row: Row
    texts: Sequence[Text]
    labels: Sequence[Choices]
    predictions: Sequence[Choices]
    answers: Sequence[Answer]  # as they are served, of the models that are judged by F1

    @property
    def right(self) -> tuple[bool, ...]:
        """For each model, whether every decision that has a label is right."""
        return tuple(
            all(label in (None, guess) for label, guess in zip(*pair, strict=True))
            for pair in zip(self.labels, self.predictions, strict=True)
        )


def with_text(row: Row, text: Text) -> Row:
    """The row after an attack, which changes its words and not the text that they came from."""
    return row if text == row.text else row._replace(text=text, written=None, bounds=())


def as_written(row: Row) -> Text:
    return (row.written,) if row.written else row.text


def _class_scores(name: str, right: int, true: int, predicted: int) -> dict[str, Any]:
    scores: dict[str, Any] = {"label": name, "rows": true, "predicted": predicted}
    for score, count in ("recall", true), ("precision", predicted):
        scores[score] = right / count if count else None
        scores[f"{score}_interval"] = wilson(right, count) if count else None
    return scores


class Tally:
    """With `by_class`, it also counts which class each decision had and got."""

    def __init__(self, heads: Sequence[Labels], by_class: bool) -> None:
        self._heads, self._by_class = heads, by_class and heads[0].kind != RERANKER
        self._labels = Counter[Choices]()
        self._patterns = Counter[tuple[bool, ...]]()  # which models are right
        # For each model's F1: the entities or labels that it got right, and true plus predicted.
        self._matched, self._totals = Counter[int](), Counter[int]()
        # By model and, for a multi-label one, by label.
        self._confusions: dict[tuple[int, int], Counter[tuple[int, int]]] = defaultdict(Counter)

    def add(self, outcome: Outcome) -> None:
        if self._heads[0].kind in (SINGLE_LABEL, MULTI_LABEL):  # the others have no majority
            self._labels[outcome.labels[0]] += 1
        self._patterns[outcome.right] += 1
        for i, head in enumerate(self._heads):
            pairs = list(zip(outcome.labels[i], outcome.predictions[i], strict=True))
            if head.has_f1:
                row = with_text(outcome.row, outcome.texts[i])
                truth, guessed = head.found(row, outcome.labels[i], outcome.answers[i])
                self._matched[i] += len(truth & guessed)
                self._totals[i] += len(truth) + len(guessed)
            for place, (label, guess) in enumerate(pairs if self._by_class else ()):
                if label is not None and guess is not None:
                    self._confusions[i, place * (head.kind == MULTI_LABEL)][label, guess] += 1

    def _count(self, right: int, wrong: int | None = None) -> int:
        return sum(
            rows
            for pattern, rows in self._patterns.items()
            if pattern[right] and (wrong is None or not pattern[wrong])
        )

    def _classes(self, model: int) -> dict[str, Any]:
        """Each cell of the confusion matrix that is not 0 is a label, a prediction and a count."""
        head, classes, cells = self._heads[model], [], list[list[Any]]()
        several = head.kind == MULTI_LABEL
        for place in range(len(head.classes.names) if several else 1):
            counts, true, predicted = self._confusions[model, place], Counter[int](), Counter[int]()
            for (label, guess), count in sorted(counts.items()):
                true[label], predicted[guess] = true[label] + count, predicted[guess] + count
                cells.append([head.name(place, label), head.name(place, guess), count])
            classes += [
                _class_scores(head.name(place, n), counts[n, n], true[n], predicted[n])
                for n in ([1] if several else range(len(head.names)))
            ]
        return {"classes": classes, "confusion": cells}

    def summary(self) -> dict[str, Any]:
        rows, models = self._patterns.total(), range(len(self._heads))
        f1 = [2 * self._matched[i] / count if count else None for i, count in self._totals.items()]
        optional = {"f1": f1, "by_class": [*map(self._classes, models if self._by_class else ())]}
        return {name: value for name, value in optional.items() if value} | {
            "rows": rows,
            "majority": max(self._labels.values()) / rows if self._labels else None,
            "accuracy": [self._count(i) / rows for i in models],
            "interval": [wilson(self._count(i), rows) for i in models],
            "paired": [
                {
                    "models": [i, j],
                    "only_right": (only := [self._count(i, j), self._count(j, i)]),
                    "p": mcnemar(*only),
                    "change": paired_change(only[0], only[1], rows),
                }
                for i, j in combinations(models, 2)
            ],
        }
