"""Runners: a packed request goes in, and an array comes out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy

from imkern.runtime.caching import cached_property
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import HeadSpec
from imkern.runtime.folders.checkpoint import Checkpoint
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.encoder import Indices
from imkern.runtime.text.tokenizer import Tokens

GraphLimits = tuple[int, int] | None  # the most texts, and tokens in one, that replay a CUDA graph


def request_of(
    batch: Sequence[Tokens], skipped: Sequence[int] = (), every_token: bool = False
) -> Request:
    """`skipped` has the length of each text's prompt."""
    lengths = (len(tokens.ids) for tokens in batch)
    offsets = numpy.fromiter(accumulate(lengths, initial=0), numpy.int64)

    def joined(rows: Iterable[Iterable[int]]) -> Indices:
        return numpy.fromiter(chain.from_iterable(rows), numpy.int64, offsets[-1])

    types = None if batch[0].types is None else joined(tokens.types or () for tokens in batch)
    ids, prompts = joined(tokens.ids for tokens in batch), numpy.array(skipped or [0] * len(batch))
    return Request(offsets, ids, types, skipped=prompts, to_host=True, every_token=every_token)


class Runner(ABC):
    """Any thread may call it. It gives a row for each text, or for each token if the model does."""

    pads = False  # whether every text of a batch costs as much as the longest
    callers = 1  # how many threads keep it busy

    def __init__(
        self, model: Any, precision: str | None = None, engine: Engine | None = None
    ) -> None:
        """`model` is one of transformers or a `Checkpoint`. `precision` is any that was chosen.

        Only a snapshot has an `engine`.
        """
        self.model, self.precision, self.engine = model, precision, engine

    @abstractmethod
    def __call__(self, request: Request) -> Floats: ...

    def snapshot(self, precision: str | None, backend: str, limits: GraphLimits) -> "Runner":
        """Returns one for a frozen copy of the model. Raises `UnfusableError`."""
        raise TypeError("This model is frozen already.")

    def warm_up(self, batch_tokens: int) -> None:
        """Captures any CUDA graphs that common batches of up to so many tokens will replay."""
        graphs: Any = self.engine and self.engine.graphs
        if graphs:
            graphs.warm_up(batch_tokens)


class PlanRunner(Runner):
    """The C++ program, or CUDA graphs."""

    engine: Engine

    def __init__(self, model: Any, engine: Engine, precision: str | None = None) -> None:
        super().__init__(model, precision, engine)
        # While one thread waits for a GPU, a second prepares and sends the next batch.
        self.callers = 2 if engine.graphs else 1

    def __call__(self, request: Request) -> Floats:
        return numpy.asarray(self.engine(request)[0])


class SavedRunner(Runner):
    """A model that is still in its files. `head` follows an encoder that has none of its own."""

    def __init__(self, checkpoint: Checkpoint, head: HeadSpec | None = None) -> None:
        super().__init__(checkpoint)
        self._spec = checkpoint.spec.with_head(head) if head else checkpoint.spec

    def snapshot(self, precision: str | None, backend: str, limits: GraphLimits) -> Runner:
        engine = Engine(self._spec, self.model.device, precision, backend, limits)
        return PlanRunner(self.model.without_weights(), engine, precision)

    @cached_property
    def _frozen(self) -> Runner:
        return self.snapshot(None, "auto", None)

    def __call__(self, request: Request) -> Floats:
        return self._frozen(request)
