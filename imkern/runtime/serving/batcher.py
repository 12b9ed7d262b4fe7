"""Threads that each run whatever is waiting, up to a budget of tokens, and never wait for more."""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy

from imkern.errors import ImkernError
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import Metrics
from imkern.runtime.serving.windows import Windows, as_request

_LOG = logging.getLogger("imkern.serve")
_SHORT_TOKENS, _SHORT_IN_A_BATCH = 512, 4  # a short job has at most these, and so many fit a batch
# A model that is not one plan is given padded batches. A batch goes in parts if its padded size is
# more than this many budgets.
_PADDING = 4


class Job:
    """The windows of one request. Once it is finished, it has `rows` or a `failure`."""

    rows: Floats = numpy.empty(0)  # one for each window, or for each token if the model gives those
    failure = ""
    queue_s = inference_s = 0.0  # until its last batch began, and of that batch
    is_over = False  # whether it is finished or dropped
    taken = taken_tokens = answered = 0  # windows that went into batches, and that came out

    def __init__(self, windows: Windows, finished: Callable[[list["Job"]], object]) -> None:
        """Any thread may call `finished`, once for all of a batch's jobs that name it."""
        self.windows, self.finished, self.since = windows, finished, time.perf_counter()
        self.parts: dict[int, Floats] = {}  # of its rows, by their first windows


class _Part(NamedTuple):
    """What a batch has of a job."""

    job: Job
    first: int  # the number of its first window there
    windows: Windows


class Batches(Protocol):
    """A `Batcher`, in this process or another."""

    @property
    def width(self) -> int:
        """Of a row of outputs."""

    @property
    def waiting(self) -> int:
        """The windows that wait in this process."""

    def submit(self, jobs: Sequence[Job]) -> None: ...

    def drop(self, job: Job) -> None:
        """The rest of its windows then cost nothing."""

    async def is_healthy(self) -> bool: ...

    def close(self) -> None: ...


def budget_of(model: TextModel, limits: Limits) -> int:
    """The most tokens in a batch."""
    return limits.max_batch_tokens or model.batch_tokens


