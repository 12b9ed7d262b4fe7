"""A front end's jobs go to the model's process, and their rows come back."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, groupby
from typing import Any, NamedTuple

import numpy

from imkern.runtime.serving.batcher import Job
from imkern.runtime.serving.link import Link
from imkern.runtime.serving.site import Site
from imkern.runtime.serving.windows import Windows


class Sender:
    """The front end's side."""

    def __init__(self, link: Link) -> None:
        self.link, self._counter = link, count()
        self._jobs, self._numbers = dict[int, Job](), dict[Job, int]()
        link.listeners["finished"] = self._on_finished

    def submit(self, generation: int, jobs: Sequence[Job]) -> None:
        entries, pieces = [], list[bytes]()
        for job in jobs:
            self._numbers[job] = number = next(self._counter)
            self._jobs[number] = job
            lengths, prompt_length, every_token, ids, types = job.windows
            entries.append((number, lengths, prompt_length, every_token, len(ids), len(types)))
            pieces += ids, types
        self.link.tell("submit", (generation, entries), b"".join(pieces))

    def drop(self, job: Job) -> None:
        if (number := self._numbers.pop(job, None)) is not None:
            del self._jobs[number]
            self.link.tell("drop", number)

    def _on_finished(self, entries: list[Any], data: bytes) -> None:
        jobs, start = [], 0
        for number, queue_s, inference_s, failure, shape, dtype in entries:
            rows = numpy.ndarray[Any, Any](shape, dtype, data, start)
            start += rows.nbytes
            if job := self._jobs.pop(number, None):  # else it was dropped meanwhile
                del self._numbers[job]
                job.rows, job.failure = rows, failure
                job.queue_s, job.inference_s = queue_s, inference_s
                jobs.append(job)
        for tell, same in groupby(jobs, lambda job: job.finished):
            tell([*same])


class RemoteBatcher(NamedTuple):
    """Stands for the batcher of one generation."""

    sender: Sender
    generation: int
    width: int
    waiting: int = 0

    def submit(self, jobs: Sequence[Job]) -> None:
        self.sender.submit(self.generation, jobs)

    def drop(self, job: Job) -> None:
        self.sender.drop(job)

    async def is_healthy(self) -> bool:
        return bool(await self.sender.link.ask("is_healthy", self.generation))

    def close(self) -> None:
        """The model's process closes its own."""


class Receiver:
    """The model's side, for one front end."""

    def __init__(self, link: Link, site: Site) -> None:
        self._link, self._site, self._loop = link, site, asyncio.get_running_loop()
        self._jobs, self._numbers = dict[int, Job](), dict[Job, int]()
        link.listeners |= {"submit": self._on_submit, "drop": self._on_drop}
        link.responders["is_healthy"] = self._is_healthy

    async def _is_healthy(self, generation: int) -> bool:
        return await self._site.services[generation].batcher.is_healthy()

    def _on_submit(self, content: tuple[int, list[Any]], data: bytes) -> None:
        (generation, entries), jobs, end = content, [], 0
        for number, lengths, prompt_length, every_token, id_bytes, type_bytes in entries:
            start, middle, end = end, end + id_bytes, end + id_bytes + type_bytes
            ids, types = data[start:middle], data[middle:end]
            job = Job(Windows(lengths, prompt_length, every_token, ids, types), self._finish_soon)
            self._jobs[number], self._numbers[job] = job, number
            jobs.append(job)
        self._site.services[generation].batcher.submit(jobs)

    def _on_drop(self, number: int, data: bytes) -> None:
        if job := self._jobs.pop(number, None):
            del self._numbers[job]
            self._site.current.service.batcher.drop(job)

    def _finish_soon(self, jobs: list[Job]) -> None:
        with suppress(RuntimeError):  # the loop is closed, and so the front end is gone
            self._loop.call_soon_threadsafe(self._finish, jobs)

    def _finish(self, jobs: list[Job]) -> None:
        entries, pieces = [], []
        for job in jobs:
            if (number := self._numbers.pop(job, None)) is not None:
                del self._jobs[number]
                rows = job.rows
                entries.append(
                    (number, job.queue_s, job.inference_s, job.failure, rows.shape, rows.dtype.char)
                )
                pieces.append(rows.tobytes())
        self._link.tell("finished", entries, b"".join(pieces))
