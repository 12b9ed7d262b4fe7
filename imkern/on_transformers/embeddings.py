"""Hooks that spare a fused model the work before its layers: padding, and a table of zeros."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from imkern.on_torch.autograd.watchers import is_watched
from imkern.on_torch.autograd.zeros import gathered, is_large
from imkern.on_transformers.copies import has_forward_hooks
from imkern.on_transformers.left_padding import PER_TOKEN, tokens_in
from imkern.on_transformers.masks import Call
from imkern.on_transformers.parts import LIBRARIES
from imkern.runtime.folders.families import family_of

_LENGTH = "imkern_length"  # a keyword that carries the batch's length from one hook to the other
_KNOWN = (*LIBRARIES, "peft.", "imkern.")


def register(model: PreTrainedModel) -> list[RemovableHandle]:
    """Call it after adding the hooks that read the mask, since the trimming encloses those."""
    base: Any = model.base_model
    words = dict(base.named_modules()).get(family_of(model).words)
    return [
        base.register_forward_pre_hook(_trim, with_kwargs=True, prepend=True),
        base.register_forward_hook(_pad, with_kwargs=True),
        *([words.register_forward_hook(_look_up_again, prepend=True)] if words else ()),
    ]


def _trim(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Cuts off the columns that hold no token, as `padding="max_length"` leaves them."""
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    if not (isinstance(mask, Tensor) and mask.is_cpu and mask.dim() == 2) or is_watched(mask):
        return None
    used, length = mask.any(0).nonzero(), mask.shape[1]
    if not len(used) or 4 * (longest := int(used[-1]) + 1) > 3 * length:
        return None  # padding the result again would cost more than it saves
    inputs = dict(zip(inspect.signature(base.forward).parameters, args, strict=False)) | kwargs
    if (tokens := tokens_in(inputs)) is None or tokens.shape[:2] != mask.shape:
        return None  # the model says what is wrong
    if _shows_its_states(base, inputs):
        return None
    given = (name for name in PER_TOKEN if inputs.get(name) is not None)
    cut = {name: inputs[name].narrow(-1 - (name == "inputs_embeds"), 0, longest) for name in given}
    return (), inputs | cut | {_LENGTH: length}


def _shows_its_states(base: Any, inputs: dict[str, Any]) -> bool:
    """Whether any code but the model's own could see the shape of the states inside it."""
    wanted = inputs.get("output_hidden_states")
    if base.config.output_hidden_states if wanted is None else wanted:
        return True
    return any(
        has_forward_hooks(module) or not type(module).__module__.startswith(_KNOWN)
        for module in base.modules()
    )


def _pad(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if (length := kwargs.get(_LENGTH)) is None:
        return None
    last = nn.functional.pad(output[0], (0, 0, 0, length - output[0].shape[1]))
    if isinstance(output, tuple):
        return last, *output[1:]
    output["last_hidden_state"] = last
    return output


def _look_up_again(table: nn.Module, args: tuple[Tensor, ...], rows: Tensor) -> Tensor | None:
    """The same rows by `gathered`, which allocates the table's gradient faster."""
    if type(table) is not nn.Embedding or table.sparse or table.scale_grad_by_freq:
        return None
    weight = table.weight
    if not is_large(weight.numel() * weight.element_size(), weight) or len(args) != 1:
        return None
    if type(rows.grad_fn).__name__ != "EmbeddingBackward0":  # as when it is frozen or hooked
        return None
    return gathered(weight, args[0].flatten(), table.padding_idx).view_as(rows)
