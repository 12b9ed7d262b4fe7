"""Models that are transformers' modules: the runner for any family, and the tools' classifier."""

import copy
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, Self

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from imkern.errors import ImkernError
from imkern.on_torch.kernels.ieee import ieee_products
from imkern.on_transformers.optimized import Frozen
from imkern.on_transformers.stand_in import check_not_optimized
from imkern.on_transformers.tokenizer import tokenizer_of
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.engine.request import Request
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.encoder import Indices
from imkern.runtime.predict.heads import Labels
from imkern.runtime.predict.runner import GraphLimits, PlanRunner, Runner, request_of
from imkern.runtime.predict.saved import classifier_encoder, head_of
from imkern.runtime.predict.shards import ALONE, Shard
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.text.tokenizer import Tokens

Batch = dict[str, Tensor]

# Some models change their own state in a call. A fork waits, so that its child finds the lock free.
_ONE_CALL = threading.RLock()
os.register_at_fork(
    before=_ONE_CALL.acquire, after_in_parent=_ONE_CALL.release, after_in_child=_ONE_CALL.release
)


def _filler(model: Any, request: Request) -> int:
    """A decoder reads its last token that is not padding, and GPT-2 names no padding."""
    if (named := getattr(model.config, "pad_token_id", None)) is not None:
        return int(named)
    last = {*request.ids[request.offsets[1:] - 1].tolist()}
    return next(token for token in count() if token not in last)


def real_tokens(model: Any, request: Request) -> NDArray[numpy.bool_]:
    """[texts, length]: where a padded batch has the request's tokens."""
    lengths = numpy.diff(request.offsets)
    real: NDArray[numpy.bool_] = numpy.arange(lengths.max()) < lengths[:, None]
    pads_left = getattr(model.config, "summary_type", None) == "last"  # as XLNet reads
    return real[:, ::-1] if pads_left else real


@contextmanager
def padded(model: Any, request: Request) -> Iterator[Batch]:
    """The request as a batch of transformers. Within the block, the model knows its padding."""
    config, filler, real = model.config, _filler(model, request), real_tokens(model, request)

    def table(values: Indices | int, padding: int) -> Tensor:
        found = numpy.full(real.shape, padding, numpy.int64)
        found[real] = values
        return torch.from_numpy(found).to(model.device)

    batch = {"input_ids": table(request.ids, filler), "attention_mask": table(1, 0)}
    if request.types is not None:
        batch["token_type_ids"] = table(request.types, 0)
    named, config.pad_token_id = getattr(config, "pad_token_id", None), filler
    try:
        yield batch
    finally:
        config.pad_token_id = named


def as_array(values: Tensor) -> Floats:
    return values.detach().to("cpu", torch.promote_types(values.dtype, torch.float32)).numpy()


def pooled(after: nn.Module, hidden: Tensor, mask: Tensor, prompt_length: int = 0) -> Tensor:
    """`after` has the modules of sentence-transformers that follow the encoder."""
    features = {"token_embeddings": hidden, "attention_mask": mask}
    features |= {"prompt_length": torch.tensor([prompt_length])} if prompt_length else {}
    vectors: Tensor = after(features)["sentence_embedding"]
    return vectors


class ModuleRunner(Runner):
    """Calls a classifier, or an encoder and then the modules `after` it, with padded batches."""

    pads = True

    def __init__(
        self,
        model: Any,
        after: nn.Sequential | None = None,
        precision: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        super().__init__(model, precision, engine)
        self.after = after

    def snapshot(self, precision: str | None, backend: str, limits: GraphLimits) -> Runner:
        fast = Frozen(self.model, precision, backend, limits)
        outline = fast.engine.outline
        if fast.whole and not outline.hidden and outline.embeddings.words is not None:
            return PlanRunner(fast, fast.engine, precision)
        return ModuleRunner(fast, self.after, precision, fast.engine)

    def forward(self, request: Request) -> Tensor:
        """The outputs as a tensor, which has gradients where they are on."""
        with _ONE_CALL, padded(self.model, request) as batch:
            outputs = self.model(**batch, return_dict=True)
        values: Tensor = outputs.logits if self.after is None else outputs[0]
        mask = batch["attention_mask"]
        if self.after is None or request.every_token:
            return values[mask.bool()] if values.dim() == 3 else values
        skipped, found = request.skipped.tolist(), dict[int, Tensor]()
        for length in set(skipped):
            rows = [row for row, own in enumerate(skipped) if own == length]
            found |= zip(rows, pooled(self.after, values[rows], mask[rows], length), strict=True)
        return torch.stack([found[row] for row in range(len(skipped))])

    @torch.no_grad()
    @ieee_products()
    def __call__(self, request: Request) -> Floats:
        return as_array(self.forward(request))


def live_head(model: Any, label_map: Mapping[Any, Any] | None = None) -> Labels:
    check_not_optimized(model)
    if hasattr(model, "merge_and_unload"):
        raise ImkernError(f"This is a {type(model).__name__}. Call merge_and_unload() first.")
    return head_of(type(model).__name__, model.config, label_map)


class LiveModel(TextModel):
    """A model of transformers with that library's tokenizer, for the tools that change them."""

    tokenizer: Any

    def on(self, model: Any) -> Self:
        """Returns a copy that runs another model, with the same tokenizer and length."""
        return self.changed(runner=ModuleRunner(model))

    def with_tokenizer(self, tokenizer: Any) -> Self:
        own = tokenizer_of(tokenizer)
        other = self.changed(encoder=replace(self.encoder, tokenizer=own, side=own.side))
        other.tokenizer = tokenizer
        return other

    def padded(self, batch: Sequence[Tokens]) -> AbstractContextManager[Batch]:
        return padded(self.model, request_of(batch))


class LiveClassifier(LiveModel, Classifier):
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_length: int | None = None,
        label_map: Mapping[Any, Any] | None = None,
        shard: Shard = ALONE,
    ) -> None:
        head = live_head(model, label_map)
        encoder = classifier_encoder(model, tokenizer_of(tokenizer), max_length)
        super().__init__(encoder, ModuleRunner(model), head, shard)
        self.tokenizer = tokenizer

    def forward(self, batch: Sequence[Tokens]) -> Tensor:
        """One batch's logits, with gradients. A tagger's have a row for each token."""
        return ModuleRunner(self.model).forward(request_of(batch))


def cutting_at(tokenizer: Any, max_length: int) -> Any:
    """A copy, which once saved cuts texts at this length and on its present side in any runtime."""
    other, side = copy.deepcopy(tokenizer), tokenizer.truncation_side
    other.model_max_length, other.init_kwargs["truncation_side"] = max_length, side
    other.init_kwargs.pop("max_length", None)
    if other.is_fast:
        other.backend_tokenizer.enable_truncation(max_length, direction=side)
    return other