class Batcher:
    """It has run the model once by the time it is made.

    Short jobs and bulk jobs wait apart, and their batches alternate. So a short job waits for one
    batch of bulk work at most, and neither kind can shut the other out.
    """

    def __init__(self, model: TextModel, budget: int, metrics: Metrics) -> None:
        self._model, self._budget, self._metrics = model, budget, metrics
        self._short_tokens = min(_SHORT_TOKENS, budget // _SHORT_IN_A_BATCH)
        # Each thread may have sent a batch to the GPU, so together they keep to one budget.
        self._bulk_budget = budget // model.runner.callers
        self._short, self._bulk, self._bulk_ran_last = deque[Job](), deque[Job](), False
        self._lock = threading.Lock()
        self._changed, self._closed, self._failing = threading.Condition(self._lock), False, False
        self._probe = Windows.of(model.inputs(model.encoder.cut([("ready",)])))
        self._threads = [
            threading.Thread(target=self._work, name="imkern-encoder", daemon=True)
            for _ in range(model.runner.callers)
        ]
        for thread in self._threads:
            thread.start()
        (probed,) = self._probed().result()
        if probed.failure or not numpy.isfinite(probed.rows).all():
            self.close()
            why = probed.failure or "Its outputs are not finite."
            raise ImkernError(f"The model fails on its first text. {why}")
        self.width: int = probed.rows.shape[-1]

    @property
    def waiting(self) -> int:
        with self._lock:
            jobs = (job for job in (*self._short, *self._bulk) if not job.is_over)
            return sum(len(job.windows.lengths) - job.taken for job in jobs)

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            for job in jobs:
                is_short = job.windows.tokens <= self._short_tokens
                (self._short if is_short else self._bulk).append(job)
            self._changed.notify_all()

    def drop(self, job: Job) -> None:
        job.is_over = True

    async def is_healthy(self) -> bool:
        """After a failure, the model must answer again: a GPU's error can be lasting."""
        if self._failing:
            (probed,) = await asyncio.wrap_future(self._probed())
            self._failing = bool(probed.failure)
        return not self._failing

    def close(self) -> None:
        """Returns when all that was submitted has run."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _probed(self) -> Future[list[Job]]:
        (future := Future[list[Job]]()).set_running_or_notify_cancel()  # so none can cancel it
        self.submit([Job(self._probe, future.set_result)])
        return future

    def _work(self) -> None:
        while batch := self._take():
            self._answer(batch)

    def _take(self) -> list[_Part]:
        """It is empty only once the batcher is closed."""
        batch: list[_Part] = []
        with self._lock:
            while not batch and (self._short or self._bulk or not self._closed):
                if self._bulk and not (self._short and self._bulk_ran_last):
                    batch = _filled(self._bulk, self._bulk_budget)
                    self._bulk_ran_last = bool(batch)
                elif self._short:
                    batch, self._bulk_ran_last = _filled(self._short, self._budget), False
                else:
                    self._changed.wait()
            if batch:
                self._metrics.batch_size.observe(sum([len(part.windows.lengths) for part in batch]))
                self._metrics.batch_tokens.observe(sum([part.windows.tokens for part in batch]))
        return batch

    def _answer(self, batch: list[_Part]) -> None:
        start = time.perf_counter()
        try:
            outputs = self._run([part.windows for part in batch])
        except Exception as error:
            self._find_fault(batch, error)
            return
        spent, finished = time.perf_counter() - start, defaultdict(list)
        with self._lock:
            for (job, first, windows), rows in zip(batch, outputs, strict=True):
                job.parts[first] = rows
                job.answered += len(windows.lengths)
                if job.answered == len(job.windows.lengths):
                    job.is_over, job.queue_s, job.inference_s = True, start - job.since, spent
                    finished[job.finished].append(job)
        for tell, jobs in finished.items():
            for job in jobs:
                job.rows = _joined(job.parts)
            tell(jobs)

    def _find_fault(self, batch: list[_Part], error: Exception) -> None:
        """Each window runs alone, so only the request at fault fails."""
        if len(batch) > 1 or len(batch[0].windows.lengths) > 1:
            for job, first, windows in batch:
                for number, window in enumerate(windows.each(), first):
                    if not job.is_over:
                        self._answer([_Part(job, number, window)])
            return
        # Another library's message might quote a text.
        why = error if isinstance(error, ImkernError) else type(error).__name__
        _LOG.error("Inference failed with %s.", why)
        job, self._failing = batch[0].job, True
        with self._lock:
            was_over, job.is_over, job.failure = job.is_over, True, f"Inference failed: {why}"
        if not was_over:
            job.finished([job])

    def _run(self, batch: list[Windows]) -> list[Floats]:
        """The rows of each."""
        runner = self._model.runner
        if runner.pads:
            groups = _padded([window for own in batch for window in own.each()], self._budget)
            rows = numpy.concatenate([runner(as_request(group)) for group in groups])
        else:
            rows = runner(as_request(batch))
        by_token, found, start = batch[0].every_token or self._model.head.per_token, [], 0
        for windows in batch:
            end = start + (windows.tokens if by_token else len(windows.lengths))
            found.append(rows[start:end])
            start = end
        return found


def _filled(queue: deque[Job], room: int) -> list[_Part]:
    """A job that fills a batch by itself goes to the back, so others are answered in between."""
    batch: list[_Part] = []
    while queue:
        windows = (job := queue[0]).windows
        if job.is_over:
            queue.popleft()
            continue
        if batch and windows.every_token != batch[0].windows.every_token:
            break
        if job.taken or windows.tokens > room:
            count = _fitting(windows.lengths, job.taken, room) or int(not batch)
            windows = windows.part(job.taken, job.taken + count, job.taken_tokens)
        if windows.lengths:
            batch.append(_Part(job, job.taken, windows))
        room -= (tokens := windows.tokens)
        job.taken, job.taken_tokens = job.taken + len(windows.lengths), job.taken_tokens + tokens
        if job.taken < len(job.windows.lengths):
            queue.rotate(-1 if job is batch[0].job else 0)
            break
        queue.popleft()
    return batch


def _fitting(lengths: list[int], first: int, room: int) -> int:
    """How many windows fit, from `first` on."""
    for number in range(first, len(lengths)):
        if (room := room - lengths[number]) < 0:
            return number - first
    return len(lengths) - first


def _padded(windows: list[Windows], budget: int) -> Iterator[list[Windows]]:
    """Single windows in their order, in groups whose padded size is bounded."""
    first = longest = 0
    for number, window in enumerate(windows):
        longest = max(longest, window.tokens)
        if number > first and (number + 1 - first) * longest > _PADDING * budget:
            yield windows[first:number]
            first, longest = number, window.tokens
    yield windows[first:]


def _joined(parts: dict[int, Floats]) -> Floats:
    return parts[0] if len(parts) == 1 else numpy.concatenate([parts[at] for at in sorted(parts)])
