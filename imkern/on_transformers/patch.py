"""Fusing a model's layers or making them IM connections, and undoing both."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from imkern.errors import ImkernError, warn_slower
from imkern.on_transformers import auto_classes, embeddings, hooks, left_padding, record, sync
from imkern.on_transformers.holders import models_in
from imkern.on_transformers.layer import FusedLayer, Setup, solver_of
from imkern.on_transformers.masks import pass_layout
from imkern.on_transformers.modules import read_layers
from imkern.on_transformers.padding import LossCheck
from imkern.on_transformers.stand_in import check_not_optimized
from imkern.on_transformers.variants import variant_of
from imkern.runtime import backends
from imkern.runtime.folders.families import (
    IM_PREFIX,
    UnfusableError,
    encoder_layers,
    family_name,
    family_of,
    obstacle,
    placed,
    served_family,
)
from imkern.runtime.folders.record import KEY, read_settings, warn_of_ambiguity
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import IMConfig, config_or_default

Model = TypeVar("Model")

_FUSED = "im_fused"  # the base model's attribute for the back end that `fuse` was given


def fuse(model: Model, backend: str = "auto") -> Model:
    """Run the model's layers on imkern's kernels, in place, and return it.

    It gives the same answers and gradients, computes nothing for padding, and saves as the stock
    model that it is. Any IM connections stay. `remove` undoes it.

    Args:
        model: An encoder under any head or peft wrapper, or a `SentenceTransformer`, a
            `CrossEncoder` or a pipeline that holds one.
        backend: As in `apply`. With "auto", a model that the kernels do not cover stays as it is,
            with a warning.
    """
    backends.check_name(backend)
    for target in [target for target in _targets(model) if _can_fuse(target, backend)]:
        _fuse(target, backend)
    return model


def _targets(holder: object) -> list[PreTrainedModel]:
    models = models_in(holder)
    for model in models:
        check_not_optimized(model)
    return models


def _can_fuse(model: PreTrainedModel, backend: str) -> bool:
    try:
        served_family(model.config)
        _check_classes(model, encoder_layers(model))
        if any(kind.__name__.endswith("ForQuestionAnswering") for kind in type(model).__mro__):
            raise UnfusableError("its scores and its loss read the hidden states of padding")
    except ImkernError as error:
        problem = f"imkern cannot fuse this {type(model).__name__}: {str(error).rstrip('.')}"
        if backend != "auto":
            raise ImkernError(f"{problem}. With backend='auto' it would run as it is.") from error
        warn_slower(f"{problem}, so it runs as it is")
        return False
    setup = _setup(model, None, backend, recompute=False)
    for layer in encoder_layers(model):
        setup.read_or_warn(layer)
    return True


def _fuse(model: PreTrainedModel, backend: str) -> None:
    setup = _setup(model, None, backend, recompute=False)
    for layer in encoder_layers(model):
        if solver_of(layer).config is None:
            _connect(layer, setup)
    _unhook(model)
    _hook(model)
    base: Any = model.base_model
    base.im_hooks += embeddings.register(model)
    base.im_hooks.append(base.register_forward_hook(LossCheck(), with_kwargs=True))
    setattr(base, _FUSED, backend)


def apply(
    model: Model,
    config: IMConfig | None = None,
    backend: str = "auto",
    *,
    recompute: bool | None = None,
) -> Model:
    """Turn the model's layers into IM connections, in place, and return it.

    This changes what the model computes: fine-tune it afterwards. It replaces any earlier
    `apply`. After `fuse`, the other layers stay fused. If it raises, the model is as it was.

    Args:
        model: As in `fuse`, of a family that takes connections.
        config: The settings. None means `IMConfig.recipe()`.
        backend: "cpu", "triton", "cuda" or "torch" runs or raises. "auto" takes the fastest for the
            device that the model is on when it is called, and warns once if that is "torch",
            or if a layer cannot be fused and runs by eager autograd.
        recompute: True keeps only h for each step, and recomputes the rest in the backward pass.
            False keeps everything: a quarter less arithmetic, and several times the memory. By
            default, layers keep everything as far as a quarter of the device's memory goes.
    """
    config, targets = config_or_default(config, IMConfig.recipe()), _targets(model)
    backends.check_name(backend)
    for connect in [_checked(target, config, backend, recompute) for target in targets]:
        connect()
    return model


def _checked(
    model: PreTrainedModel, config: IMConfig, backend: str, recompute: bool | None
) -> Callable[[], None]:
    """Raises if the model cannot take these connections, or returns the call that adds them."""
    family = family_name(model)
    config = placed(config, model)
    layers, setup = _choose_layers(model, config), _setup(model, config, backend, recompute)
    for layer in layers:
        setup.read_or_warn(layer)
    model_config = record.im_config(model.config, config)
    # sentence-transformers' trainer reads its checkpoints by the Auto classes. If that fails for
    # the best one, it logs the error and keeps the last weights.
    install(family)
    hooks.when_peft_is_used(_teach_peft)

    def connect() -> None:
        fused = vars(model.base_model).get(_FUSED)
        remove(model)
        for earlier, layer in enumerate(layers):
            _connect(layer, replace(setup, earlier=earlier))
        _replace_config(model, model_config)
        if fused:
            _fuse(model, fused)
        else:
            _hook(model)

    return connect


def remove(model: Model) -> Model:
    """Undo `fuse` and `apply`, in place, and return the stock model with its present weights."""
    for target in _targets(model):
        if any(isinstance(module, FusedLayer) for module in target.modules()):
            for layer in encoder_layers(target):
                if isinstance(layer, FusedLayer):
                    _disconnect(layer)
        _unhook(target)
        vars(target.base_model).pop(_FUSED, None)
        if hasattr(target.config, KEY) or hasattr(target.base_model.config, KEY):
            _replace_config(target, record.stock_config(target.config))
    return model


def fuse_stock_layers(model: PreTrainedModel, backend: str = "auto") -> ExitStack:
    """`fuse` for a tool's own use: of all layers or of none. Leaving the result undoes it."""
    undo = ExitStack()
    try:
        read_layers(model, backend)
    except UnfusableError:
        return undo
    for layer in encoder_layers(model):
        if not isinstance(layer, FusedLayer):
            _connect(layer, _setup(model, None, backend, recompute=False))
            undo.callback(_disconnect, layer)
    if not hasattr(model.base_model, "im_hooks"):
        _hook(model)
        undo.callback(_unhook, model)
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


