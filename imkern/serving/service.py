"""From a request's texts to the model's outputs: admission, batching and counting."""

import asyncio
import copy
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy
import torch

from imkern.errors import ImkernError
from imkern.predict.classifier import Classifier
from imkern.predict.embedder import Embedder
from imkern.predict.heads import MultiLabel, Reranker, Tagger
from imkern.serving import openai_ids
from imkern.serving.batcher import Batcher, Input, Row
from imkern.serving.encoding import Encoded, Encoder
from imkern.serving.limits import Limits
from imkern.serving.metrics import STAGES, Metrics
from imkern.serving.protocol import Body, Decode, OpenAIEmbed, RefusalError, Source, check_count

# A model that is not one plan is given padded batches. A batch goes in parts if its padded size is
# more than this many budgets.
_PADDING = 4
_KINDS: dict[type, str] = {Reranker: "reranker", Tagger: "tagger"}
_PLACE_CHARACTERS = 4096  # a long text takes a place in the queue for each so many
_SHARES = 16  # one request takes at most one share of the places
_LARGE = 32768  # characters, from which a request's work is kept out of the others' way


class Result(NamedTuple):
    values: list[Any]  # for each text: its outputs, its tokens' vectors, or its entities
    tokens: int
    seconds: dict[str, float]  # by stage
    cut: list[int]  # indices of the texts that were truncated


class Service:
    """Answers requests from one event loop. It has run the model once by the time it is made."""

    def __init__(
        self,
        model: Classifier | Embedder,
        limits: Limits,
        metrics: Metrics,
        certified: bool = False,
        prompt: str | None = None,
    ) -> None:
        """The last two are as in `Encoder`."""
        self.model, self.limits, self.metrics = model, limits, metrics
        self.budget = limits.max_batch_tokens or model.batch_tokens
        self.kind = "embedding"
        if isinstance(model, Classifier):
            self.kind = _KINDS.get(type(model.head), "classifier")
        self._encoder, self._accepted = Encoder(model, limits, certified, prompt), 0
        self._reads_whole = isinstance(model, Classifier) and bool(
            model.head.per_token or model.window
        )
        self._unknown = model.tokenizer.unk_token_id
        self._probe, self._failing = [Input(model.encode([("ready",)])[0][0])], False
        # A thread for small requests and one for large. The side to truncate is a setting of the
        # tokenizer, so each has its own.
        self._tokenizers = [ThreadPoolExecutor(1, "imkern-tokenizer") for _ in range(2)]
        (other := copy.copy(model)).tokenizer = copy.deepcopy(model.tokenizer)
        self._encoders = self._encoder, Encoder(other, limits, certified, prompt)
        # While one thread waits for a GPU, a second prepares and sends the next batch.
        threads = 2 if model.engine and model.engine.graphs else 1
        self._batcher = Batcher(self._run, self.budget, metrics, threads)
        try:
            if not numpy.isfinite(self._batcher.submit(self._probe).result().rows).all():
                raise RefusalError("inference", "Its outputs are not finite.")
        except RefusalError as error:
            self.close()
            raise ImkernError(f"The model fails on its first text. {error}") from error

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
            encoder = self._encoders[size > _LARGE]
            work: Any = encoder.decode if isinstance(body, Decode) else encoder.tokenize
            thread = self._tokenizers[size > _LARGE]
            return await asyncio.wrap_future(thread.submit(work, sources, body))

    async def answer(self, body: Body) -> Result:
        with self._admitting(sources := body.sources()):
            start = time.perf_counter()
            if isinstance(body, OpenAIEmbed):
                sources = await openai_ids.as_meant(sources, body.model, self._probe[0].tokens.ids)
            is_large = self._checked_size(body, sources) > _LARGE
            thread, encode = self._tokenizers[is_large], self._encoders[is_large].encode
            texts = await asyncio.wrap_future(thread.submit(encode, sources, body))
            tokenizing = time.perf_counter() - start
            inputs = [window for text in texts for window in text.inputs]
            body.check(lengths := [len(window.tokens.ids) for window in inputs])
            try:
                rows, waiting, running = await asyncio.wrap_future(self._batcher.submit(inputs))
            except RefusalError:
                self._failing = True
                raise
            if is_large:
                values = await asyncio.to_thread(self._values, texts, rows)
            else:
                values = self._values(texts, rows)
        seconds = dict(zip(STAGES, (tokenizing, waiting, running), strict=True))
        cut = [number for number, text in enumerate(texts) if text.cut]
        return Result(values, sum(lengths), seconds, cut)

    def _values(self, texts: Sequence[Encoded], rows: Sequence[Row]) -> list[Any]:
        """Each text's answer from the rows of its windows. It counts them in the metrics."""
        if not all(numpy.isfinite(row).all() for row in rows):
            raise RefusalError("inference", "The model's outputs are not finite.")
        metrics, each = self.metrics, iter(rows)
        values = [text.answer([*islice(each, len(text.inputs))]) for text in texts]
        windows = [window.tokens.ids for text in texts for window in text.inputs]
        for ids in windows:
            metrics.input_length.observe(len(ids))
        metrics.tokens.inc(sum(map(len, windows)))
        metrics.unknown.inc(sum(ids.count(self._unknown) for ids in windows))
        metrics.truncated.inc(sum(text.cut for text in texts))
        for label, count in Counter(self._labels(values)).items():
            metrics.labels.labels(label).inc(count)
        return values

    def _labels(self, values: list[Any]) -> list[str]:
        if self.kind == "tagger":
            return [entity["entity_group"] for text in values for entity in text]
        if self.kind != "classifier":
            return []
        head: Any = getattr(self.model, "head", None)
        if isinstance(head, MultiLabel):
            chosen = (numpy.stack(values) > head.thresholds.numpy()).nonzero()[1]
        else:
            chosen = (numpy.stack(values) - head.offsets).argmax(1)
        return [head.classes.names[number] for number in chosen]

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

    @torch.no_grad()
    def _run(self, inputs: Sequence[Input]) -> list[Any]:
        model, found = self.model, dict[int, Any]()
        for every_token in {one.every_token for one in inputs}:
            same = [i for i, one in enumerate(inputs) if one.every_token == every_token]
            share = _PADDING * self.budget / model.batch_tokens
            for part in model.batches([inputs[i].tokens for i in same], share):
                values = self._outputs([inputs[same[i]] for i in part])
                found.update(zip((same[i] for i in part), values, strict=True))
        return [found[i] for i in range(len(inputs))]

    def _outputs(self, inputs: Sequence[Input]) -> Any:
        model, batch = self.model, [one.tokens for one in inputs]
        if isinstance(model, Embedder) and inputs[0].every_token:
            return [one.float().cpu().numpy() for one in model.token_vectors(batch)]
        if isinstance(model, Embedder):
            return model.embed(batch, [one.prompt_length for one in inputs]).float().cpu().numpy()
        values, lengths = model.forward(batch), [len(one.ids) for one in batch]
        if not model.head.per_token:
            return values.float().cpu().numpy()
        if values.dim() == 3:  # padded
            values = values[model.collate(batch)["attention_mask"].bool()]
        return [one.numpy() for one in values.float().cpu().split(lengths)]


def _characters(sources: Sequence[Source]) -> int:
    """An id counts as one."""
    return sum(len(parts) if isinstance(parts, list) else sum(map(len, parts)) for parts in sources)


def _has_content(source: Source) -> bool:
    return bool(source) if isinstance(source, list) else any(source)
