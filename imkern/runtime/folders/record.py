"""The IM settings as they are kept in a model's config.json, or in an adapter's config."""

import warnings
from collections.abc import Mapping
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.folders.families import FAMILIES, IM_PREFIX, supported_family
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.storage.formats import check_format, stored

KEY, ADAPTER_KEY = "imkern", "imkern_model_config"
FORMAT = 2  # format 1 leaves the activation's name as it is
REFUSAL = ", once you `import imkern.auto`: this model has IM connections"
"""Saved after a name that a loader looks up, so that it fails without imkern and shows this."""
_ACTIVATIONS = {family.activation for family in FAMILIES.values()}


def activations_in(fields: Mapping[str, Any]) -> dict[str, str]:
    """The fields of a config that name the layers' activation, each with the plain name."""
    named = (key for key in _ACTIVATIONS if isinstance(fields.get(key), str))
    return {key: fields[key].removesuffix(REFUSAL) for key in named}


def names_connections(fields: Mapping[str, Any]) -> bool:
    return KEY in fields or str(fields.get("model_type")).startswith(IM_PREFIX)


def split(fields: Mapping[str, Any], subject: object) -> tuple[dict[str, Any], IMConfig | None]:
    """A saved config's stock fields, and its IM settings if it has any."""
    stock = {**fields, "model_type": str(fields.get("model_type"))}
    if not names_connections(fields):
        return stock, None
    family = supported_family(stock["model_type"], str(subject))
    settings = read_settings(stock.pop(KEY, None))
    if stock["model_type"] == family:
        warn_of_ambiguity(subject, "an IM model")
    return stock | activations_in(fields) | {"model_type": family}, settings


def warn_of_ambiguity(subject: object, opened_as: str) -> None:
    warnings.warn(
        f"{subject} has an {KEY!r} entry, but a stock model_type. It was saved by a process that "
        "did not use imkern, and may have been trained without the connections. It opens "
        f"as {opened_as}. Choose with imkern.apply or imkern.remove, and save it again.",
        stacklevel=1,
    )


def entry(settings: IMConfig) -> dict[str, Any]:
    return {"format": FORMAT, **stored(settings)}


def read_settings(record: object) -> IMConfig:
    what = f"The config's {KEY!r} entry"
    if not isinstance(record, dict):
        raise ImkernError(f"{what} is {record!r}, where an IM model has its settings.")
    fields = dict(record)
    check_format(fields.pop("format", None), FORMAT, what)
    return IMConfig.restored(fields, what)
