"""How each kind of model reads a text, and how its outputs become answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy

from imkern.runtime.data import other_heads
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.labels import Classes
from imkern.runtime.data.row import Row, Text
from imkern.runtime.predict import flag as flags
from imkern.runtime.predict.decisions import Choices, Decision, Floats, Values, constant, gaps
from imkern.runtime.predict.encoder import Encoded, Encoder, Indices
from imkern.runtime.predict.flag import Flag

Answer = dict[str, Any]  # as JSON has it
Found = set[object]  # what F1 counts in a text: its labels or its entities


def softmax(logits: Floats) -> Floats:
    chances: Floats = numpy.exp(logits - logits.max(-1, keepdims=True))
    chances /= chances.sum(-1, keepdims=True)
    return chances


def sigmoid(logits: Floats) -> Floats:
    chances: Floats = numpy.exp(-numpy.logaddexp(0, -logits))
    return chances


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "none": numpy.asarray,
    "sigmoid": sigmoid,
    "softmax": softmax,
    "tanh": numpy.tanh,
}


class Head(ABC):
    """A text becomes windows of tokens, the model gives outputs for each, and those are joined."""

    kind = other_heads.SINGLE_LABEL  # how its rows are read from a file
    per_token = False  # whether the model gives outputs for each token of a window
    inputs_per_text = 1  # sequences that any text takes, however short
    dtype: type[numpy.floating] = numpy.float64  # in which it computes

    def reading(self, columns: Columns | None) -> Columns:
        """Returns the columns, set to read this kind of row."""
        return replace(columns or Columns(), head=self.kind)

    def fields(self, text: Text) -> Answer:
        """The text, as an answer repeats it."""
        return other_heads.fields_of(self.kind, text)

    def encode(self, encoder: Encoder, texts: Sequence[Text]) -> list[Encoded]:
        return encoder.cut(texts)

    def join(self, encoded: Encoded, outputs: Sequence[Floats]) -> Floats:
        """One text's logits or vector, from the outputs of its windows."""
        return outputs[0]

    @abstractmethod
    def answers(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Answer]:
        """What is said of each text, from what `join` gave."""


class Labels(Head):
    """One label for each text. The other kinds of classifier override what differs."""

    unit = "rows"  # what its decisions are called
    column = "label"  # in the files that imkern writes
    sides = 1  # sequences that a decision reads
    activation = "softmax"  # which turns its outputs into scores
    has_f1 = False  # whether a text has several labels or entities, which `found` lists

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        self.names: Sequence[str] = classes.names  # what a decision chooses from
        self.offsets = [0.0] * len(classes.names)  # taken off the outputs before they are ranked

    def reading(self, columns: Columns | None) -> Columns:
        return replace(super().reading(columns), outputs=tuple(self.classes.names))

    def inputs(self, text: Text) -> list[Text]:
        """What is tokenized for each side."""
        return [text]

    def encode(self, encoder: Encoder, texts: Sequence[Text]) -> list[Encoded]:
        return encoder.cut(texts, self.inputs)

    def scores(self, logits: Floats, activation: str | None = None) -> Floats:
        return ACTIVATIONS[activation or self.activation](logits)

    def ranking(self, logits: Floats) -> Indices:
        """The labels, best first. The first is the chosen one, even if a threshold chooses."""
        return numpy.argsort(numpy.asarray(self.offsets) - logits, kind="stable")

    def choices(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Choices]:
        return [(best,) for best in self.ranking(numpy.stack(values))[:, 0].tolist()]

    def answers(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Answer]:
        chances = self.scores(numpy.stack(values))
        return [
            {self.column: self.spelt(chosen), "confidence": float(own[chosen[0]])}
            for chosen, own in zip(self.choices(encoded, values), chances, strict=True)
        ]

    def places(self, text: Text) -> int:
        """How many decisions a text has."""
        return 1

    def decisions(self, encoded: Encoded) -> list[Decision | None]:
        """One for each place, or None for a place that the model does not see."""
        places = range(self.places(encoded.text))
        return [Decision(encoded.windows, place, encoded.written) for place in places]

    def logits(self, outputs: Values, spots: Indices) -> Values:
        """[decisions, classes], from [decisions, sides, outputs] and each decision's spot."""
        return outputs[:, 0] - constant(self.offsets, outputs)

    def slopes(self, weight: Floats, spots: Indices, labels: Indices) -> Floats:
        """[decisions, rivals]: the most that a gap moves, as the last Linear's inputs move by 1."""
        distinct, places = numpy.unique(labels, return_inverse=True)
        each = [numpy.linalg.norm(weight - weight[label], axis=1) for label in distinct]
        return numpy.reshape(each, (-1, len(weight)))[places]

    def truth(self, row: Row) -> Choices:
        return (row.label and self.classes.index(row.label, row.where),)

    def where(self, row: Row, place: int) -> str:
        return row.where

    def name(self, place: int, label: int) -> str:
        return self.names[label]

    def spelt(self, choices: Choices) -> Any:
        """A text's label or labels, as a file would hold them."""
        return self.names[choices[0] or 0]

    def found(self, row: Row, truth: Choices, answer: Answer) -> tuple[Found, Found]:
        """What is true of a row, and what the answer for its text as it was written says."""
        return {*self.spelt(truth)}, set() if None in truth else {*answer[self.column]}


class Thresholded(Labels):
    """One label is chosen when its logit passes every other by `threshold`.

    Of two labels, that is when the log-odds of its probability do.
    """

    def __init__(self, classes: Classes, label: str, threshold: float) -> None:
        super().__init__(classes)
        self.index, self.threshold = classes.names.index(label), threshold
        self.offsets[self.index] = threshold


