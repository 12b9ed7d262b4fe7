"""Running any transformers classifier on rows of text, in batches of like length."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count, repeat
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from imkern.data.labels import Classes
from imkern.data.rows import Text
from imkern.models.loading import max_length as position_limit
from imkern.text import quoted

Batch = dict[str, Tensor]
_BATCH_TOKENS = {"cpu": 1024}  # enough for the products, and little padding
_DEVICE_BATCH_TOKENS = 16384
_MOST_LENGTH = 2048  # by default
_MOST_CHARACTERS = 100  # for each token that is kept; the rest is cut before tokenizing


class Tokens(NamedTuple):
    """All that a model sees of a row."""

    ids: tuple[int, ...]
    types: tuple[int, ...] | None


def check_head(model: PreTrainedModel) -> None:
    kind, problem = type(model).__name__, getattr(model.config, "problem_type", None)
    if not isinstance(model, PreTrainedModel) or not kind.endswith("ForSequenceClassification"):
        hint = " Call merge_and_unload() first." if hasattr(model, "merge_and_unload") else ""
        raise ValueError(f"A sequence classifier of transformers is needed, not a {kind}.{hint}")
    if problem == "regression" or len(model.config.id2label or ()) < 2:
        raise ValueError("This model has a regression head. imkern needs two or more classes.")
    if problem == "multi_label_classification":
        raise ValueError("This model has a multi-label head. imkern needs one label for a row.")


def classes_of(config: PreTrainedConfig, label_map: Mapping[Any, Any] | None = None) -> Classes:
    return Classes([name for _, name in sorted((config.id2label or {}).items())], label_map)


class Classifier:
    """A model with its tokenizer, its classes and the length at which texts are cut."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        max_length: int | None = None,
        label_map: Mapping[Any, Any] | None = None,
    ) -> None:
        check_head(model)
        limit, least = position_limit(model), tokenizer.num_special_tokens_to_add(pair=True) + 2
        if max_length is None:
            max_length = min(limit, tokenizer.model_max_length, _MOST_LENGTH)
        if not isinstance(max_length, int) or not least <= max_length <= limit:
            raise ValueError(
                f"max_length={max_length!r} is outside this model's range of {least} to {limit}."
            )
        self.model, self.tokenizer, self.max_length = model, tokenizer, max_length
        self.classes = classes_of(model.config, label_map)

    def on(self, model: PreTrainedModel) -> "Classifier":
        """The same, for a copy of the model."""
        other = copy.copy(self)
        other.model = model
        return other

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
        return self.tokenizer(inputs, return_attention_mask=False, verbose=False, **options)

    def collate(self, tokens: Sequence[Tokens]) -> Batch:
        lengths = numpy.array([len(one.ids) for one in tokens])
        real = numpy.arange(lengths.max()) < lengths[:, None]
        if getattr(self.model.config, "summary_type", None) == "last":  # as XLNet reads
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

    def batches(self, tokens: Sequence[Tokens], share: float = 1) -> Iterator[list[int]]:
        """Indices into `tokens`. `share` scales a batch down, for work that keeps activations."""
        budget = share * _BATCH_TOKENS.get(self.model.device.type, _DEVICE_BATCH_TOKENS)
        batch: list[int] = []
        for i in sorted(range(len(tokens)), key=lambda i: len(tokens[i].ids)):
            if batch and (len(batch) + 1) * len(tokens[i].ids) > budget:
                yield batch
                batch = []
            batch.append(i)
        if batch:
            yield batch

    @contextmanager
    def padding_of(self, tokens: Sequence[Tokens]) -> Iterator[None]:
        """Within the block, the model knows the padding that `collate` gives these rows."""
        config = self.model.config
        named, config.pad_token_id = getattr(config, "pad_token_id", None), self._filler(tokens)
        try:
            yield
        finally:
            config.pad_token_id = named

    def forward(self, tokens: Sequence[Tokens]) -> Tensor:
        """The logits of one batch."""
        with self.padding_of(tokens):
            logits: Tensor = self.model(**self.collate(tokens), return_dict=True).logits
        return logits

    def logits(
        self, tokens: Sequence[Tokens], advance: Callable[[int], object] = lambda rows: None
    ) -> Tensor:
        """[rows, classes], as fp64 on the CPU. `advance` is told of each batch's rows."""
        logits = self.unchecked_logits(tokens, advance)
        if not (finite := logits.isfinite().all(1)).all():
            ids = list(tokens[int(finite.byte().argmin())].ids)
            words = quoted([self.tokenizer.decode(ids, skip_special_tokens=True)])
            raise ValueError(
                f"The logits of {self.model.name_or_path or 'the model'} are not finite on "
                f"{words}. Its weights are damaged, or it overflows in this precision."
            )
        return logits

    @torch.no_grad()
    def unchecked_logits(
        self, tokens: Sequence[Tokens], advance: Callable[[int], object] = lambda rows: None
    ) -> Tensor:
        """The same, for a caller that deals with NaN and infinity itself."""
        logits = torch.empty(len(tokens), len(self.classes.names), dtype=torch.float64)
        for batch in self.batches(tokens):
            logits[batch] = self.forward([tokens[i] for i in batch]).cpu().double()
            advance(len(batch))
        return logits


def rival_gaps(logits: Tensor, labels: Tensor) -> Tensor:
    """[rows, classes]: the label's logit minus each rival's, and infinity for the label itself."""
    return (logits.gather(1, labels[:, None]) - logits).scatter(1, labels[:, None], torch.inf)


def gaps(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's gap to its strongest rival."""
    return rival_gaps(logits, labels).amin(1)
