"""Loading a model that was saved with IM connections."""

import os
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from imkern.connection.config import IMConfig
from imkern.kernels import backends
from imkern.models import record
from imkern.models.families import supported_family
from imkern.models.patch import apply

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(
    path: str | os.PathLike[str], backend: str = "auto", *, recompute: bool = True, **kwargs: Any
) -> PreTrainedModel:
    """Load an IM model, with the head and the settings that `save_pretrained` recorded.

    Args:
        path: A folder or a hub name.
        backend: As in `apply`.
        recompute: As in `apply`.
        **kwargs: For transformers' `from_pretrained`, such as `dtype` or `revision`.
    """
    backends.check_name(backend)
    hub = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
    config, settings = read_config(path, **hub)
    if settings is None:
        raise ValueError(
            f"{path} was saved without IM connections. "
            "Load it with transformers, then call imkern.apply."
        )
    config, kwargs = config.from_dict(config.to_dict(), return_unused_kwargs=True, **kwargs)
    model = _model_class(path, config).from_pretrained(
        path, config=config, **hub, **kwargs, use_safetensors=True
    )
    return apply(model, settings, backend, recompute=recompute)


def read_config(
    path: str | os.PathLike[str], **hub: Any
) -> tuple[PreTrainedConfig, IMConfig | None]:
    """A saved model's stock config, and its IM settings if it has any."""
    if os.fspath(path).startswith((".", os.sep)) and not os.path.isdir(path):
        raise FileNotFoundError(f"There is no folder {path}.")
    fields, _ = PreTrainedConfig.get_config_dict(path, **hub)
    if not fields:
        raise FileNotFoundError(f"{path} has no config.json, so it is not a saved model.")
    model_type = str(fields.pop("model_type", None))
    family = supported_family(model_type, str(path))
    is_im = record.KEY in fields or model_type != family
    settings = record.read_settings(fields.pop(record.KEY, None)) if is_im else None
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
