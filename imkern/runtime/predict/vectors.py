"""An embedder's heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from imkern.errors import ImkernError
from imkern.runtime.data.row import Text
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.encoder import Encoded, Encoder
from imkern.runtime.predict.heads import Answer, Head

EMBEDDING = "embedding"


def unit(vectors: Floats) -> Floats:
    squares = numpy.add.reduce(vectors * vectors, -1, keepdims=True)  # `norm` is slow for one
    scaled: Floats = vectors / numpy.maximum(numpy.sqrt(squares), 1e-12)
    return scaled


@dataclass(frozen=True)
class Vectors(Head):
    """A vector for each text, or with `per_token` the last hidden state of each token."""

    pooling: Sequence[str] = ()  # as sentence-transformers names the modes
    normalizes: bool = False  # whether its last module is `Normalize`
    kept_width: int | None = None  # the library's `truncate_dim`, which it applies last
    per_token: bool = False
    dtype = numpy.float32

    def encode(self, encoder: Encoder, texts: Sequence[Text]) -> list[Encoded]:
        if any(len(text) > 1 for text in texts):
            raise ImkernError("An embedder takes single texts. Name one column with --text-column.")
        return encoder.cut(texts)

    def join(self, encoded: Encoded, outputs: Sequence[Floats]) -> Floats:
        return self.vectors(outputs[0])

    def vectors(self, outputs: Floats) -> Floats:
        """Of one text, or of many at once."""
        return (unit(outputs) if self.normalizes else outputs)[..., : self.kept_width]

    def answers(self, encoded: Sequence[Encoded], values: Sequence[Floats]) -> list[Answer]:
        return [{EMBEDDING: vector} for vector in values]