def _teach_peft() -> None:
    """Hooks peft, which would otherwise refuse a connected model's own adapters."""
    import_module("imkern.on_transformers.adapters").install()


def _hook(model: PreTrainedModel) -> None:
    base: Any = model.base_model
    layout = base.register_forward_pre_hook(pass_layout, with_kwargs=True)
    base.im_hooks = [layout, *left_padding.register(model)]


def _unhook(model: PreTrainedModel) -> None:
    for hook in vars(model.base_model).pop("im_hooks", []):
        hook.remove()


def _connect(layer: nn.Module, setup: Setup) -> None:
    layer.__class__ = variant_of(FusedLayer, getattr(layer, "stock_class", type(layer)))
    vars(layer)["im_setup"] = setup


def _disconnect(layer: Any) -> None:
    del layer.im_setup
    layer.__class__ = layer.stock_class


def _choose_layers(model: PreTrainedModel, config: IMConfig) -> list[nn.Module]:
    """The layers to change, once it is certain that all of them can be."""
    if problem := obstacle(model.config):
        raise ImkernError(f"This {type(model).__name__} takes no IM connections: {problem}.")
    stack = encoder_layers(model)
    layers = list(dict.fromkeys(stack[number] for number in config.numbers(len(stack))))
    _check_classes(model, layers)
    return layers


def _check_classes(model: PreTrainedModel, layers: Iterable[nn.Module]) -> None:
    family = family_of(model)
    for layer in layers:
        if not family.has_class_of(layer):
            raise ImkernError(
                f"imkern fuses transformers' own {family.layer_class}. This model has a "
                f"{type(layer).__module__}.{type(layer).__name__}, which may differ from it."
            )
        hooks.check_not_dispatched(layer)


def _replace_config(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    base: Any = model.base_model
    for old in (model.config, base.config):
        record.replace_config(model, old, config)


def _connect_as_recorded(post_init: hooks.Call, model: PreTrainedModel) -> None:
    """Every transformers model ends its constructor here, whichever way it is built or loaded."""
    post_init(model)
    config = model.config
    if not config.model_type.startswith(IM_PREFIX):
        if hasattr(config, KEY):
            warn_of_ambiguity(config.name_or_path or "The config", "a stock model")
    elif sync.has_layers(model):
        apply(model, read_settings(getattr(config, KEY, None)))
    elif not sync.connections(model):
        raise ImkernError(
            f"The config is an IM model's ({config.model_type}), and a {type(model).__name__} has "
            "no encoder of that family to connect. Load it with imkern.from_pretrained."
        )


def install(family: str) -> None:
    """Teaches transformers to build and save this family's IM models. It is done only once."""
    hooks.wrap(PreTrainedModel, "post_init", _connect_as_recorded)
    record.install()
    sync.install()
    auto_classes.register(family)
    hooks.FAMILIES_TAUGHT.add(family)
