"""Classifying by any labels, with a model that was trained on entailment."""

from collections.abc import Iterable, Sequence

import numpy

from imkern.errors import ImkernError
from imkern.runtime.data.records import undecodable
from imkern.runtime.data.row import Text
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.encoder import Encoded, Encoder
from imkern.runtime.predict.heads import Answer, Head, Labels, sigmoid, softmax
from imkern.runtime.predict.text_model import TextModel

TEMPLATE, MOST_LABELS = "This example is {}.", 1000


def _starting(names: Sequence[str], start: str) -> int | None:
    return next((i for i, name in enumerate(names) if name.lower().startswith(start)), None)


class ZeroShot(Head):
    """A label's score says how well the text entails the template with that label in it.

    The scores add up to 1. With `multi_label`, or a single label, each is its own probability.
    """

    def __init__(
        self,
        head: Head,
        labels: str | Iterable[str],
        template: str | None,
        multi_label: bool,
    ) -> None:
        """`head` is the model's own. Labels in one string are divided at its commas."""
        names = head.names if type(head) is Labels else ()
        if (entailment := _starting(names, "entail")) is None:
            raise ImkernError(
                "Candidate labels need an NLI model: a classifier with a label that starts with "
                '"entail", and with no thresholds. Leave them out, or choose such a model.'
            )
        # As in transformers, but for a model that names its contradiction and has it elsewhere.
        contradiction = _starting(names, "contradict")
        self._for = entailment
        self._against = (0 if entailment else -1) if contradiction is None else contradiction
        if isinstance(labels, str):
            labels = filter(None, map(str.strip, labels.split(",")))
        self.labels = [*labels] if isinstance(labels, Iterable) else [labels]
        template = TEMPLATE if template is None else template
        for given in *self.labels, template:
            if not (isinstance(given, str) and given.strip()):
                raise ImkernError("The template and each label must be a string that is not empty.")
            if fault := undecodable(given, "A label or the template"):
                raise ImkernError(fault)
        if not 1 <= len(self.labels) == len({*self.labels}) <= MOST_LABELS:
            raise ImkernError(f"Give from 1 to {MOST_LABELS:,} candidate labels, and each once.")
        if "{}" not in template:
            raise ImkernError(f"The hypothesis template {template!r:.60} needs {{}} for the label.")
        # Not by `format`, whose fields could take any amount of memory.
        self._hypotheses = [template.replace("{}", label, 1) for label in self.labels]
        self.inputs_per_text = len(self.labels)
        self._independent = multi_label or len(self.labels) == 1

    def _pairs(self, text: Text) -> list[Text]:
        if len(text) > 1:
            raise ImkernError("Candidate labels are for single texts, and this is a pair.")
        return [(text[0], hypothesis) for hypothesis in self._hypotheses]

    def encode(self, encoder: Encoder, texts: Sequence[Text]) -> list[Encoded]:
        return encoder.cut(texts, self._pairs, only_first=True)

    def join(self, encoded: Encoded, outputs: Sequence[Floats]) -> Floats:
        """A logit for each label."""
        each = numpy.stack(outputs)
        return each[:, self._for] - (each[:, self._against] if self._independent else 0)

    def answers(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Answer]:
        return [*map(self._answer, values)]

    def _answer(self, logits: Floats) -> Answer:
        order = (-logits).argsort(kind="stable")
        scores = (sigmoid if self._independent else softmax)(logits)[order].tolist()
        labels = [self.labels[number] for number in order]
        return {"label": labels[0], "confidence": scores[0], "labels": labels, "scores": scores}


def with_candidates(
    model: TextModel, labels: str | Iterable[str] | None, template: str | None, multi_label: bool
) -> TextModel:
    """The model that chooses among these labels, or among its own if there are none."""
    if labels is not None:
        head = ZeroShot(model.head, labels, template, multi_label)
        return TextModel(model.encoder, model.runner, head, model.shard)
    if template is not None or multi_label:
        raise ImkernError("A hypothesis template and multi-label scores need candidate labels.")
    return model