def _both(read: Encoded, written: Encoded) -> Encoded:
    if read.windows == written.windows:
        return read
    windows, truncated = read.windows + written.windows, read.truncated or written.truncated
    return Encoded(read.text, windows, truncated, written=len(written.windows))


class Flagged(Thresholded):
    """A filter's head. The window in which its label leads most gives a long text's logits."""

    def __init__(self, classes: Classes, flag: Flag, threshold: float) -> None:
        super().__init__(classes, flag.label, threshold)
        self.flag = flag

    @property
    def chance(self) -> float:
        """The threshold, as a config has it."""
        return float(sigmoid(numpy.array(self.threshold).clip(-30, 30)))

    def encode(self, encoder: Encoder, texts: Sequence[Text]) -> list[Encoded]:
        """An evader could steer a spelling, so a text that it changes is also read as written."""
        read = self._windows(encoder, texts)
        if not (self.flag.as_written and encoder.tokenizer.spelling):
            return read
        return [*map(_both, read, self._windows(encoder.uncorrected, texts))]

    def _windows(self, encoder: Encoder, texts: Sequence[Text]) -> list[Encoded]:
        return encoder.windows(texts, self.flag.window) if self.flag.window else encoder.cut(texts)

    def leads(self, logits: Values) -> Values:
        """For each row, the flagged label's logit less the largest other."""
        return gaps(logits, numpy.full(len(logits), self.index))

    def corrected(self, windows: Values, written: int) -> Values:
        """One text's [windows, classes], each less the correction for its own reading's length."""
        counts, corrections = (len(windows) - written, written), numpy.zeros(windows.shape)
        each = [self.flag.correction(max(count, 1)) for count in counts]
        corrections[:, self.index] = numpy.repeat(each, counts)
        return windows - constant(corrections, windows)

    def highest(self, windows: Values, written: int = 0) -> Values:
        """One text's logits, from [windows, classes], of which the last are as it was `written`."""
        corrected = self.corrected(windows, written)
        logits: Values = corrected[int(self.leads(corrected).argmax())]
        return logits

    def join(self, encoded: Encoded, outputs: Sequence[Floats]) -> Floats:
        return self.highest(numpy.stack(outputs), encoded.written)

    def settings(self) -> dict[str, object]:
        """What a model's config keeps of it."""
        return {"thresholds": {self.flag.label: self.chance}, flags.KEY: self.flag.record()}


class MultiLabel(Labels):
    """Each label's logit against its threshold, which is given as log-odds."""

    kind, unit, activation, has_f1 = other_heads.MULTI_LABEL, "labels", "sigmoid", True

    def __init__(self, classes: Classes, thresholds: Mapping[str, float]) -> None:
        super().__init__(classes)
        self.names = "absent", "present"
        self.thresholds = numpy.array([thresholds.get(name, 0.0) for name in classes.names])

    def choices(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Choices]:
        return [*map(tuple, (numpy.stack(values) > self.thresholds).astype(int).tolist())]

    def answers(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Answer]:
        """A label's confidence is its own probability, whatever its threshold."""
        chances, names = self.scores(numpy.stack(values)).tolist(), self.classes.names
        return [
            {self.column: self.spelt(chosen), "confidence": dict(zip(names, own, strict=True))}
            for chosen, own in zip(self.choices(encoded, values), chances, strict=True)
        ]

    def places(self, text: Text) -> int:
        return len(self.classes.names)

    def logits(self, outputs: Values, spots: Indices) -> Values:
        found = constant(self.thresholds[spots, None].repeat(2, 1), outputs)
        found[:, 1] = outputs[numpy.arange(len(spots)), 0, spots]
        return found

    def slopes(self, weight: Floats, spots: Indices, labels: Indices) -> Floats:
        norms: Floats = numpy.linalg.norm(weight, axis=1)
        return norms[spots, None].repeat(2, 1)

    def truth(self, row: Row) -> Choices:
        if row.labels is None:
            return (None,) * len(self.classes.names)
        present = {self.classes.index(label, row.where) for label in row.labels if label}
        return tuple(int(place in present) for place in range(len(self.classes.names)))

    def where(self, row: Row, place: int) -> str:
        return f"{row.where}, label {self.classes.names[place]}"

    def name(self, place: int, label: int) -> str:
        return ("not ", "")[label] + self.classes.names[place]

    def spelt(self, choices: Choices) -> Any:
        return [name for name, present in zip(self.classes.names, choices, strict=True) if present]


class Reranker(Labels):
    """A model with one output, which scores a text or a pair.

    For a decision, a text is a query and two passages, and the classes are the passages.
    """

    kind, sides = other_heads.RERANKER, 2

    def __init__(self, classes: Classes, activation: str) -> None:
        super().__init__(classes)
        self.names, self.activation = other_heads.TRIPLE[1:], activation

    def inputs(self, text: Text) -> list[Text]:
        return [(text[0], passage) for passage in text[1:]] or [text]

    def join(self, encoded: Encoded, outputs: Sequence[Floats]) -> Floats:
        """A logit for each passage."""
        return numpy.concatenate(outputs)

    def answers(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Answer]:
        return [{"score": score} for score in self.scores(numpy.stack(values))[:, 0].tolist()]

    def logits(self, outputs: Values, spots: Indices) -> Values:
        return outputs[:, :, 0]

    def slopes(self, weight: Floats, spots: Indices, labels: Indices) -> Floats:
        return numpy.full((len(labels), 2), 2 * numpy.linalg.norm(weight))  # both vectors may move

    def truth(self, row: Row) -> Choices:
        return (0,)
