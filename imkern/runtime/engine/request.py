"""A call's texts, as the arrays that a plan takes."""

from typing import Any, NamedTuple

import numpy

from imkern.errors import ImkernError
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.spec import ModelSpec

Inputs = dict[str, Any]
"""By the names of a plan's inputs: contiguous int64 arrays, and `vectors` as any array."""

MAX_TOKENS, MAX_TEXTS = 16384, 2048
"""Of a request that replays a CUDA graph. Past them, its launches are hidden by its arithmetic."""

_FOR_TOKENS = "ids", "types", "places", "positions"


class Request(NamedTuple):
    """Texts one after the other, with an entry for each token in each flat array."""

    offsets: Any  # text i has the entries from offsets[i] up to offsets[i + 1]
    ids: Any = None
    types: Any = None  # 0 by default
    positions: Any = None  # by default, the model's own numbering
    real: Any = None  # False for padding, which is left out but keeps its place and position
    vectors: Any = None  # in the place of the words' embeddings: a row for each real token
    skipped: Any = None  # for each text, the length of its prompt
    to_host: bool = False  # whether an engine gives numpy arrays, whatever its device
    every_token: bool = False  # whether it gives the last hidden states, and runs no head

    def variant(self, outline: ModelSpec, with_head: bool) -> ModelSpec:
        """The model as this request needs it."""
        if self.vectors is not None:
            outline = outline._replace(embeddings=outline.embeddings._replace(words=None))
        if self.every_token:
            return outline._replace(head=None, hidden=True)
        return outline if with_head else outline.without_head()

    def inputs(self, outline: ModelSpec, plan: Plan) -> Inputs:
        offsets, (words, types, positions, _, padding_id) = self.offsets, outline.embeddings
        starts = offsets[:-1].repeat(offsets[1:] - offsets[:-1])
        places = numbers = numpy.arange(len(starts)) - starts
        if self.positions is not None:
            numbers = self.positions
        elif padding_id is not None and self.ids is None:
            numbers = places + padding_id + 1
        elif padding_id is not None:
            before = _running_sum(counted := self.ids != padding_id)
            numbers = (before[1:] - before[starts]) * counted + padding_id
        if self.real is not None:
            offsets = _running_sum(self.real)[offsets]
        found = {"offsets": numpy.ascontiguousarray(offsets, numpy.int64)}
        given = (self.ids, words), (self.types, types), (places, None), (numbers, positions)
        for name, (values, table) in zip(_FOR_TOKENS, given, strict=True):
            if name in plan.inputs and values is None:
                found[name] = numpy.zeros(offsets[-1], numpy.int64)
            elif name in plan.inputs:
                values = values if self.real is None else values[self.real]
                found[name] = numpy.ascontiguousarray(values, numpy.int64)
                if table:
                    _check_range(name, found[name], table.shape[0])
        if "skipped" in plan.inputs:
            skipped = offsets[1:] * 0 if self.skipped is None else self.skipped.clip(0)
            found["skipped"] = numpy.ascontiguousarray(skipped, numpy.int64)
        return found if self.vectors is None else found | {"vectors": self.vectors}


def _running_sum(values: Any) -> Any:
    """The sums of the first 0, 1, 2, ... values."""
    return numpy.concatenate([[0], values.cumsum()])


def _check_range(name: str, values: Any, size: int) -> None:
    """Kernels trust indices. On a GPU, a wrong one would end the process's context."""
    unsigned = values.view(numpy.uint64)  # in which a negative index is the largest
    if len(values) and unsigned[unsigned.argmax()] >= size:
        raise ImkernError(
            f"The tokens' {name} range from {values.min()} to {values.max()}, and this model has "
            f"0 to {size - 1}. Check that the tokenizer is the model's own, and the texts' length."
        )
