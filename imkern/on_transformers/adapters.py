"""Giving a model the IM connections of an adapter that peft or transformers loads into it."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from transformers.integrations.peft import PeftAdapterMixin

from imkern.errors import ImkernError
from imkern.on_transformers import hooks, lora, sync
from imkern.on_transformers.folders import HUB_OPTIONS, parse_config
from imkern.on_transformers.modules import named_backend
from imkern.on_transformers.patch import apply, remove
from imkern.runtime.folders.families import check_model, encoder_layers
from imkern.runtime.folders.folder import ADAPTER_CONFIG, Folder
from imkern.runtime.folders.record import ADAPTER_KEY
from imkern.runtime.solvers.config import IMConfig


def _describe(settings: IMConfig | None) -> str:
    return "no IM connections" if settings is None else str(settings)


def _loaded_with(
    load: Callable[[], Any], fields: dict[str, Any] | None, model: Any, others: Iterable[str]
) -> Any:
    """`fields` is the adapter's record, and `others` names the model's other adapters."""
    if fields is None:
        return load()
    check_model(model)
    config, wanted = parse_config("The adapter", fields)
    inside = [model] if sync.has_layers(model) else sync.encoders(model)
    if not inside or sync.family_in(model.config) != config.model_type:
        raise ImkernError(
            f"The adapter is for an IM model of the family {config.model_type!r}, not for a "
            f"{type(model).__name__}. imkern.from_pretrained loads it with its own base model."
        )
    differing = {
        encoder: has for encoder in inside if (has := sync.running_settings(encoder)) != wanted
    }
    for encoder, has in differing.items():
        depth = len(encoder_layers(encoder))
        if depth != config.num_hidden_layers:
            raise ImkernError(
                f"The adapter is for an IM model of {config.num_hidden_layers} layers, and this "
                f"one has {depth}. imkern.from_pretrained loads it with its own base model."
            )
        difference = f"The adapter runs with {_describe(wanted)}, the model with {_describe(has)}"
        if names := sorted(others):
            raise ImkernError(
                f"{difference}, and so do its adapters {names}. All of a model's adapters share "
                "its connections: load this one into a model of its own."
            )
        if has is not None:
            warnings.warn(f"{difference}. The model takes the adapter's settings.", stacklevel=1)
    result = load()
    for encoder in differing:
        if wanted is None:
            remove(encoder)
        else:
            apply(encoder, wanted, named_backend(encoder))
    return result


def _arguments(call: hooks.Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(call).bind(*args, **kwargs).arguments


def _other_adapters(model: Any, name: str) -> set[str]:
    return set(getattr(model, "peft_config", ())) - {name}


def _read_config(read: hooks.Call, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return lora.with_plain_type(read(*args, **kwargs))


def _build_config(build: hooks.Call, kind: type, /, **fields: Any) -> Any:
    recorded = fields.pop(ADAPTER_KEY, None)
    config = build(kind, **fields)
    if recorded is not None:
        lora.record_in(config, recorded)
    return config


def _inject(config_name: str) -> hooks.Call:
    """Returns a wrapper for a function that takes `model`, `adapter_name` and a peft config."""

    def inject(call: hooks.Call, /, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(call, args, kwargs)
        model, name, config = given["model"], given["adapter_name"], given[config_name]
        fields = lora.recorded(config.get(name) if isinstance(config, dict) else config)
        others = _other_adapters(model, name)
        return _loaded_with(lambda: call(*args, **kwargs), fields, lora.unwrapped(model), others)

    return inject


def _saved_record(path: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    hub = {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}
    if os.path.isdir(path):  # whose revision the loaders ignore
        hub.pop("revision", None)
    try:
        return (Folder.open(path, **hub).json(ADAPTER_CONFIG) or {}).get(ADAPTER_KEY)
    except OSError:  # the loader needs only the weights, and has its own words for a missing folder
        return None


def _load_by_peft(call: hooks.Call, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps peft's loader, which reads no config for an adapter that the model has already."""
    given = _arguments(call, args, kwargs)
    model, fields = given["self"], _saved_record(given["model_id"], kwargs)
    others = _other_adapters(model, given["adapter_name"])
    return _loaded_with(lambda: call(*args, **kwargs), fields, lora.unwrapped(model), others)


def _load_by_transformers(call: hooks.Call, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps transformers' loader, which builds no tuner when it swaps an adapter in place."""
    given = _arguments(call, args, kwargs)
    model, name = given["self"], given.get("adapter_name") or "default"
    if name not in getattr(model, "peft_config", ()):
        return call(*args, **kwargs)
    fields = lora.recorded(given.get("peft_config"))
    if path := given.get("peft_model_id"):
        options = kwargs | kwargs.get("download_kwargs", {}) | (given.get("adapter_kwargs") or {})
        fields = _saved_record(path, options)
    others = _other_adapters(model, name)
    return _loaded_with(lambda: call(*args, **kwargs), fields, model, others)


def install() -> None:
    from peft import PeftModel
    from peft.config import PeftConfigMixin
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils import hotswap

    hooks.wrap(PeftConfigMixin, "from_json_file", _read_config)
    hooks.wrap(PeftConfigMixin, "from_peft_type", _build_config)
    hooks.wrap(BaseTuner, "__init__", _inject("peft_config"))
    hooks.wrap(hotswap, "hotswap_adapter_from_state_dict", _inject("config"))
    hooks.wrap(PeftModel, "load_adapter", _load_by_peft)
    hooks.wrap(PeftAdapterMixin, "load_adapter", _load_by_transformers)
