"""From texts to a model's inputs, in batches of like length."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import accumulate, chain, count, repeat
from typing import Any, NamedTuple, Self

import numpy
import torch
from torch import Tensor

from imkern.data.rows import Text
from imkern.engine.frozen import Engine
from imkern.engine.request import MAX_TEXTS, Request
from imkern.engine.spec import ModelSpec
from imkern.errors import ImkernError, warn_slower
from imkern.hf.checkpoint import Checkpoint
from imkern.hf.families import NO_LIMIT, UnfusableError, position_limit
from imkern.kernels import backends

Batch = dict[str, Tensor]
_BATCH_TOKENS = {"cpu": 1024}  # enough for the products, and little padding
_DEVICE_BATCH_TOKENS = 16384
_UNNAMED_LENGTH = 2048  # for a model with no limit, whose tokenizer names none either
_MOST_CHARACTERS = 100  # for each token that is kept; the rest is cut before tokenizing


class Tokens(NamedTuple):
    """All that a model sees of a row."""

    ids: tuple[int, ...]
    types: tuple[int, ...] | None


def request_of(tokens: Sequence[Tokens], skipped: Sequence[int] | None = None) -> Request:
    offsets = numpy.fromiter(accumulate((len(one.ids) for one in tokens), initial=0), numpy.int64)

    def joined(rows: Iterable[Any]) -> Any:
        return numpy.fromiter(chain.from_iterable(rows), numpy.int64, offsets[-1])

    types = None if tokens[0].types is None else joined(one.types for one in tokens)
    prompts = None if skipped is None else numpy.array(skipped)
    return Request(offsets, joined(one.ids for one in tokens), types, skipped=prompts, to_host=True)


class TextModel:
    """A model with its tokenizer, and the length at which texts are cut.

    `model` is one of transformers, or a `Checkpoint`, which answers only once it is `frozen`.
    """

    engine: Engine | None = None  # if it is frozen, and one plan has all of it
    precision: str | None = None  # of a snapshot, if one was chosen
    # A lock, where threads share it: a call changes the tokenizer's settings, and `padding_of` the
    # model's.
    exclusive: AbstractContextManager[Any] = nullcontext()

    def __init__(self, model: Any, tokenizer: Any, max_length: int | None) -> None:
        limit, least = position_limit(model), tokenizer.num_special_tokens_to_add(pair=True) + 2
        if max_length is None:
            max_length = min(limit, tokenizer.model_max_length)
            max_length = _UNNAMED_LENGTH if max_length == NO_LIMIT else max_length
        if not isinstance(max_length, int) or not least <= max_length <= limit:
            raise ImkernError(
                f"max_length={max_length!r} is outside this model's range of {least} to {limit}."
            )
        self.model, self.tokenizer, self.max_length = model, tokenizer, max_length

    def on(self, model: Any, engine: Engine | None = None) -> Self:
        """Returns a copy that runs another model, with the same tokenizer and length."""
        other = copy.copy(self)
        other.model, other.engine = model, engine
        return other

    def _spec(self, checkpoint: Checkpoint) -> ModelSpec:
        return checkpoint.spec

    def snapshot(self, precision: str | None, backend: str, graphs: bool = False) -> Self:
        """As `frozen`, but it raises `UnfusableError` where that falls back."""
        model, limits = self.model, (MAX_TEXTS, self.max_length) if graphs else None
        if isinstance(model, Checkpoint):
            engine = Engine(self._spec(model), model.device, precision, backend, limits)
            other = self.on(model.without_weights(), engine)
        else:
            from imkern.hf.optimized import Frozen  # slow to import, and a checkpoint does without

            fast = Frozen(model, precision, backend, limits)
            outline = fast.engine.outline
            direct = fast.whole and not outline.hidden and outline.embeddings.words is not None
            other = self.on(fast, fast.engine if direct else None)
        other.precision = precision
        return other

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
        """A snapshot for a search that only ranks texts. None where there is no int8."""
        if backends.resolve(backend, self.model.device) == "cpu":
            with suppress(UnfusableError):
                return self.snapshot("int8", backend)
        return None

    def encode(self, texts: Sequence[Text]) -> tuple[list[Tokens], list[bool]]:
        """Each text's tokens, and whether it was truncated."""
        most = _MOST_CHARACTERS * self.max_length
        left = self.tokenizer.truncation_side == "left"
        inputs = [tuple(part[-most:] if left else part[:most] for part in text) for text in texts]
        if not inputs:
            return [], []
        encoded = self._tokenize(inputs, truncation=True, max_length=self.max_length)
        ids, types = encoded["input_ids"], encoded.get("token_type_ids") or [None] * len(texts)
        truncated = [kept != tuple(text) for kept, text in zip(inputs, texts, strict=True)]
        for i in (i for i, row in enumerate(ids) if len(row) == self.max_length):
            if encoded.encodings:
                truncated[i] |= bool(encoded.encodings[i].overflowing)
            else:  # a tokenizer in Python keeps no record of what it cut
                truncated[i] |= len(self._tokenize([inputs[i]])["input_ids"][0]) > self.max_length
        pairs = zip(ids, types, strict=True)
        return [Tokens(tuple(row), kinds and tuple(kinds)) for row, kinds in pairs], truncated

    def _tokenize(self, texts: Sequence[Text], **options: int) -> Any:
        inputs = [text if len(text) > 1 else text[0] for text in texts]
        with self.exclusive:
            return self.tokenizer(inputs, return_attention_mask=False, verbose=False, **options)

    @property
    def _pads_left(self) -> bool:
        return getattr(self.model.config, "summary_type", None) == "last"  # as XLNet reads

    def collate(self, tokens: Sequence[Tokens]) -> Batch:
        lengths = numpy.array([len(one.ids) for one in tokens])
        real = numpy.arange(lengths.max()) < lengths[:, None]
        if self._pads_left:
            real = real[:, ::-1]
        device = self.model.device

        def padded(values: Iterable[int], filler: int) -> Tensor:
            table = numpy.full(real.shape, filler, numpy.int64)
            table[real] = numpy.fromiter(values, numpy.int64, lengths.sum())
            return torch.from_numpy(table).to(device)

        batch = {
            "input_ids": padded(chain(*(one.ids for one in tokens)), self._filler(tokens)),
            "attention_mask": padded(repeat(1), 0),
        }
        if tokens[0].types is not None:
            batch["token_type_ids"] = padded(chain(*(one.types or () for one in tokens)), 0)
        return batch

    def _filler(self, tokens: Sequence[Tokens]) -> int:
        """A decoder reads its last token that is not padding, and GPT-2 names no padding."""
        if (named := getattr(self.model.config, "pad_token_id", None)) is not None:
            return int(named)
        last = {one.ids[-1] for one in tokens}
        return next(i for i in count() if i not in last)

    @property
    def batch_tokens(self) -> int:
        return _BATCH_TOKENS.get(self.model.device.type, _DEVICE_BATCH_TOKENS)

    def batches(self, tokens: Sequence[Tokens], share: float = 1) -> Iterator[list[int]]:
        """Indices into `tokens`. `share` scales a batch, as for work that keeps activations."""
        budget, real = share * self.batch_tokens, 0
        batch: list[int] = []
        for i in sorted(range(len(tokens)), key=lambda i: len(tokens[i].ids)):
            length = len(tokens[i].ids)
            if batch and (real + length if self.engine else (len(batch) + 1) * length) > budget:
                yield batch
                batch, real = [], 0
            batch.append(i)
            real += length
        if batch:
            yield batch


def cutting_at(tokenizer: Any, max_length: int) -> Any:
    """A copy, which once saved cuts texts at this length and on its present side in any runtime."""
    other, side = copy.deepcopy(tokenizer), tokenizer.truncation_side
    other.model_max_length, other.init_kwargs["truncation_side"] = max_length, side
    other.init_kwargs.pop("max_length", None)
    if other.is_fast:
        other.backend_tokenizer.enable_truncation(max_length, direction=side)
    return other
