"""What `imkern.load` returns."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy
from numpy.typing import NDArray

from imkern.errors import ImkernError
from imkern.runtime.data.row import Text
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.heads import Answer
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.zero_shot import with_candidates

Texts = str | Iterable[str | Iterable[str]]


def _checked(texts: Texts, pairs: bool) -> list[Text]:
    if isinstance(texts, str):
        texts = [texts]
    if (
        not isinstance(texts, Iterable)
        or isinstance(texts, bytes)
        or hasattr(texts, "columns")
        or (hasattr(texts, "keys") and not hasattr(texts, "tolist"))
    ):
        raise ImkernError(
            f"Give a list of texts, or one column of a table, not a {type(texts).__name__}."
        )
    found = []
    for number, given in enumerate(texts):
        text = tuple(given) if isinstance(given, list | tuple | numpy.ndarray) else (given,)
        if not (1 <= len(text) <= 1 + pairs and all(isinstance(part, str) for part in text)):
            wanted = "a string or a pair of strings" if pairs else "a string"
            raise ImkernError(f"Text {number} is {given!r:.60}, and must be {wanted}.")
        try:
            "".join(text).encode()
        except UnicodeError as error:
            raise ImkernError(f"Text {number} holds half of a character: {error}") from error
        found.append(tuple(map(str, text)))
    return found


class Model:
    """Texts in, answers out. Any number of threads may call it.

    A text is a string or, for a classifier or a reranker, a pair. A lone string is one text.
    """

    def __init__(self, model: TextModel, load_again: Callable[[], object]) -> None:
        """`load_again` is what a pickle holds."""
        self._model, self._load_again = model, load_again

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return self._load_again, ()

    def __repr__(self) -> str:
        return f"imkern.load({self._model.model.name_or_path!r})"

    @property
    def labels(self) -> list[str]:
        """The names of the columns of `logits`."""
        return [*self._classifier.classes.names]

    @property
    def _classifier(self) -> Classifier:
        if not isinstance(self._model, Classifier):
            raise ImkernError(f"{self!r} has no classification head. Call embed() for its vectors.")
        return self._model

    def _groups(self, model: TextModel, texts: Texts) -> Iterator[list[Text]]:
        pairs = isinstance(self._model, Classifier) and not self._model.head.per_token
        return model.groups(_checked(texts, pairs))

    def predict(
        self,
        texts: Texts,
        *,
        candidate_labels: str | Iterable[str] | None = None,
        hypothesis_template: str | None = None,
        multi_label: bool = False,
    ) -> list[Answer]:
        """For each text, what `imkern predict --json` says of it.

        An NLI model can choose among `candidate_labels`. The other two arguments go with those,
        and are as in transformers' zero-shot pipeline.
        """
        model = with_candidates(
            self._classifier, candidate_labels, hypothesis_template, multi_label
        )
        return [answer for group in self._groups(model, texts) for answer in model.answers(group)]

    def logits(self, texts: Texts) -> NDArray[numpy.float32]:
        """[texts, labels]. A tagger's is [texts, tokens, labels], with zeros after a text's end."""
        model = self._classifier
        rows = [
            row for group in self._groups(model, texts) for row in model.values(model.encode(group))
        ]
        if not model.head.per_token:
            return numpy.array(rows, numpy.float32).reshape(-1, len(self.labels))
        longest = max(map(len, rows), default=0)
        padded = numpy.zeros((len(rows), longest, len(self.labels)), numpy.float32)
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
        return padded

    def embed(self, texts: Texts, *, prompt_name: str | None = None) -> NDArray[numpy.float32]:
        """[texts, width], or one vector for a lone string, as sentence-transformers gives it.

        It warns if a text is longer than the model reads.
        """
        if isinstance(model := self._model, Classifier):
            raise ImkernError(f"{self!r} has a classification head. Call predict() or logits().")
        if prompt_name:
            model = model.changed(encoder=replace(model.encoder, prompt_name=prompt_name))
        groups, found, truncated = [*self._groups(model, texts)], [], 0
        for group in groups or [[("",)]]:  # which shows the width
            encoded = model.encode(group)
            found.append(numpy.array(model.values(encoded), numpy.float32))
            truncated += sum(text.truncated for text in encoded)
        if truncated:
            warnings.warn(model.truncation_notice(truncated), stacklevel=2)
        vectors = numpy.concatenate(found)
        return vectors[0] if isinstance(texts, str) else vectors if groups else vectors[:0]
