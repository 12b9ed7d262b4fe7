"""The one road from texts to answers: an encoder, a runner and a head."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple, Self, TypeVar

import numpy

from imkern.errors import ImkernError, warn_slower
from imkern.runtime import backends
from imkern.runtime.data.row import Item, Text, in_groups
from imkern.runtime.display import quoted
from imkern.runtime.engine.request import MAX_TEXTS
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.encoder import Encoded, Encoder
from imkern.runtime.predict.heads import Answer, Head
from imkern.runtime.predict.runner import Runner, request_of
from imkern.runtime.predict.shards import ALONE, Shard
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.text.tokenizer import Tokens

Advance = Callable[[int], object]  # is told how many more are done
TRUNCATED = "truncated"
_GROUP = 2048  # sequences that are sorted into batches together
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 16384  # enough for the products, and little padding


class Input(NamedTuple):
    """A window, with all else that its outputs depend on."""

    tokens: Tokens
    prompt_length: int = 0
    every_token: bool = False  # whether an embedder gives its tokens' vectors


def unnoticed(done: int) -> None:
    """An `Advance` for work that shows no progress."""


class TextModel:
    """Any thread may call it. A change gives a copy."""

    def __init__(self, encoder: Encoder, runner: Runner, head: Head, shard: Shard = ALONE) -> None:
        self.encoder, self.runner, self.head, self.shard = encoder, runner, head, shard

    @property
    def model(self) -> Any:
        return self.runner.model

    @property
    def device(self) -> str:
        return str(self.model.device)

    @property
    def max_length(self) -> int:
        return self.encoder.max_length

    def changed(
        self,
        *,
        encoder: Encoder | None = None,
        runner: Runner | None = None,
        head: Head | None = None,
        shard: Shard | None = None,
    ) -> Self:
        other = copy.copy(self)
        other.encoder, other.runner = encoder or self.encoder, runner or self.runner
        other.head, other.shard = head or self.head, shard or self.shard
        return other

    def alone(self) -> Self:
        """Returns a copy for passes that no other process takes part in."""
        return self.changed(shard=ALONE)

    def snapshot(self, precision: str | None, backend: str, graphs: bool = False) -> Self:
        """As `frozen`, but it raises `UnfusableError` where that falls back."""
        limits = (MAX_TEXTS, self.max_length) if graphs else None
        return self.changed(runner=self.runner.snapshot(precision, backend, limits))

    def frozen(
        self, precision: str | None = None, backend: str = "auto", graphs: bool = False
    ) -> Self:
        """Returns a copy that infers on a snapshot, by default in the model's own precision.

        With `graphs`, batches on a GPU replay CUDA graphs.
        """
        try:
            return self.snapshot(precision, backend, graphs)
        except UnfusableError as error:
            problem = f"The kernels cannot run {self.model.name_or_path or 'this model'}: {error}"
        if precision or backend != "auto":
            raise ImkernError(
                f"{problem}. Leave out {'--precision' if precision else '--backend'}."
            )
        warn_slower(f"{problem}, so transformers does")
        return self

    def in_int8(self, backend: str) -> Self | None:
        """A snapshot for a search that only ranks texts, where int8 is known to be faster."""
        if backends.resolve(backend, self.device) == "cpu":
            with suppress(UnfusableError):
                return self.snapshot("int8", backend)
        return None

    def groups(self, texts: Iterable[Item]) -> Iterator[list[Item]]:
        """Texts or rows, as many at a time as bounds the memory that their tokens take."""
        return in_groups(texts, max(_GROUP // self.head.inputs_per_text, 1))

    def encode(self, texts: Sequence[Text]) -> list[Encoded]:
        return self.head.encode(self.encoder, texts)

    def inputs(self, encoded: Iterable[Encoded]) -> list[Input]:
        """The windows of these texts, in order."""
        pooled = isinstance(self.head, Vectors)
        rest = self.encoder.prompt_length if pooled else 0, pooled and self.head.per_token
        return [Input(window, *rest) for text in encoded for window in text.windows]

    def joined(self, encoded: Iterable[Encoded], outputs: Iterable[Floats]) -> list[Floats]:
        """Each text's logits or vector, from the outputs for `inputs(encoded)`."""
        each = iter(outputs)
        return [self.head.join(text, [*islice(each, len(text.windows))]) for text in encoded]

    def values(self, encoded: Sequence[Encoded], advance: Advance = unnoticed) -> list[Floats]:
        """Each text's logits or vector."""
        inputs, firsts = self.inputs(encoded), (text.windows[0] for text in encoded)
        outputs = self.run(inputs, advance, None if advance is unnoticed else Counter(firsts))
        if outputs and not numpy.isfinite(numpy.concatenate(outputs)).all():
            finite = [bool(numpy.isfinite(output).all()) for output in outputs]
            raise self.not_finite(inputs[finite.index(False)].tokens)
        return self.joined(encoded, outputs)

    def answers(self, texts: Sequence[Text], advance: Advance = unnoticed) -> list[Answer]:
        """What the head says of each text, and whether that was truncated."""
        encoded = self.encode(texts)
        answers = self.head.answers(encoded, self.values(encoded, advance)) if texts else []
        return [
            answer | self.head.fields(text.text) | {TRUNCATED: text.truncated}
            for answer, text in zip(answers, encoded, strict=True)
        ]

    def truncation_notice(self, texts: int) -> str:
        return f"Texts truncated to {self.max_length} tokens: {texts}."

    def not_finite(self, tokens: Tokens) -> ImkernError:
        said = quoted([self.encoder.tokenizer.decode(tokens.ids)])
        return ImkernError(
            f"The outputs of {self.model.name_or_path or 'the model'} are not finite on "
            f"{said}. Its weights are damaged, or it overflows in this precision."
        )

    @property
    def batch_tokens(self) -> int:
        return _CPU_BATCH_TOKENS if self.device == "cpu" else _GPU_BATCH_TOKENS

    def batches(self, tokens: Sequence[Tokens], share: float = 1) -> Iterator[list[int]]:
        """Indices into `tokens`. `share` scales a batch, as for work that keeps activations."""
        budget, real, pads = share * self.batch_tokens, 0, self.runner.pads
        batch: list[int] = []
        for i in sorted(range(len(tokens)), key=lambda i: len(tokens[i].ids)):
            length = len(tokens[i].ids)
            if batch and ((len(batch) + 1) * length if pads else real + length) > budget:
                yield batch
                batch, real = [], 0
            batch.append(i)
            real += length
        if batch:
            yield batch

    def passes(
        self, inputs: Iterable[Input], share: float = 1
    ) -> Iterator[list[tuple[Input, Floats]]]:
        """Runs this process's batches. Each input runs once."""
        distinct = sorted(dict.fromkeys(inputs), key=lambda given: given.every_token)
        for every_token, group in groupby(distinct, lambda given: given.every_token):
            same = [*group]
            for chosen in self.shard.of(self.batches([given.tokens for given in same], share)):
                batch = [same[i] for i in chosen]
                tokens, skipped, _ = zip(*batch, strict=True)
                request = request_of(tokens, skipped, every_token)
                rows = self.runner(request).astype(self.head.dtype, copy=False)
                by_token = every_token or self.head.per_token
                parts = numpy.split(rows, request.offsets[1:-1]) if by_token else rows
                yield [*zip(batch, parts, strict=True)]

    def run(
        self,
        inputs: Sequence[Input],
        advance: Advance = unnoticed,
        counts: Counter[Tokens] | None = None,
        share: float = 1,
    ) -> list[Floats]:
        """The outputs for each input. `counts` says how many texts each window stands for."""
        found: dict[Input, Floats] = {}
        for batch in self.passes(inputs, share):
            found.update(batch)
            if counts:
                advance(self.shard.count * sum(counts[given.tokens] for given, _ in batch))
        if self.shard.count > 1 and inputs:
            found = self._from_all_processes([*dict.fromkeys(inputs)], found)
        return [found[given] for given in inputs]

    def _from_all_processes(
        self, inputs: Sequence[Input], own: dict[Input, Floats]
    ) -> dict[Input, Floats]:
        # The first process has the first batch, and another may have none.
        width = self.shard.first(numpy.array([next(iter(own.values())).shape[-1] if own else 0]))
        counts = [len(given.tokens.ids) if self.head.per_token else 1 for given in inputs]
        rows = numpy.zeros((sum(counts), int(width[0])), self.head.dtype)
        parts = numpy.split(rows, numpy.cumsum(counts[:-1])) if self.head.per_token else rows
        found = dict(zip(inputs, parts, strict=True))
        for given, outputs in own.items():
            found[given][...] = outputs
        self.shard.merged(rows)
        return found


AnyModel = TypeVar("AnyModel", bound=TextModel)
