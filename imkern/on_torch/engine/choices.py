"""Autotuning: the fastest candidate on this card for each product and attention of a model."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy
import torch
from torch import Tensor

from imkern.errors import warn_slower
from imkern.on_torch.engine import capture
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_torch.kernels import device_cache
from imkern.runtime import backends
from imkern.runtime.contract import Candidate, Choose, Tunable
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import ModelSpec

SHAPES = (
    *((texts, 127) for texts in (32, 8, 4, 2, 1)),
    *((1, 254), (1, 508), (2, 508), (8, 508)),
)
"""The texts and lengths that stand for each size of operation. Their last tiles are ragged.

A choice that serves every size is made at the first.
"""

_TOLERANCE = 4  # rounding errors, by which a candidate may differ from the first


def has_choices(backend: str, dtype: torch.dtype, device: torch.device) -> bool:
    """The candidates that compete with the usual ones need tensor cores, from sm_80 on."""
    usable = backend in backends.FOR_GPUS and dtype.itemsize == 2 and device.type == "cuda"
    return usable and torch.cuda.get_device_capability(device) >= (8, 0)


def nth_candidate(number: int) -> Choose:
    """Takes each operation's candidate of this number, or its last. A product's first is cuBLAS."""
    return lambda operation: operation.candidates[min(number, len(operation.candidates) - 1)]


def sample_requests(outline: ModelSpec) -> Iterator[Request]:
    """One for each of `SHAPES`. The tokens are random, since a card is faster on zeros."""
    (words, _, positions, *_), generator = outline.embeddings, numpy.random.default_rng(0)
    for texts, length in SHAPES:
        ids, numbers = (
            generator.integers(table.shape[0] if table else length, size=texts * length)
            for table in (words, positions)
        )
        vectors = generator.standard_normal((len(ids), outline.width)) if words is None else None
        yield Request(numpy.arange(texts + 1) * length, ids, positions=numbers, vectors=vectors)


def sample_passes(outline: ModelSpec, run: Interpreter) -> Iterator[capture.Work]:
    """Of the model's first layer, one more of each kind, and its last if that gives fewer rows."""
    first, others = outline.layers[:1], outline.layers[1:]
    last = others[-1:] if outline.reads_first_token_only else ()
    between = outline._replace(layers=others[:-1] if last else others).kinds_of_layer
    plan = run.plan(short := outline._replace(layers=first + between + last))
    # Two plans compete only once each has its fastest kernels.
    for own in *plan.rivals, plan:
        for request in sample_requests(short):
            yield run.bound(own, request.inputs(short, plan))


class Choices:
    """A `Choose`. An operation that was never timed takes its first candidate.

    A candidate is timed within a whole pass. Alone it would neither find its input in the L2 cache
    nor overlap with the kernels beside it, and the slower one would often win.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._chosen: dict[str, Candidate] = {}
        self._untimed: list[tuple[Tunable, list[Candidate]]] | None = None  # with the right ones
        self.seconds: dict[str, dict[Candidate, float]] = {}  # of a pass, by operation

    def time(self, passes: Iterable[capture.Work]) -> None:
        """Checks and times the candidates of each new operation in these passes, in turn."""
        timer: Callable[[capture.Work], float] | None = None
        for work in passes:
            untimed: list[tuple[Tunable, list[Candidate]]] = []
            self._untimed = untimed
            try:
                work()
            finally:
                self._untimed = None
            for operation, candidates in untimed:
                timer = timer or capture.ColdTimer(self._device)
                try:
                    tried = (partial(self._with, operation, own, work) for own in candidates)
                    self._decide(operation, dict(zip(candidates, map(timer, tried), strict=True)))
                except capture.CaptureError as error:
                    del self._chosen[operation.name]
                    warn_slower(
                        f"The kernels could not be timed, so the usual ones are taken ({error})"
                    )
                    return
                if len(candidates) == len(
                    operation.candidates
                ):  # or a later process tries again, and warns too
                    found = [*self.seconds[operation.name].values()]
                    device_cache.remember("choices", self._device, self._subject(operation), found)

    def __call__(self, operation: Tunable) -> Candidate:
        if self._untimed is not None and operation.name not in self._chosen:
            found = device_cache.recall("choices", self._device, self._subject(operation))
            if isinstance(found, list) and [*map(type, found)] == [float] * len(
                operation.candidates
            ):
                self._decide(operation, dict(zip(operation.candidates, found, strict=True)))
            else:
                self._chosen[operation.name] = operation.candidates[0]
                self._untimed.append((operation, self._right_candidates(operation)))
        return self._chosen.get(operation.name, operation.candidates[0])

    def _subject(self, operation: Tunable) -> str:
        return f"{operation.name}, {self._dtype}, {operation.candidates}"

    def _with(self, operation: Tunable, candidate: Candidate, work: capture.Work) -> None:
        self._chosen[operation.name] = candidate
        work()

    def _decide(self, operation: Tunable, seconds: dict[Candidate, float]) -> None:
        self.seconds[operation.name] = seconds
        self._chosen[operation.name] = min(seconds, key=seconds.__getitem__)

    def _right_candidates(self, operation: Tunable) -> list[Candidate]:
        kept, candidates = (
            None if operation.into is None else operation.into.clone(),
            [operation.candidates[0]],
        )

        def restore() -> None:
            if operation.into is not None and kept is not None:
                operation.into.copy_(kept)

        expected = [
            None if y is None else y.clone() for y in operation.run(operation.candidates[0])
        ]
        for candidate in operation.candidates[1:]:
            restore()
            if problem := self._problem(operation, candidate, expected):
                warn_slower(f"For {operation.name}, {candidate} is passed over: {problem}")
            else:
                candidates.append(candidate)
        restore()
        return candidates

    def _problem(
        self, operation: Tunable, candidate: Candidate, expected: list[Tensor | None]
    ) -> str:
        try:
            results = operation.run(candidate)
        except Exception as error:  # such as a tile that this card has no room for
            return f"{type(error).__name__}: {error}"
        for got, wanted in zip(results, expected, strict=True):
            if got is None or wanted is None:
                continue
            if got.shape != wanted.shape:  # shares of a row's sum, one for each tile
                got, wanted = got.sum(1), wanted.sum(1)
            gap, size = (float(y.norm()) for y in (got.double() - wanted, wanted.double()))
            if math.isfinite(size) and not gap <= _TOLERANCE * torch.finfo(self._dtype).eps * size:
                return f"its result is {gap:.1e} from the usual one, whose norm is {size:.1e}"
        return ""
