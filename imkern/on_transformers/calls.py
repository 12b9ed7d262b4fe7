"""Calling an engine as a transformers model is called: with a padded batch, for its outputs."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_outputs

from imkern.errors import ImkernError
from imkern.on_transformers.layout import check_keywords, read_mask
from imkern.on_transformers.left_padding import pool, right_padded
from imkern.on_transformers.masks import check_call
from imkern.on_transformers.padding import PaddingCheck
from imkern.runtime.arrays import Array, HostArray, as_tensor
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import ModelSpec

Run = Callable[[Request, bool], tuple[Array, ...]]
"""As an `Engine` is called."""


class PaddedBatch(NamedTuple):
    request: Request
    shape: tuple[int, int]

    def unpacked(self, rows: Array) -> Tensor:
        """[batch, length, width], with zeros on padding."""
        if (real := self.request.real) is not None:
            rows = as_tensor(rows)
            index = torch.from_numpy(real.nonzero()[0]).to(rows.device)
            rows = rows.new_zeros(len(real), rows.shape[1]).index_copy_(0, index, rows)
        return as_tensor(rows.reshape(*self.shape, rows.shape[1]))


Unpack = Callable[[PaddedBatch, Tensor], Tensor]


@cache
def _parameters(kind: Any) -> list[str]:
    return [*inspect.signature(kind.forward).parameters][1:]


def _named(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    kind: Any = type(model)
    given = dict(zip(_parameters(kind), args, strict=False), **kwargs)
    return {name: value for name, value in given.items() if value is not None}


def _real(mask: Tensor) -> HostArray | None:
    """Which tokens are real, or None if all are."""
    values = (mask.bool() if mask.is_floating_point() else mask).numpy(force=True)
    return None if numpy.count_nonzero(values) == values.size else values != 0


def read_batch(base: Any, spec: ModelSpec, given: Mapping[str, Any]) -> PaddedBatch:
    """`given` has the arguments of a call, by name. On a GPU, this waits for the device."""
    mask = given.get("attention_mask")
    check_keywords(given)
    check_call(base.config, mask, given)
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise ImkernError("Give the model either input_ids or inputs_embeds.")
    shape = given["input_ids"].shape if "input_ids" in given else given["inputs_embeds"].shape[:-1]
    if len(shape) != 2:
        raise ImkernError(f"The tokens have the shape {tuple(shape)}, and need [batch, length].")
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        mask = read_mask(shape[0], mask, None).real
    if mask is not None and mask.shape != shape:
        raise ImkernError(
            f"attention_mask has the shape {tuple(mask.shape)}, but the tokens have "
            f"{tuple(shape)}. They must be equal."
        )
    real = None if mask is None else _real(mask)
    if real is not None and spec.reads_first_token_only and not real[:, 0].all():
        given = right_padded({**given, "attention_mask": mask})
        real = _real(given["attention_mask"])

    def flat(name: str) -> Any:
        if (values := given.get(name)) is None:
            return None
        if values.is_floating_point():
            raise ImkernError(f"{name} must be whole numbers, and are in {values.dtype}.")
        return (values if values.shape == shape else values.expand(shape)).numpy(force=True).ravel()

    vectors = given.get("inputs_embeds")
    if vectors is None and spec.embeddings.words is None:
        vectors = base.get_input_embeddings()(given["input_ids"])
    if vectors is not None:
        if vectors.shape[2] != spec.width:
            raise ImkernError(f"inputs_embeds are {vectors.shape[2]} wide, and need {spec.width}.")
        vectors = vectors.flatten(0, 1) if real is None else vectors[torch.from_numpy(real)]
    offsets, real = numpy.arange(shape[0] + 1) * shape[1], None if real is None else real.ravel()
    inputs = flat("input_ids"), flat("token_type_ids"), flat("position_ids")
    return PaddedBatch(Request(offsets, *inputs, real, vectors), (shape[0], shape[1]))


def _returned(output: Any, config: Any, given: Mapping[str, Any]) -> Any:
    return output if given.get("return_dict", config.return_dict) else output.to_tuple()


def _output(kind: Any, **fields: Tensor | None) -> Any:
    """Without its constructor, which checks the class each time, and takes as long as a layer."""
    output = kind.__new__(kind)
    for name, value in fields.items():
        if value is not None:
            output[name] = value
    return output


def _base_output(hidden: Tensor, pooled: Tensor | None = None) -> Any:
    """This class has every attribute that a head may ask of its base model's output."""
    kind = modeling_outputs.BaseModelOutputWithPoolingAndCrossAttentions
    return _output(kind, last_hidden_state=hidden, pooler_output=pooled)


