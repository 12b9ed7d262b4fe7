"""For each product and each attention of a frozen model, the fastest of its ways on this card."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy
import torch
from torch import Tensor

from imkern.engine import capture
from imkern.engine.interpreter import Interpreter
from imkern.engine.request import Request
from imkern.engine.spec import ModelSpec
from imkern.errors import warn_slower
from imkern.kernels import backends, device_cache
from imkern.kernels.contract import Choose, Job, Way

SHAPES = (
    *((texts, 127) for texts in (1, 2, 4, 8, 32)),
    *((1, 254), (1, 508), (2, 508), (8, 508)),
)
"""The texts and lengths that stand for each size of job. Their last tiles are ragged."""

_TOLERANCE = 4  # rounding errors, by which a way may differ from the first


def has_choices(backend: str, dtype: torch.dtype, device: torch.device) -> bool:
    """The ways that compete with the usual ones need tensor cores, from sm_80 on."""
    usable = backend in backends.FOR_GPUS and dtype.itemsize == 2 and device.type == "cuda"
    return usable and torch.cuda.get_device_capability(device) >= (8, 0)


def nth_way(number: int) -> Choose:
    """Takes each job's way of this number, or its last. Way 1 of a product is fused."""
    return lambda job: job.ways[min(number, len(job.ways) - 1)]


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
    for request in sample_requests(short):
        yield run.bound(plan, request.inputs(short, plan))


class Choices:
    """A `Choose`. A job that was never timed takes its first way.

    A way is timed within a whole pass. Alone it would neither find its input in the L2 cache nor
    overlap with the kernels beside it, and the slower way would often win.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._chosen: dict[str, Way] = {}
        self._untimed: list[tuple[Job, list[Way]]] | None = None  # with their right ways
        self.seconds: dict[str, dict[Way, float]] = {}  # of a pass, by job and way

    def time(self, passes: Iterable[capture.Work]) -> None:
        """Checks the ways of each new job in these passes, and times them one job at a time."""
        timer: Callable[[capture.Work], float] | None = None
        for work in passes:
            untimed: list[tuple[Job, list[Way]]] = []
            self._untimed = untimed
            try:
                work()
            finally:
                self._untimed = None
            for job, ways in untimed:
                timer = timer or capture.ColdTimer(self._device)
                try:
                    self._decide(
                        job, {way: timer(partial(self._with, job, way, work)) for way in ways}
                    )
                except capture.CaptureError as error:
                    del self._chosen[job.name]
                    warn_slower(
                        f"The kernels could not be timed, so the usual ones are taken ({error})"
                    )
                    return
                if len(ways) == len(job.ways):  # or a later process tries again, and warns too
                    found = [*self.seconds[job.name].values()]
                    device_cache.remember("choices", self._device, self._subject(job), found)

    def __call__(self, job: Job) -> Way:
        if self._untimed is not None and job.name not in self._chosen:
            found = device_cache.recall("choices", self._device, self._subject(job))
            if isinstance(found, list) and [*map(type, found)] == [float] * len(job.ways):
                self._decide(job, dict(zip(job.ways, found, strict=True)))
            else:
                self._chosen[job.name] = job.ways[0]
                self._untimed.append((job, self._right_ways(job)))
        return self._chosen.get(job.name, job.ways[0])

    def _subject(self, job: Job) -> str:
        return f"{job.name}, {self._dtype}, {job.ways}"

    def _with(self, job: Job, way: Way, work: capture.Work) -> None:
        self._chosen[job.name] = way
        work()

    def _decide(self, job: Job, seconds: dict[Way, float]) -> None:
        self.seconds[job.name] = seconds
        self._chosen[job.name] = min(seconds, key=seconds.__getitem__)

    def _right_ways(self, job: Job) -> list[Way]:
        kept, ways = None if job.into is None else job.into.clone(), [job.ways[0]]

        def restore() -> None:
            if job.into is not None and kept is not None:
                job.into.copy_(kept)

        expected = [None if one is None else one.clone() for one in job.run(job.ways[0])]
        for way in job.ways[1:]:
            restore()
            if problem := self._problem(job, way, expected):
                warn_slower(f"For {job.name}, the way {way} is passed over: {problem}")
            else:
                ways.append(way)
        restore()
        return ways

    def _problem(self, job: Job, way: Way, expected: list[Tensor | None]) -> str:
        try:
            results = job.run(way)
        except Exception as error:  # such as a tile that this card has no room for
            return f"{type(error).__name__}: {error}"
        for got, wanted in zip(results, expected, strict=True):
            if got is None or wanted is None:
                continue
            if got.shape != wanted.shape:  # shares of a row's sum, one for each tile
                got, wanted = got.sum(1), wanted.sum(1)
            gap, size = (float(one.norm()) for one in (got.double() - wanted, wanted.double()))
            if math.isfinite(size) and not gap <= _TOLERANCE * torch.finfo(self._dtype).eps * size:
                return f"its result is {gap:.1e} from the first way's, whose norm is {size:.1e}"
        return ""
