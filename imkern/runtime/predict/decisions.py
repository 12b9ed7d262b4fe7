"""A decision is one choice among classes that a model makes for a text.

It may be a text's class, whether it has one label, which of two passages ranks higher, or a word's
tag. Its logits are an affine function of the model's outputs, so its gaps are too.
"""

import math
from collections.abc import Iterable, Sequence, Sized
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy
from numpy.typing import NDArray

from imkern.runtime.predict.encoder import Indices
from imkern.runtime.text.tokenizer import Tokens

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[numpy.floating]
Values = TypeVar("Values", Floats, "Tensor")
"""The formulas on these serve arrays, and also the tensors that a repair differentiates."""
Choices = tuple[int | None, ...]  # a class for each of a text's decisions, where it is known


class Decision(NamedTuple):
    """All that a model sees of one of its choices."""

    inputs: tuple[Tokens, ...]  # one for each of the head's sides, or each of a filter's windows
    spot: int = 0  # a label's number, or the position of a word's first token
    written: int = 0  # as in `Encoded`

    @property
    def longest(self) -> Tokens:
        return max(self.inputs, key=lambda tokens: len(tokens.ids))


def spots_of(decisions: Iterable[Decision]) -> Indices:
    return numpy.array([decision.spot for decision in decisions], numpy.int64)


def constant(values: object, like: Values) -> Values:
    """An array or a tensor, with the dtype and the device of `like`."""
    if isinstance(like, numpy.ndarray):
        return numpy.asarray(values, like.dtype)
    return like.new_tensor(values)


def rival_gaps(logits: Values, labels: "Indices | Tensor") -> Values:
    """[rows, classes]: the label's logit minus each rival's, and infinity for the label itself."""
    own = numpy.arange(len(logits)), labels
    found: Values = logits[own][:, None] - logits
    found[own] = math.inf
    return found


def gaps(logits: Values, labels: "Indices | Tensor") -> Values:
    """Each row's gap to its strongest rival."""
    each = rival_gaps(logits, labels)
    least: Values = each[numpy.arange(len(each)), each.argmin(1)]
    return least


def choices(logits: Floats, places: Sequence[Sized]) -> list[Choices]:
    """Each text's predictions, from the logits of all its places. Those of NaN give None."""
    best = zip(logits.argmax(1).tolist(), numpy.isnan(logits[:, 0]).tolist(), strict=True)
    flat = (None if unseen else choice for choice, unseen in best)
    return [tuple(islice(flat, len(text))) for text in places]
