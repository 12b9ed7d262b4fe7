"""From a request's texts to the model's outputs: admission, batching and counting."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy

from imkern.errors import ImkernError
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.encoder import Encoded
from imkern.runtime.predict.heads import Answer, Flagged, Head, Reranker
from imkern.runtime.predict.tagger import Tagger
from imkern.runtime.predict.text_model import Input, TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.serving import encoding, openai_ids
from imkern.runtime.serving.batcher import Batcher
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import STAGES, Metrics
from imkern.runtime.serving.protocol import Body, OpenAIEmbed, RefusalError, Source, check_count

# A model that is not one plan is given padded batches. A batch goes in parts if its padded size is
# more than this many budgets.
_PADDING = 4
_KINDS: dict[type, str] = {Reranker: "reranker", Tagger: "tagger", Vectors: "embedding"}
_PLACE_CHARACTERS = 4096  # a long text takes a place in the queue for each so many
_SHARES = 16  # one request takes at most one share of the places
_LARGE = 32768  # characters, from which a request's work is kept out of the others' way


class Result(NamedTuple):
    head: Head  # as the request asked for it
    values: list[Floats]  # each text's logits or vectors
    answers: list[Answer]
    tokens: int
    seconds: dict[str, float]  # by stage
    truncated: list[int]  # indices of the texts that were truncated


class Service:
    """Answers requests from one event loop. It has run the model once by the time it is made."""

    def __init__(self, model: TextModel, limits: Limits, metrics: Metrics) -> None:
        self.model, self.limits, self.metrics = model, limits, metrics
        self.budget = limits.max_batch_tokens or model.batch_tokens
        self.kind, self._accepted = _KINDS.get(type(model.head), "classifier"), 0
        self._reads_whole = isinstance(model.head, Tagger | Flagged)
        self._probe, self._failing = [Input(model.encoder.tokens([("ready",)])[0])], False
        # A thread for small requests, and one for large.
        self._tokenizers = [ThreadPoolExecutor(1, "imkern-tokenizer") for _ in range(2)]
        run = partial(model.run, share=_PADDING * self.budget / model.batch_tokens)
        self._batcher = Batcher(run, self.budget, metrics, model.runner.callers)
        try:
            (outputs,) = self._batcher.submit(self._probe).result().rows
            if not numpy.isfinite(outputs).all():
                raise RefusalError("inference", "Its outputs are not finite.")
        except RefusalError as error:
            self.close()
            raise ImkernError(f"The model fails on its first text. {error}") from error
        self.described = self.kind
        if isinstance(model.head, Vectors):
            self.described += f" of {len(outputs[: model.head.kept_width])} numbers"

    @property
    def waiting(self) -> int:
        return self._batcher.waiting

    def is_idle(self) -> bool:
        return not self._accepted

    def close(self) -> None:
        for thread in self._tokenizers:
            thread.shutdown()
        self._batcher.close()

    async def check_health(self) -> None:
        """After a failure, the model must answer again: a GPU's error can be lasting."""
        try:
            if self._failing:
                await asyncio.wrap_future(self._batcher.submit(self._probe))
        except RefusalError as error:
            raise RefusalError("unhealthy", "unhealthy") from error
        self._failing = False

    async def convert(self, body: Body) -> object:
        """Tokenizes or decodes."""
        with self._admitting(sources := body.sources()):
            self._check_whole(size := _characters(sources), "request")
            model, thread = encoding.as_asked(self.model, body), self._tokenizers[size > _LARGE]
            return await asyncio.wrap_future(thread.submit(encoding.convert, model, sources, body))

    async def answer(self, body: Body) -> Result:
        with self._admitting(work := body.work(self.limits)):
            start, sources = time.perf_counter(), body.sources()
            if isinstance(body, OpenAIEmbed):
                ends = self._probe[0].tokens.ids
                work = sources = await openai_ids.as_meant(sources, body.model, ends)
            is_large = self._checked_size(body, work) > _LARGE
            model, truncate = encoding.as_asked(self.model, body), body.options.truncate
            may_truncate = self.limits.auto_truncate if truncate is None else truncate
            future = self._tokenizers[is_large].submit(
                encoding.encode, model, sources, may_truncate
            )
            inputs = model.inputs(texts := await asyncio.wrap_future(future))
            tokenizing = time.perf_counter() - start
            body.check(lengths := [len(window.tokens.ids) for window in inputs])
            try:
                rows, waiting, running = await asyncio.wrap_future(self._batcher.submit(inputs))
            except RefusalError:
                self._failing = True
                raise
            answered = partial(self._answered, model, texts, rows)
            values, answers = await asyncio.to_thread(answered) if is_large else answered()
        seconds = dict(zip(STAGES, (tokenizing, waiting, running), strict=True))
        truncated = [number for number, text in enumerate(texts) if text.truncated]
        return Result(model.head, values, answers, sum(lengths), seconds, truncated)

    def _answered(
        self, model: TextModel, texts: Sequence[Encoded], rows: Sequence[Floats]
    ) -> tuple[list[Floats], list[Answer]]:
        """From the rows of the texts' windows. It counts them in the metrics."""
        if not all(numpy.isfinite(row).all() for row in rows):
            raise RefusalError("inference", "The model's outputs are not finite.")
        metrics, head = self.metrics, model.head
        answers = head.answers(texts, values := model.joined(texts, rows))
        windows = [window.ids for text in texts for window in text.windows]
        for ids in windows:
            metrics.input_length.observe(len(ids))
        metrics.tokens.inc(sum(map(len, windows)))
        metrics.unknown.inc(sum(ids.count(model.encoder.tokenizer.unknown_id) for ids in windows))
        metrics.truncated.inc(sum(text.truncated for text in texts))
        labels = Counter(label for answer in answers for label in head.given_labels(answer))
        for label, count in labels.items():
            metrics.labels.labels(label).inc(count)
        return values, answers

    @contextmanager
    def _admitting(self, sources: Sequence[Source]) -> Iterator[None]:
        """Holds a request's places in the queue."""
        if not sources or not all(map(_has_content, sources)):
            raise RefusalError("empty", "The request has no text, or an empty one. Leave that out.")
        check_count(len(sources), self.limits)
        room = self.limits.max_concurrent_requests
        wanted = len(sources) + _characters(sources) // _PLACE_CHARACTERS
        places = min(wanted, max(room // _SHARES, 1))
        if self._accepted + places > room:
            raise RefusalError("overloaded", "Model is overloaded")
        self._accepted += places
        try:
            yield
        finally:
            self._accepted -= places

    def _checked_size(self, body: Body, sources: Sequence[Source]) -> int:
        """A body's size does not bound this, since a query is read again with each text."""
        if (size := _characters(sources)) > (most := 2 * self.limits.payload_limit):
            raise RefusalError(
                "payload",
                f"The texts have {size} characters, if any query is counted once for each. Send "
                f"at most {most} at a time.",
            )
        if self._reads_whole:
            self._check_whole(max(_characters([source]) for source in sources), "text")
            if body.options.truncation_direction:
                advice = "This model cuts no text. Leave out `truncation_direction`."
                raise RefusalError("validation", advice)
        return size

    def _check_whole(self, size: int, what: str) -> None:
        if size > (most := self.limits.max_text_characters):
            raise RefusalError(
                "payload", f"A {what} has a length of {size}. Send it in parts of at most {most}."
            )


def _characters(sources: Sequence[Source]) -> int:
    """An id counts as one."""
    return sum(len(parts) if isinstance(parts, list) else sum(map(len, parts)) for parts in sources)


def _has_content(source: Source) -> bool:
    return bool(source) if isinstance(source, list) else any(source)
