"""A classifier's decisions, by which attacks, repairs and certificates judge it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy

from imkern.runtime.data.labels import Classes
from imkern.runtime.data.row import Text
from imkern.runtime.predict.decisions import Choices, Decision, Floats, spots_of
from imkern.runtime.predict.encoder import Encoded
from imkern.runtime.predict.heads import Flagged, Labels
from imkern.runtime.predict.text_model import Advance, Input, TextModel, unnoticed
from imkern.runtime.text.tokenizer import Tokens


class Classifier(TextModel):
    """A text model whose head chooses among classes. All its logits are in fp64."""

    head: Labels

    @property
    def classes(self) -> Classes:
        return self.head.classes

    def logits(self, tokens: Sequence[Tokens]) -> Floats:
        """[windows, outputs] of a model that reads whole texts."""
        return self._stacked(self.values([Encoded(("",), (window,)) for window in tokens]))

    def text_logits(self, texts: Sequence[Text], advance: Advance = unnoticed) -> Floats:
        """[texts, outputs] of a model that reads whole texts, before any threshold."""
        return self._stacked(self.values(self.encode(texts), advance))

    def _stacked(self, rows: Sequence[Floats]) -> Floats:
        return numpy.reshape(rows, (-1, len(self.classes.names)))

    def deciding(self, texts: Sequence[Text]) -> tuple[list[Tokens], Floats]:
        """For a model that reads whole texts: the window that decides on each, and its logits."""
        encoded, head = self.encode(texts), self.head
        logits = self.logits(windows := [window for text in encoded for window in text.windows])
        if not isinstance(head, Flagged):
            return windows, logits
        bounds = pairwise(accumulate((len(text.windows) for text in encoded), initial=0))
        best = [
            start + head.leads(head.corrected(logits[start:end], text.written)).argmax()
            for text, (start, end) in zip(encoded, bounds, strict=True)
        ]
        return [windows[number] for number in best], logits[best]

    @property
    def reads_as_written(self) -> bool:
        """Whether it scores a text as it was written, beside its spelling's reading."""
        is_filter = isinstance(self.head, Flagged) and self.head.flag.as_written
        return is_filter and self.encoder.tokenizer.spelling is not None

    def choices(self, texts: Sequence[Text]) -> list[Choices]:
        encoded = self.encode(texts)
        return self.head.choices(encoded, self.values(encoded)) if texts else []

    def decisions(self, texts: Sequence[Text]) -> tuple[list[list[Decision | None]], list[bool]]:
        """Each text's decisions, and whether it was truncated. A word with no token gets None."""
        encoded = self.encode(texts)
        return [*map(self.head.decisions, encoded)], [text.truncated for text in encoded]

    def read(
        self, decisions: Sequence[Decision], width: int, advance: Advance = unnoticed
    ) -> Floats:
        """[decisions, sides, width]: the runner's row for each input, or for a tagger's word."""
        sides, slots = len(decisions[0].inputs) if decisions else self.head.sides, defaultdict(list)
        for number, decision in enumerate(decisions):
            for side, tokens in enumerate(decision.inputs):
                slots[Input(tokens)].append((number, side))
        found = numpy.zeros((len(decisions), sides, width))
        for batch in self.passes(slots):
            filled = [
                (number, side, rows) for given, rows in batch for number, side in slots[given]
            ]
            for number, side, rows in filled:
                found[number, side] = rows[decisions[number].spot] if self.head.per_token else rows
            advance(self.shard.count * sum(side == 0 for _, side, _ in filled))
        return self.shard.merged(found)

    def outputs(self, decisions: Sequence[Decision], advance: Advance = unnoticed) -> Floats:
        """[decisions, sides, outputs], for a caller that deals with NaN and infinity itself."""
        width, head = len(self.classes.names), self.head
        counts = [len(decision.inputs) for decision in decisions]
        if not isinstance(head, Flagged) or max(counts, default=1) == 1:
            return self.read(decisions, width, advance)
        each = [Decision((window,)) for decision in decisions for window in decision.inputs]
        windows = numpy.split(self.read(each, width)[:, 0], numpy.cumsum(counts[:-1]))
        advance(len(decisions))
        written = (decision.written for decision in decisions)
        return numpy.stack([*map(head.highest, windows, written)])[:, None]

    def decide(self, decisions: Sequence[Decision], advance: Advance = unnoticed) -> Floats:
        """[decisions, classes]: their logits."""
        outputs = self.outputs(decisions, advance)
        if not (finite := numpy.isfinite(outputs).all((1, 2))).all():
            raise self.not_finite(decisions[int(finite.argmin())].longest)
        return self.head.logits(outputs, spots_of(decisions))


AnyClassifier = TypeVar("AnyClassifier", bound=Classifier)