def _base_forward(
    base: Any, spec: ModelSpec, run: Run, unpack: Unpack, /, *args: Any, **kwargs: Any
) -> Any:
    batch = read_batch(base, spec, given := _named(base, args, kwargs))
    rows, pooled = as_tensor(run(batch.request, False)[0]).to(base.dtype), None
    hidden = first = rows[:, None] if spec.reads_first_token_only else unpack(batch, rows)
    if getattr(base, "pooler", None) is not None:
        if hidden.shape[1] > 1 and (real := batch.request.real) is not None:
            first = hidden[range(len(hidden)), real.reshape(batch.shape).argmax(1), None]
        pooled = pool(base, first)
    return _returned(_base_output(hidden, pooled), base.config, given)


def with_head_on_top(
    model: PreTrainedModel, spec: ModelSpec, run: Run, unpack: Unpack = PaddedBatch.unpacked
) -> PreTrainedModel:
    """A view of the model, in which `run` does all that its base model does but for the pooler."""
    base = copy.copy(model.base_model)
    forward = partial(_base_forward, model.base_model, spec, run, unpack)
    vars(base).update(
        forward=forward, _forward_pre_hooks=OrderedDict(), _forward_hooks=OrderedDict()
    )
    if model.base_model is model:
        return base  # type: ignore[return-value]
    top = copy.copy(model)
    vars(top).pop("forward", None)  # torch.compile's or accelerate's, which calls the original
    vars(top)["_modules"] = {**model._modules, model.base_model_prefix: base}
    return top


def call(
    model: Any,
    spec: ModelSpec,
    whole: bool,
    dtype: torch.dtype,
    run: Run,
    check: PaddingCheck,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`whole` says that `spec` has the model's head. Only torch's head can give a loss.

    `dtype` is the model's. Raises `UnfusableError` if the answer would depend on padding.
    """

    def filled(size: float) -> tuple[object, Tensor | None]:
        masks: list[Tensor] = []

        def unpack(batch: PaddedBatch, rows: Tensor) -> Tensor:
            hidden = batch.unpacked(rows)
            if batch.request.real is not None:
                masks.append(real := torch.tensor(batch.request.real).view(batch.shape))
                if size:
                    hidden[~real] = torch.linspace(-size, size, rows.shape[1]).to(rows)
            return hidden

        return with_head_on_top(model, spec, run, unpack)(*args, **kwargs), next(iter(masks), None)

    if "labels" in (given := _named(model, args, kwargs)) or not whole:
        return check(filled, frozenset(given))
    first, *pooled = run((batch := read_batch(model.base_model, spec, given)).request, True)
    for_texts = not spec.hidden and spec.head and spec.head.pooling
    tensors = as_tensor(first) if for_texts else batch.unpacked(first), *map(as_tensor, pooled)
    results = [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]
    if spec.hidden:
        output = _base_output(*results)
    elif for_texts:
        output = _output(modeling_outputs.SequenceClassifierOutput, logits=results[0])
    else:
        output = _output(modeling_outputs.TokenClassifierOutput, logits=results[0])
    return _returned(output, model.config, given)
