"""Loading a saved model, with its IM connections if it has any."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from imkern.kernels import backends
from imkern.models import lora, record
from imkern.models.families import IM_PREFIX, supported_family
from imkern.models.packed import read_encoder
from imkern.models.parts import UnfusableError
from imkern.models.patch import apply, fuse_stock_layers
from imkern.solvers.config import IMConfig

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(
    path: str | os.PathLike[str],
    backend: str = "auto",
    *,
    recompute: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Load a model with the head, and any IM settings, that `save_pretrained` recorded.

    A saved peft adapter comes back as a PeftModel, on the base model that it names.

    Args:
        path: A folder or a hub name.
        backend: As in `apply`. A model with no IM connections stays transformers' own, unless a
            back end is named: its layers then run on that.
        recompute: As in `apply`.
        **kwargs: For transformers' `from_pretrained`, such as `dtype` or `revision`.
    """
    backends.check_name(backend)
    hub = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
    adapter = _read_adapter_config(path, **hub)
    shared = {name: value for name, value in hub.items() if name not in ("revision", "subfolder")}
    if adapter is None:
        config, settings = read_config(path, **hub)
    else:
        shared["revision"] = adapter.get("revision") or "main"
        fields = adapter.get(lora.ADAPTER_KEY) or _config_fields(
            adapter["base_model_name_or_path"], **shared
        )
        config, settings = _parse_config(path, fields)

    def connected(model: Any) -> Any:
        if settings is not None:
            return apply(model, settings, backend, recompute=recompute)
        if backend != "auto":
            inner = model if adapter is None else model.get_base_model()
            try:
                read_encoder(inner)
            except UnfusableError as error:
                raise ValueError(f"backend={backend!r} cannot run {path}: {error}.") from error
            fuse_stock_layers(inner, backend)
        return model

    config, kwargs = config.from_dict(config.to_dict(), return_unused_kwargs=True, **kwargs)
    load = partial(_model_class(path, config).from_pretrained, config=config, use_safetensors=True)
    if adapter is None:
        return connected(load(path, **hub, **kwargs))

    from peft import PeftModel

    if not _find_file(path, "adapter_model.safetensors", **hub):
        raise FileNotFoundError(
            f"{path} has no adapter_model.safetensors. imkern loads no pickles."
        )
    base = load(adapter["base_model_name_or_path"], **shared, **kwargs)
    adapted = PeftModel.from_pretrained(
        base, path, config=lora.stock_adapter_config(adapter), **hub
    )
    return connected(adapted)


def is_im_model(path: str | os.PathLike[str]) -> bool:
    """Whether `from_pretrained` is the way to load `path`, whatever its family."""
    if (adapter := _read_adapter_config(path)) is not None:
        return lora.ADAPTER_KEY in adapter
    fields = _config_fields(path)
    return record.KEY in fields or str(fields.get("model_type")).startswith(IM_PREFIX)


def read_config(
    path: str | os.PathLike[str], **hub: Any
) -> tuple[PreTrainedConfig, IMConfig | None]:
    """A saved model's stock config, and its IM settings if it has any."""
    return _parse_config(path, _config_fields(path, **hub))


def _config_fields(path: str | os.PathLike[str], **hub: Any) -> dict[str, Any]:
    if not _find_file(path, "config.json", **hub):
        raise FileNotFoundError(
            f"{path} has no config.json: it is not a saved model here or on the hub."
        )
    return PreTrainedConfig.get_config_dict(path, **hub)[0]


def _find_file(path: str | os.PathLike[str], name: str, **hub: Any) -> str | None:
    if os.fspath(path).startswith((".", os.sep)) and not os.path.isdir(path):
        raise FileNotFoundError(f"There is no folder {path}.")
    return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)


def _read_adapter_config(path: str | os.PathLike[str], **hub: Any) -> dict[str, Any] | None:
    found = _find_file(path, "adapter_config.json", **hub)
    return json.loads(Path(found).read_bytes()) if found else None


def _parse_config(path: object, fields: dict[str, Any]) -> tuple[PreTrainedConfig, IMConfig | None]:
    model_type = str(fields.pop("model_type", None))
    family, settings = model_type.removeprefix(IM_PREFIX), None
    if record.KEY in fields or model_type != family:
        supported_family(model_type, str(path))
        settings = record.read_settings(fields.pop(record.KEY, None))
    elif family not in CONFIG_MAPPING:
        raise ValueError(f"{path} has the model type {family!r}, which transformers does not know.")
    return CONFIG_MAPPING[family].from_dict(fields), settings


def _model_class(path: object, config: PreTrainedConfig) -> type[PreTrainedModel]:
    name = (config.architectures or ["unnamed class"])[0]
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, PreTrainedModel)):
        raise ValueError(
            f"{path} holds a {name}, which is not one of transformers' classes. Load it with "
            f"{name}.from_pretrained, then call imkern.apply with the settings in its config.json."
        )
    return kind
