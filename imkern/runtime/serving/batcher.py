"""Threads that each run whatever is waiting, up to a budget of tokens, and never wait for more."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from imkern.errors import ImkernError
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.text_model import Input
from imkern.runtime.serving.metrics import Metrics
from imkern.runtime.serving.protocol import RefusalError

_LOG = logging.getLogger("imkern.serve")


class Outputs(NamedTuple):
    rows: list[Floats]
    queue_s: float  # until its last batch began
    inference_s: float  # of that batch


@dataclass
class _Job:
    """The inputs of one request."""

    inputs: Sequence[Input]
    since: float = field(default_factory=time.perf_counter)
    future: Future[Outputs] = field(default_factory=Future)
    taken: int = 0  # inputs that have gone into batches
    rows: dict[int, Floats] = field(default_factory=dict)


_Batch = list[tuple[_Job, int]]  # with an index into the job's inputs


class Batcher:
    """A request that fills a batch by itself goes to the back, so others are answered in between.

    Once a request's future is cancelled, the rest of its inputs cost nothing.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Input]], Sequence[Floats]],
        budget: int,
        metrics: Metrics,
        threads: int,
    ) -> None:
        self._run, self._budget, self._metrics = run, budget, metrics
        self._waiting: deque[_Job] = deque()
        self._changed, self._closed = threading.Condition(), False
        self._threads = [
            threading.Thread(target=self._work, name="imkern-encoder", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(len(job.inputs) - job.taken for job in self._waiting)

    def submit(self, inputs: Sequence[Input]) -> Future[Outputs]:
        with self._changed:
            self._waiting.append(job := _Job(inputs))
            self._changed.notify_all()
        return job.future

    def close(self) -> None:
        """Returns when all that was submitted has run."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _take(self) -> _Batch | None:
        batch: _Batch = []
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if not self._waiting:
                return None
            tokens = 0
            while self._waiting:
                job = self._waiting[0]
                if job.taken == len(job.inputs) or job.future.done():
                    self._waiting.popleft()
                    continue
                size = len(job.inputs[job.taken].tokens.ids)
                if batch and tokens + size > self._budget:
                    if job is batch[0][0]:
                        self._waiting.rotate(-1)
                    break
                batch.append((job, job.taken))
                job.taken += 1
                tokens += size
        if batch:
            self._metrics.batch_size.observe(len(batch))
            self._metrics.batch_tokens.observe(tokens)
        return batch

    def _work(self) -> None:
        while (batch := self._take()) is not None:
            if batch:
                self._answer(batch)

    def _answer(self, batch: _Batch) -> None:
        start = time.perf_counter()
        try:
            rows = self._run([job.inputs[index] for job, index in batch])
        except Exception as error:
            if len(batch) > 1:  # alone, only the text at fault fails
                for entry in batch:
                    self._answer([entry])
                return
            # Another library's message might quote a text.
            why = error if isinstance(error, ImkernError) else type(error).__name__
            _LOG.error("Inference failed with %s.", why)
            refusal = RefusalError("inference", f"Inference failed: {why}")
            with suppress(InvalidStateError):  # it was cancelled, or has failed already
                batch[0][0].future.set_exception(refusal)
            return
        spent = time.perf_counter() - start
        for (job, index), row in zip(batch, rows, strict=True):
            job.rows[index] = row
            if len(job.rows) == len(job.inputs):
                ordered = [job.rows[number] for number in range(len(job.inputs))]
                with suppress(InvalidStateError):
                    job.future.set_result(Outputs(ordered, start - job.since, spent))
