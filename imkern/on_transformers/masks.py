"""Hooks on a base model, which find the real tokens once and spare it the masks nobody reads."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from imkern.errors import ImkernError
from imkern.on_transformers.layout import Layout, forget
from imkern.runtime.folders.families import LOCAL, encoder_layers, family_of

Call = tuple[tuple[Any, ...], dict[str, Any]]


def pass_layout(base: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """transformers forwards the keyword to each layer."""
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    names = inspect.signature(base.forward).parameters if len(args) > 2 else ()
    check_call(base.config, mask, dict(zip(names, args, strict=False)) | kwargs)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        layout = Layout.of(mask)
    elif mask is None and len(args) <= 2 and kwargs.get("position_ids") is None:
        layout = Layout()  # positions could mark packed documents
    else:
        forget(mask)
        return args, kwargs
    kwargs = {**kwargs, "imkern_layout": layout}
    paths, stack = family_of(base).paths, encoder_layers(base)
    # The mask of local attention grows with the square of the length.
    if paths.attention_type and all(hasattr(layer, "im_setup") for layer in stack):
        return _without_masks(base, args, kwargs)
    return args, kwargs


def check_call(config: Any, mask: object, given: Mapping[str, Any]) -> None:
    if given.get("output_attentions", config.output_attentions):
        raise ImkernError(
            "output_attentions is not available on imkern's layers, which never store the "
            "probabilities. Leave it out, or call the stock model, which imkern.remove gives back."
        )
    if "flash" in (config._attn_implementation or ""):
        _check_unpacked(mask, given.get("position_ids"))


def _check_unpacked(mask: object, positions: Tensor | None) -> None:
    """Flash attention finds packed documents in the positions of a single row with no padding."""
    if positions is None or len(positions) != 1 or (isinstance(mask, Tensor) and not mask.all()):
        return
    if (positions.diff() <= 0).any():
        raise ImkernError(
            "These position_ids start again within a row, which marks packed documents. "
            "imkern's layers need one sequence in each row."
        )


def _without_masks(base: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    none = dict.fromkeys(base.config.layer_types)
    if len(args) > 1:
        return (args[0], none, *args[2:]), kwargs
    return args, {**kwargs, "attention_mask": none}


def stock_mask(config: Any, attention_type: str, padded: Tensor, real: Tensor | None) -> Any:
    """The one that `pass_layout` spared, for a layer that needs it after all."""
    if attention_type == LOCAL:
        return masking_utils.create_bidirectional_sliding_window_mask(config, padded, real)
    return masking_utils.create_bidirectional_mask(config, padded, real)
