"""Putting IM connections into a model, and taking them out."""

import warnings
from contextlib import ExitStack
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from imkern.kernels import backends
from imkern.models import lora, record
from imkern.models.families import FAMILIES, Family, encoder_layers, family_name
from imkern.models.layer import IMLayer, Setup
from imkern.models.layout import Layout
from imkern.models.parts import read_parts
from imkern.models.variants import variant_of
from imkern.solvers.config import STOCK, IMConfig, config_or_default

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model, config: IMConfig | None = None, backend: str = "auto", *, recompute: bool = True
) -> Model:
    """Turn the model's layers into IM connections, in place, and return it.

    This changes what the model computes: fine-tune it afterwards. It replaces any earlier
    `apply`. If it raises, the model is as it was.

    Args:
        model: An encoder of a family in `models.families`, under any head or peft wrapper.
        config: The settings; `IMConfig()` by default.
        backend: "cpu", "triton", "cuda" or "torch" runs or raises. "auto" takes the fastest for the
            device that the model is on when it is called, and warns once if that is "torch",
            or if a layer cannot be fused and runs by eager autograd.
        recompute: Keep only h for each step, and recompute the rest in the backward pass. False
            keeps everything: a quarter less arithmetic, and several times the memory.
    """
    config, target = config_or_default(config), _unwrapped(model)
    backends.check_name(backend)
    family = FAMILIES[family_name(target)]
    layers = _choose_layers(target, config, family)
    setup = Setup(config, backend, recompute, family.paths, target.config.num_attention_heads)
    for layer in layers:
        setup.fusable_parts(layer)
    model_config = record.im_config(target.config, config)

    remove(target)
    for layer in layers:
        _connect(layer, setup)
    _replace_config(target, model_config)
    base: Any = target.base_model
    base.im_hooks = [
        base.register_forward_pre_hook(_pass_layout, with_kwargs=True),
        target.register_state_dict_pre_hook(lora.mark_adapters),
    ]
    if base is target:
        base.im_hooks.append(base.register_state_dict_pre_hook(_warn_if_saved_by_a_head))
    return model


def remove(model: Model) -> Model:
    """Make the model a stock one again, in place and with its present weights, and return it."""
    target = _unwrapped(model)
    for layer in encoder_layers(target):
        if isinstance(layer, IMLayer):
            _disconnect(layer)
    for hook in vars(target.base_model).pop("im_hooks", []):
        hook.remove()
    lora.unmark_adapters(target)
    if hasattr(target.base_model.config, record.KEY):
        _replace_config(target, record.stock_config(target.config))
    return model


def fuse_stock_layers(model: PreTrainedModel, backend: str = "auto") -> ExitStack:
    """Run stock layers on the kernels too, where those cover them. Leaving the result undoes it.

    They compute what they did, without the padding, and the model's config does not change.
    """
    undo = ExitStack()
    try:
        family = FAMILIES[family_name(model)]
        layers = [x for x in _choose_layers(model, STOCK, family) if not isinstance(x, IMLayer)]
        for layer in layers:
            read_parts(layer, family.paths)
    except ValueError:
        return undo
    setup = Setup(STOCK, backend, False, family.paths, model.config.num_attention_heads)
    for layer in layers:
        _connect(layer, setup)
        undo.callback(_disconnect, layer)
    if not hasattr(base := model.base_model, "im_hooks"):
        undo.enter_context(base.register_forward_pre_hook(_pass_layout, with_kwargs=True))
    return undo


def _connect(layer: nn.Module, setup: Setup) -> None:
    layer.__class__ = variant_of(IMLayer, type(layer))
    vars(layer)["im_setup"] = setup


def _disconnect(layer: Any) -> None:
    del layer.im_setup
    layer.__class__ = layer.stock_class


def _unwrapped(model: Any) -> PreTrainedModel:
    """The transformers model inside a PeftModel."""
    inner: PreTrainedModel = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner


def _choose_layers(model: PreTrainedModel, config: IMConfig, family: Family) -> list[nn.Module]:
    """The layers to change, once it is certain that all of them can be."""
    if getattr(model.config, "is_decoder", False):
        raise ValueError(
            f"This {type(model).__name__} is a decoder (is_decoder=True). IM connections need an "
            "encoder: their steps mix all of a sequence's tokens, which would leak the future."
        )
    positions = getattr(model.config, "position_embedding_type", "absolute")
    if positions != "absolute":
        raise ValueError(
            f"This model has position_embedding_type={positions!r}. "
            "imkern's attention supports absolute positions only."
        )
    stack = encoder_layers(model)
    numbers = range(len(stack)) if config.layers is None else config.layers
    if beyond := [number for number in numbers if number >= len(stack)]:
        raise ValueError(
            f"layers {beyond} are out of range: this model has layers 0 to {len(stack) - 1}."
        )
    layers = list(dict.fromkeys(stack[number] for number in numbers))
    for layer in layers:
        if not family.has_class_of(layer):
            raise ValueError(
                f"imkern fuses transformers' own {family.layer_class}. This model has a "
                f"{type(layer).__module__}.{type(layer).__name__}, which may differ from it."
            )
        if "forward" in vars(layer):
            raise ValueError(
                "A layer has its forward method replaced, as device_map does. "
                "Load the model on one device, without it."
            )
    return layers


def _replace_config(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    """The old object is left alone: another model may have been built from it."""
    old = (model.config, model.base_model.config)
    for module in model.modules():
        if any(vars(module).get("config") is one for one in old):
            vars(module)["config"] = config


def _pass_layout(
    base: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Find the real tokens once for all layers. transformers forwards the keyword to each."""
    if kwargs.get("output_attentions", base.config.output_attentions):
        raise ValueError(
            "output_attentions is not available with IM connections: a layer attends once for "
            "each step, and the kernels never store the probabilities."
        )
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        kwargs = {**kwargs, "imkern_layout": Layout.of(mask)}
    elif mask is None and len(args) <= 2 and kwargs.get("position_ids") is None:
        kwargs = {**kwargs, "imkern_layout": Layout()}  # positions could mark packed documents
    return args, kwargs


def _warn_if_saved_by_a_head(base: PreTrainedModel, prefix: str, keep_vars: bool) -> None:
    if prefix == f"{base.base_model_prefix}.":
        warnings.warn(
            f"imkern.apply was given `model.{base.base_model_prefix}`, so the model around it does "
            "not record the IM settings and would load as a stock one. Give it the whole model, "
            "or call imkern.apply again after loading.",
            stacklevel=2,
        )
