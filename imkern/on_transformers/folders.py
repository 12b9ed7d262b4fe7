"""A saved model's config, as one of transformers' objects."""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from imkern.errors import ImkernError
from imkern.runtime.folders.config import config_fields, stock_fields
from imkern.runtime.folders.folder import Folder
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.storage.files import reading

HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "token"),
    *("revision", "subfolder"),
)


def read_config(folder: Folder) -> tuple[PreTrainedConfig, IMConfig | None]:
    """A saved model's stock config, and its IM settings if it has any."""
    return parse_config(folder, config_fields(folder))


def parse_config(
    subject: object, saved: Mapping[str, Any]
) -> tuple[PreTrainedConfig, IMConfig | None]:
    fields, settings = stock_fields(saved, subject)
    if (family := fields.pop("model_type")) not in CONFIG_MAPPING:
        raise ImkernError(
            f"{subject} cannot be read as a model: transformers does not know its type {family!r}."
        )
    with reading(subject, "a model"):
        fields = PreTrainedConfig._decode_special_floats(fields)  # as its own reader of files does
        return CONFIG_MAPPING[family].from_dict(fields), settings
