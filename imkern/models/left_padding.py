"""Hooks for heads that read position 0, where a batch that is padded on the left has no token."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from imkern.models.masks import Call

_PER_TOKEN = "input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds"
_MISALIGNED = (
    "A classifier moves left padding to the right, so its hidden states would not line up with "
    "these tokens. Tokenize with padding_side='right'."
)


def reads_first_token_only(model: PreTrainedModel) -> bool:
    """Known for transformers' own classifiers."""
    kind = type(model)
    heads = ("ForSequenceClassification", "ForMultipleChoice")
    return (
        kind.__module__.startswith("transformers.")
        and kind.__name__.endswith(heads)
        and getattr(model.config, "classifier_pooling", "cls") == "cls"
    )


def register(model: PreTrainedModel) -> list[RemovableHandle]:
    """Unless the model has them already."""
    base: Any = model.base_model
    if reads_first_token_only(model):
        if pad_right not in model._forward_pre_hooks.values():
            return [model.register_forward_pre_hook(pad_right, with_kwargs=True)]
    elif getattr(base, "pooler", None) and _pool_first_token not in base._forward_hooks.values():
        return [base.register_forward_hook(_pool_first_token, with_kwargs=True)]
    return []


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or bool(torch.jit.is_tracing())


def _starts_with_tokens(mask: Tensor) -> bool:
    """False also where finding out would stop a trace or wait for a device."""
    return mask.is_cpu and not _is_traced() and all(mask[..., 0].flatten().tolist())


def right_padded(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Each row, rotated to start with a token. It then has the positions that it has alone."""
    mask = inputs["attention_mask"]
    length, axis = mask.shape[-1], mask.dim() - 1
    first = (mask != 0).int().argmax(-1, keepdim=True)
    index = torch.arange(length, device=mask.device) + first
    index = index.where(index < length, index - length)  # ONNX takes no remainder by a length

    def rotated(name: str, given: Tensor) -> Tensor:
        at = index[..., None].expand_as(given) if name == "inputs_embeds" else index
        return given.expand_as(at).gather(axis, at.to(given.device))

    given = (name for name in _PER_TOKEN if inputs.get(name) is not None)
    return {**inputs, **{name: rotated(name, inputs[name]) for name in given}}


def pad_right(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    names = [*inspect.signature(type(model).forward).parameters][1:] if args else []
    inputs = dict(zip(names, args, strict=False)) | kwargs
    mask, ids = inputs.get("attention_mask"), inputs.get("input_ids")
    if not isinstance(mask, Tensor) or not mask.numel() or _starts_with_tokens(mask):
        return None
    embedded = inputs.get("inputs_embeds")
    if mask.shape != (ids.shape if ids is not None else getattr(embedded, "shape", ())[:-1]):
        return None  # the layers say what is wrong with it
    wanted = inputs.get("output_hidden_states")
    if model.config.output_hidden_states if wanted is None else wanted:
        fine = ((mask[..., 0] != 0) | (mask == 0).all(-1)).all()
        if _is_traced():
            torch._assert_async(fine, _MISALIGNED)
        elif not fine:
            raise ValueError(_MISALIGNED)
        return None
    return (), right_padded(inputs)


def _pool_first_token(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    real = getattr(kwargs.get("imkern_layout"), "real", None)
    if real is None or not real.numel() or base.pooler is None or _starts_with_tokens(real):
        return None
    hidden, first = output[0], real.int().argmax(1).to(output[0].device)
    if hidden.shape[:2] != real.shape:  # the first tokens alone, for a classifier
        return None
    pooled = base.pooler(hidden.gather(1, first[:, None, None].expand(-1, 1, hidden.shape[2])))
    if isinstance(output, tuple):
        return hidden, pooled, *output[2:]
    output["pooler_output"] = pooled
    return output
