"""From a request's texts to what is said of them.

Requests that arrive together are tokenized in one call, and those that leave a batch together go
through the head in one. So each has one future, and no task or thread of its own.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from imkern.runtime.predict.heads import Flagged, Reranker
from imkern.runtime.predict.tagger import Tagger
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.serving import admission, encoding, openai_ids
from imkern.runtime.serving.admission import Places
from imkern.runtime.serving.batcher import Batcher, Batches, Job, budget_of
from imkern.runtime.serving.encoding import Tokenized
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import Metrics
from imkern.runtime.serving.protocol import Body, OpenAIEmbed, RefusalError, Source
from imkern.runtime.serving.results import Ran, Result, results_of

_KINDS: dict[type, str] = {Reranker: "reranker", Tagger: "tagger", Vectors: "embedding"}
# In characters. The event loop tokenizes a small request itself, which is quicker than handing it
# to a thread. A large one's work is kept out of all others' way.
_SMALL, _LARGE = 4096, 32768
_SMALL_WITH_SPELLING = 256  # whose search can take a hundred times as long as tokenizing


class _Call:
    """One request on its way. Its future gives its result, or for a large one None."""

    tokenized: Tokenized  # once it is submitted
    job: Job

    def __init__(self, body: Body, model: TextModel, sources: list[Source], size: int) -> None:
        """`model` is as the request asked for it."""
        self.body, self.model, self.sources, self.is_large = body, model, sources, size > _LARGE
        self.kind = model, body.activation  # calls of one kind share work
        self.since = time.perf_counter()
        self.future: asyncio.Future[Result | None] = asyncio.get_running_loop().create_future()

    def ran(self) -> Ran:
        job = self.job
        return Ran(self.tokenized, job.rows, (job.since - self.since, job.queue_s, job.inference_s))


class Service:
    """Answers requests from one event loop."""

    def __init__(
        self,
        model: TextModel,
        limits: Limits,
        metrics: Metrics,
        batcher: Batches | None = None,
        places: Places | None = None,
    ) -> None:
        """A front end has its `batcher` in another process, and shares its `places`."""
        self.model, self.limits, self.metrics = model, limits, metrics
        self.kind, self.users = _KINDS.get(type(model.head), "classifier"), 0
        self.batcher = batcher or Batcher(model, budget_of(model, limits), metrics)
        self._places, self._variants = places or Places(limits), encoding.Variants(model)
        self._reads_whole = isinstance(model.head, Tagger | Flagged)
        self._small = _SMALL_WITH_SPELLING if model.encoder.tokenizer.spelling else _SMALL
        self._own_ids = model.encoder.tokens([("ready",)])[0].ids
        self._tokenizers = [ThreadPoolExecutor(1, "imkern-tokenizer") for _ in ("others", "large")]
        self._arrived, self._running = list[_Call](), dict[Job, _Call]()

    @property
    def described(self) -> str:
        if not isinstance(head := self.model.head, Vectors):
            return self.kind
        width = self.batcher.width
        return f"{self.kind} of {min(width, head.kept_width or width)} numbers"

    def is_idle(self) -> bool:
        return not self._places.held

    def close(self) -> None:
        for thread in self._tokenizers:
            thread.shutdown()
        self.batcher.close()

    async def convert(self, body: Body) -> object:
        """Tokenizes or decodes."""
        size = sum(admission.sizes_of(sources := body.sources(), self.limits))
        places = self._places.take(len(sources), size)
        try:
            admission.check_whole(size, "request", self.limits)
            model, thread = self._variants.as_asked(body), self._tokenizers[size > _LARGE]
            return await asyncio.wrap_future(thread.submit(encoding.convert, model, sources, body))
        finally:
            self._places.give_back(places)

    async def answer(self, body: Body) -> Result:
        sources = body.sources()
        sizes = admission.sizes_of(body.work(sources, self.limits), self.limits)
        places = self._places.take(len(sizes), sum(sizes))
        try:
            if type(body) is OpenAIEmbed:
                sources = await openai_ids.as_meant(sources, body.model, self._own_ids)
                sizes = admission.sizes_of(sources, self.limits)
            size = self._checked_size(body, sizes)
            call = _Call(body, self._variants.as_asked(body), sources, size)
            self._loop = call.future.get_loop()
            if size <= self._small:
                if not self._arrived:
                    self._loop.call_soon(self._tokenize_arrived)
                self._arrived.append(call)
            else:
                work = self._tokenizers[call.is_large].submit(
                    encoding.encode, call.model, [sources]
                )
                self._submit([call], await asyncio.wrap_future(work))
            try:
                result = await call.future
            except asyncio.CancelledError:
                if hasattr(call, "job") and call.job in self._running:
                    del self._running[call.job]
                    self.batcher.drop(call.job)
                raise
            if result is None:
                results, labels = await asyncio.to_thread(results_of, *call.kind, [call.ran()])
                self._count([call], labels)
                return results[0]
            return result
        finally:
            self._places.give_back(places)

    def _checked_size(self, body: Body, sizes: list[int]) -> int:
        admission.check_total(size := sum(sizes), self.limits)
        if self._reads_whole:
            admission.check_whole(max(sizes), "text", self.limits)
            if body.options.truncation_direction:
                advice = "This model cuts no text. Leave out `truncation_direction`."
                raise RefusalError("validation", advice)
        return size

    def _tokenize_arrived(self) -> None:
        calls, self._arrived = self._arrived, []
        _by_kind(self._tokenize, calls)

    def _tokenize(self, calls: list[_Call]) -> None:
        self._submit(calls, encoding.encode(calls[0].model, [call.sources for call in calls]))

    def _submit(self, calls: list[_Call], tokenized: list[Tokenized]) -> None:
        """All of them, or none if one is refused."""
        for call, own in zip(calls, tokenized, strict=True):
            if own.truncated:
                asked = call.body.options.truncate
                allowed = self.limits.auto_truncate if asked is None else asked
                encoding.check_truncation(call.model, own.truncated, allowed)
            call.body.check(own.windows.lengths)
            call.tokenized, call.job = own, Job(own.windows, self._finish_soon)
        self._running.update(jobs := {call.job: call for call in calls})
        self.batcher.submit([*jobs])

    def _finish_soon(self, jobs: list[Job]) -> None:
        with suppress(RuntimeError):  # the loop is closed, and so their callers are gone
            self._loop.call_soon_threadsafe(self._finish, jobs)

    def _finish(self, jobs: list[Job]) -> None:
        calls = []
        for job in jobs:
            if (call := self._running.pop(job, None)) is None or call.future.done():
                continue  # its caller hung up
            if job.failure:
                call.future.set_exception(RefusalError("inference", job.failure))
            elif call.is_large:
                call.future.set_result(None)
            else:
                calls.append(call)
        _by_kind(self._conclude, calls)

    def _conclude(self, calls: list[_Call]) -> None:
        results, labels = results_of(*calls[0].kind, [call.ran() for call in calls])
        self._count(calls, labels)
        for call, result in zip(calls, results, strict=True):
            call.future.set_result(result)

    def _count(self, calls: list[_Call], labels: list[str]) -> None:
        metrics = self.metrics
        for call in calls:
            _, windows, truncated, unknown = call.tokenized
            for length in windows.lengths:
                metrics.input_length.observe(length)
            metrics.tokens.of[""] += windows.tokens
            metrics.unknown.of[""] += unknown
            metrics.truncated.of[""] += len(truncated)
        for label in labels:
            metrics.labels.of[label] += 1


def _by_kind(work: Callable[[list[_Call]], None], calls: Sequence[_Call]) -> None:
    """If the work fails for several calls, each goes alone, so only the one at fault fails."""
    kinds = defaultdict(list)
    for call in calls:
        if not call.future.done():
            kinds[call.kind].append(call)
    for same in kinds.values():
        try:
            work(same)
        except Exception as error:
            if len(same) == 1:
                same[0].future.set_exception(error)
            else:
                for call in same:
                    _by_kind(work, [call])
