"""Stored formats that can grow: version numbers, and settings that earlier files lack."""

import json
from collections.abc import Mapping
from dataclasses import field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from imkern.errors import ImkernError

Settings = TypeVar("Settings")
Value = TypeVar("Value")
_BEFORE = "before"


def check_format(found: object, newest: int, what: object) -> int:
    """Returns the version, or raises unless it is from 1 to `newest`."""
    if type(found) is not int or not 1 <= found <= newest:
        raise ImkernError(
            f"{what} has format {found!r}, and this imkern reads formats up to {newest}. "
            "If a later release wrote it, upgrade imkern."
        )
    return found


def read_record(path: Path, newest: int) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ImkernError(f"{path} is damaged: {error}") from error
    check_format(record.get("format") if isinstance(record, dict) else None, newest, path)
    return dict(record)


def added(default: Value, *, before: Value) -> Value:
    """A dataclass field that came after format 1. `before` is how imkern behaved without it."""
    return field(default=default, metadata={_BEFORE: before})


def stored(settings: Any) -> dict[str, Any]:
    """A dataclass as JSON values. A field from `added` is left out while it equals `before`.

    That way a new field changes no file, fingerprint or run name that does not use it.
    """
    record = {}
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if _BEFORE not in setting.metadata or value != setting.metadata[_BEFORE]:
            record[setting.name] = stored(value) if is_dataclass(value) else value
    return dict(json.loads(json.dumps(record)))


def restored(kind: type[Settings], record: Mapping[str, Any], what: object) -> Settings:
    """Undoes `stored`, for a dataclass that holds no other."""
    known = fields(kind)  # type: ignore[arg-type]
    values = {f.name: f.metadata[_BEFORE] for f in known if _BEFORE in f.metadata} | dict(record)
    if odd := sorted(values.keys() ^ {setting.name for setting in known}):
        raise ImkernError(
            f"{what} has missing or unknown settings: {odd}. "
            "If a later release wrote it, upgrade imkern."
        )
    return kind(**values)
