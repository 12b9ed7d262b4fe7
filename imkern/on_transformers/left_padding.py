"""Hooks for heads that read position 0, where a batch that is padded on the left has no token."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from imkern.on_transformers.masks import Call

PER_TOKEN = "input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds"
SHIFT = "imkern_shift"  # a keyword that carries each row's rotation from one hook to the other


def reads_first_token_only(model: PreTrainedModel) -> bool:
    """Whether the model is one of transformers' classifiers whose head reads position 0 alone."""
    kind = type(model)
    heads = ("ForSequenceClassification", "ForMultipleChoice")
    return (
        kind.__module__.startswith("transformers.")
        and kind.__name__.endswith(heads)
        and getattr(model.config, "classifier_pooling", "cls") == "cls"
    )


def register(model: PreTrainedModel) -> list[RemovableHandle]:
    """Adds the hooks that the model lacks. They go on its base model, as peft skips the top's."""
    base: Any = model.base_model
    if _restore in (after := base._forward_hooks.values()):
        return []
    if reads_first_token_only(model):
        before = base.register_forward_pre_hook(pad_right, with_kwargs=True, prepend=True)
        return [before, base.register_forward_hook(_restore, with_kwargs=True)]
    if getattr(base, "pooler", None) and _pool_first_token not in after:
        return [base.register_forward_hook(_pool_first_token, with_kwargs=True)]
    return []


def _starts_with_tokens(mask: Tensor) -> bool:
    """Whether no row starts with padding. False if finding out would stop a trace or a device."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return mask.is_cpu and not traced and all(mask[:, 0].tolist())


def _gathered(values: Tensor, places: Tensor) -> Tensor:
    """Takes each row's tokens at its `places`, from [batch, length] or [batch, length, width]."""
    places = places.to(values.device)
    if values.dim() == 3:
        return values.gather(1, places[..., None].expand(-1, -1, values.shape[2]))
    return values.expand_as(places).gather(1, places)


def tokens_in(inputs: Mapping[str, Any]) -> Any:
    return inputs.get("inputs_embeds") if (ids := inputs.get("input_ids")) is None else ids


def _first_tokens(mask: Tensor) -> Tensor:
    return (mask != 0).int().argmax(1, keepdim=True)


def right_padded(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Rotates each row to start with a token, which gives it the positions that it has alone."""
    length = (mask := inputs["attention_mask"]).shape[1]
    places = torch.arange(length, device=mask.device) + _first_tokens(mask)
    places = places.where(places < length, places - length)  # ONNX takes no remainder by a length
    given = (name for name in PER_TOKEN if inputs.get(name) is not None)
    return {**inputs, **{name: _gathered(inputs[name], places) for name in given}}


def pad_right(base: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    if not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel()):
        return None
    if _starts_with_tokens(mask):
        return None
    names = PER_TOKEN if len(args) <= 2 else [*inspect.signature(base.forward).parameters]
    inputs = dict(zip(names, args, strict=False)) | kwargs
    if (tokens := tokens_in(inputs)) is None or tokens.shape[:2] != mask.shape:
        return None  # the model says what is wrong
    return (), right_padded(inputs) | {SHIFT: _first_tokens(mask)}


def _restore(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Rotates the hidden states back. In the last ones, position 0 keeps the first token too."""
    if (shift := kwargs.get(SHIFT)) is None:
        return None
    length = tokens_in(kwargs).shape[1]
    columns = torch.arange(length, device=shift.device)
    places = (columns - shift).where(columns >= shift, columns - shift + length)
    last = _gathered(output[0], places.where(columns > 0, 0))

    def each(states: Any) -> Any:
        return tuple(state if state is None else _gathered(state, places) for state in states)

    if isinstance(output, tuple):
        return last, *(each(part) if isinstance(part, tuple) else part for part in output[1:])
    output["last_hidden_state"] = last
    if output.get("hidden_states"):
        output["hidden_states"] = each(output["hidden_states"])
    return output


def pool(base: Any, hidden: Tensor) -> Any:
    """The base model's `pooler_output`, from position 0. ALBERT's pooler is a bare Linear."""
    if hasattr(base, "pooler_activation"):
        return base.pooler_activation(base.pooler(hidden[:, 0]))
    return base.pooler(hidden)


def _pool_first_token(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    real = getattr(kwargs.get("imkern_layout"), "real", None)
    if real is None or not real.numel() or base.pooler is None or _starts_with_tokens(real):
        return None
    hidden = output[0]
    pooled = pool(base, _gathered(hidden, _first_tokens(real)))
    if isinstance(output, tuple):
        return hidden, pooled, *output[2:]
    output["pooler_output"] = pooled
    return output
