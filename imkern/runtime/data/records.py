"""What every source yields, before its columns are given a meaning."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from imkern.errors import ImkernError

_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    where: str
    names: tuple[Any, ...] = ()
    values: Iterable[Any] = ()
    ragged: bool = False  # whether the source's other records may have other names
    task: str | None = None  # of AdvGLUE
    fault: str | None = None  # why it could not be read
    left_out: str | None = None  # why it does not count as a row
    after_blank: bool = False  # whether a blank row was passed over before it


class BadRowError(ImkernError):
    """A fault of one row, which says nothing about the others."""


class LeftOutError(Exception):
    """The source itself says that a row does not count. The message says what kind it is."""


def record_of(value: object, where: str) -> Record:
    if isinstance(value, Mapping):
        return Record(where, tuple(value), value.values(), True)
    fault = f"{where} must be an object with a text and a label, not {value!r:.60}."
    return Record(where, fault=fault)


def undecodable(text: str, where: str) -> str | None:
    """Why `text` is not Unicode, if it is not. Files are read with their bad bytes escaped."""
    if text.isascii() or not (found := _SURROGATE.search(text)):
        return None
    if 0xDC80 <= (code := ord(found[0])) <= 0xDCFF:
        return (
            f"{where} is not text: it has the byte {code & 0xFF:#x}, which the file's encoding "
            f"lacks, or half of a character, \\u{code:x}. Remove that, or save the file as UTF-8."
        )
    return f"{where} has half of a character, \\u{code:x}, as when an emoji is cut. Remove it."
