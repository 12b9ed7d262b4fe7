"""Putting IM connections into a model, and taking them out."""

import warnings
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from imkern.connection.config import IMConfig
from imkern.kernels import backends
from imkern.models import record
from imkern.models.families import FAMILIES, Family, encoder_layers, family_name
from imkern.models.layer import IMLayer, Setup
from imkern.models.layout import Layout
from imkern.models.parts import read_parts
from imkern.models.variants import variant_of

Model = TypeVar("Model", bound=PreTrainedModel)


def apply(
    model: Model, config: IMConfig | None = None, backend: str = "auto", *, recompute: bool = True
) -> Model:
    """Turn the model's layers into IM connections, in place, and return it.

    This changes what the model computes: fine-tune it afterwards. It replaces any earlier
    `apply`. If it raises, the model is as it was.

    Args:
        model: A BERT, RoBERTa, XLM-RoBERTa or DistilBERT encoder, under any head.
        config: The settings; `IMConfig()` by default.
        backend: "cpu", "triton" or "torch" runs or raises. "auto" takes the fastest for the
            device that the model is on when it is called, and warns once if that is "torch".
        recompute: Keep only h for each step, and recompute the rest in the backward pass. False
            keeps everything: a quarter less arithmetic, and several times the memory.
    """
    config = IMConfig() if config is None else config
    if not isinstance(config, IMConfig):
        raise TypeError(f"config must be an imkern.IMConfig, not {config!r}.")
    backends.check_name(backend)
    family = FAMILIES[family_name(model)]
    layers = _choose_layers(model, config, family)
    setup = Setup(config, backend, recompute, family, model.config.num_attention_heads)
    model_config = record.im_config(model.config, config)

    remove(model)
    for layer in layers:
        layer.__class__ = variant_of(IMLayer, type(layer))
        vars(layer)["im_setup"] = setup
    _replace_config(model, model_config)
    base: Any = model.base_model
    base.im_hooks = [base.register_forward_pre_hook(_pass_layout, with_kwargs=True)]
    if base is model:
        base.im_hooks.append(base.register_state_dict_pre_hook(_warn_if_saved_by_a_head))
    return model


def remove(model: Model) -> Model:
    """Make the model a stock one again, in place and with its present weights, and return it."""
    for layer in encoder_layers(model):
        if isinstance(layer, IMLayer):
            del layer.im_setup
            layer.__class__ = layer.stock_class
    for hook in vars(model.base_model).pop("im_hooks", []):
        hook.remove()
    if hasattr(model.base_model.config, record.KEY):
        _replace_config(model, record.stock_config(model.config))
    return model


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
        kind = layer.stock_class if isinstance(layer, IMLayer) else type(layer)
        if kind.__name__ != family.layer_class or not kind.__module__.startswith("transformers."):
            raise ValueError(
                f"imkern fuses transformers' own {family.layer_class}, and this model has a "
                f"{kind.__module__}.{kind.__name__}, which may compute something else."
            )
        if "forward" in vars(layer):
            raise ValueError(
                "A layer has its forward method replaced, as device_map does. "
                "Load the model on one device, without it."
            )
        read_parts(layer, family)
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
    return args, kwargs


def _warn_if_saved_by_a_head(base: PreTrainedModel, prefix: str, keep_vars: bool) -> None:
    if prefix == f"{base.base_model_prefix}.":
        warnings.warn(
            f"imkern.apply was given `model.{base.base_model_prefix}`, so the model around it does "
            "not record the IM settings and would load as a stock one. Give it the whole model, "
            "or call imkern.apply again after loading.",
            stacklevel=2,
        )
