"""Putting IM connections into a model, and taking them out."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from imkern.kernels import backends
from imkern.models import lora, record
from imkern.models.families import encoder_layers, family_of
from imkern.models.layer import FusedLayer, Setup
from imkern.models.masks import pass_layout
from imkern.models.packed import obstacle, read_encoder
from imkern.models.parts import UnfusableError
from imkern.models.variants import variant_of
from imkern.solvers.config import IMConfig, config_or_default, solver_for

Model = TypeVar("Model", bound=nn.Module)


def apply(
    model: Model,
    config: IMConfig | None = None,
    backend: str = "auto",
    *,
    recompute: bool | None = None,
) -> Model:
    """Turn the model's layers into IM connections, in place, and return it.

    This changes what the model computes: fine-tune it afterwards. It replaces any earlier
    `apply`. If it raises, the model is as it was.

    Args:
        model: An encoder of a family in `models.families`, under any head or peft wrapper.
        config: The settings. `IMConfig.recipe()` is recommended; None means `IMConfig()`.
        backend: "cpu", "triton", "cuda" or "torch" runs or raises. "auto" takes the fastest for the
            device that the model is on when it is called, and warns once if that is "torch",
            or if a layer cannot be fused and runs by eager autograd.
        recompute: True keeps only h for each step, and recomputes the rest in the backward pass.
            False keeps everything: a quarter less arithmetic, and several times the memory. By
            default, layers keep everything as far as a quarter of the device's memory goes.
    """
    config, target = config_or_default(config), _unwrapped(model)
    backends.check_name(backend)
    config = config.placed(len(encoder_layers(target)))
    layers, setup = _choose_layers(target, config), _setup(target, config, backend, recompute)
    for layer in layers:
        setup.read_or_warn(layer)
    model_config = record.im_config(target.config, config)

    remove(target)
    for earlier, layer in enumerate(layers):
        _connect(layer, replace(setup, earlier=earlier))
    _replace_config(target, model_config)
    base: Any = target.base_model
    base.im_hooks = [
        base.register_forward_pre_hook(pass_layout, with_kwargs=True),
        target.register_state_dict_pre_hook(lora.mark_adapters),
    ]
    if base is target:
        base.im_hooks.append(base.register_state_dict_pre_hook(_warn_if_saved_by_a_head))
    return model


def remove(model: Model) -> Model:
    """Make the model a stock one again, in place and with its present weights, and return it."""
    target = _unwrapped(model)
    for layer in encoder_layers(target):
        if isinstance(layer, FusedLayer):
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
        read_encoder(model, backend)
    except UnfusableError:
        return undo
    for layer in encoder_layers(model):
        if not isinstance(layer, FusedLayer):
            _connect(layer, _setup(model, None, backend, recompute=False))
            undo.callback(_disconnect, layer)
    base: Any = model.base_model
    if not hasattr(base, "im_hooks"):
        base.im_hooks = [
            undo.enter_context(base.register_forward_pre_hook(pass_layout, with_kwargs=True))
        ]
        undo.callback(vars(base).pop, "im_hooks", None)
    return undo


def overriding(modules: Iterable[nn.Module], **changes: Any) -> ExitStack:
    """Change fields of the `Setup` of those that are fused layers. Leaving the result undoes it."""
    undo = ExitStack()
    for layer in modules:
        if isinstance(layer, FusedLayer):
            undo.callback(setattr, layer, "im_setup", layer.im_setup)
            layer.im_setup = replace(layer.im_setup, **changes)
    return undo


def _setup(
    model: PreTrainedModel, config: IMConfig | None, backend: str, recompute: bool | None
) -> Setup:
    paths, heads = family_of(model).paths, model.config.num_attention_heads
    return Setup(solver_for(config), backend, recompute, paths, heads)


def _connect(layer: nn.Module, setup: Setup) -> None:
    layer.__class__ = variant_of(FusedLayer, type(layer))
    vars(layer)["im_setup"] = setup


def _disconnect(layer: Any) -> None:
    del layer.im_setup
    layer.__class__ = layer.stock_class


def _unwrapped(model: Any) -> PreTrainedModel:
    """The transformers model inside a PeftModel."""
    inner: PreTrainedModel = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inner


def _choose_layers(model: PreTrainedModel, config: IMConfig) -> list[nn.Module]:
    """The layers to change, once it is certain that all of them can be."""
    if problem := obstacle(model):
        raise ValueError(f"This {type(model).__name__} takes no IM connections: {problem}.")
    family, stack = family_of(model), encoder_layers(model)
    layers = list(dict.fromkeys(stack[number] for number in config.numbers(len(stack))))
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


def _warn_if_saved_by_a_head(base: PreTrainedModel, prefix: str, keep_vars: bool) -> None:
    if prefix == f"{base.base_model_prefix}.":
        warnings.warn(
            f"imkern.apply was given `model.{base.base_model_prefix}`, so the model around it does "
            "not record the IM settings and would load as a stock one. Give it the whole model, "
            "or call imkern.apply again after loading.",
            stacklevel=2,
        )
