"""Rows in a Markdown fence, as they are copied from a chat or a page."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from imkern.errors import ImkernError
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.tables import HEADER_WITHIN
from imkern.runtime.data.text_files import TextFile

_FENCE = re.compile(r"\s*(?:`{3,}|~{3,})\s*(\w*)\s*")
_LANGUAGES = "csv", "tsv", "json", "jsonl", "ndjson"


def _opening(file: TextFile) -> int | None:
    """A fence may follow an introduction. One within a quoted cell or among texts is only text."""
    above = ""
    for index, line in enumerate(islice(file.unchecked_lines(), HEADER_WITHIN)):
        if fence := _FENCE.fullmatch(line):
            signs = fence[1].lower() in _LANGUAGES, above.rstrip().endswith(":")
            introduced = all(signs) if file.suffix in ("", ".txt") else any(signs)
            return index if not above.strip() or (introduced and '"' not in above) else None
        above += line
    return None


def _later_fences(file: TextFile, opening: int) -> Iterator[int]:
    quotes = 0
    for index, line in islice(enumerate(file.unchecked_lines()), opening + 1, None):
        quotes += line.count('"') if file.suffix == ".csv" else 0
        if quotes % 2 == 0 and _FENCE.fullmatch(line):
            yield index


def unfenced(file: TextFile, columns: Columns, name: str) -> TextFile:
    """Only what the file's fence holds, if it has one."""
    if (opening := _opening(file)) is None:
        return file
    closing, further, *_ = *islice(_later_fences(file, opening), 2), None, None
    if further is not None:
        raise ImkernError(
            f"{name} has a second Markdown fence, at line {further + 1}. Keep only the rows."
        )
    outside = sum(
        bool(line.strip()) and not opening <= index <= (closing or index)
        for index, line in enumerate(file.unchecked_lines())
    )
    if outside:
        columns.notify(f"Left out of {name}, lines outside its Markdown fence: {outside:,}.")
    return replace(file, block=slice(opening + 1, closing))
