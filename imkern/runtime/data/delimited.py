"""CSV and TSV as people save them."""

import csv
from collections.abc import Iterator
from itertools import islice

from imkern.errors import ImkernError
from imkern.runtime.data import tables
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.other_heads import TAGGER
from imkern.runtime.data.records import Record
from imkern.runtime.data.text_files import TextFile

_SEPARATORS = "\t,;|"
csv.field_size_limit(2**31 - 1)  # the default is 131,072 characters, and it can only be global


def splits(line: str) -> dict[str, list[str]]:
    """A line's cells under each separator."""
    return {s: next(csv.reader([line], delimiter=s), []) for s in _SEPARATORS}


def _quoted(file: TextFile, separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    rest = islice(file.unchecked_lines(), skipped, None)
    reader, start = csv.reader(rest, delimiter=separator, strict=True), skipped + 1
    try:
        for cells in reader:
            yield start, cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: {error}") from error


def _unquoted(file: TextFile, skipped: int) -> Iterator[tuple[int, list[str]]]:
    rest = islice(enumerate(file.unchecked_lines(), 1), skipped, None)
    return ((number, line.rstrip("\r\n").split("\t")) for number, line in rest)


def _is_table(rows: Iterator[tuple[int, list[str]]]) -> bool:
    widths = (len(cells) for _, cells in rows if any(cells))
    first = next(widths, 0)
    return all(width <= first for width in widths)


def _quotes_are_text(file: TextFile, skipped: int) -> bool:
    """Whether a TSV's quotes belong to its texts, as in GLUE. Spreadsheets use them to quote."""
    try:
        if not sum("\t" in "".join(cells) for _, cells in _quoted(file, "\t", skipped)):
            return False
    except csv.Error:
        return True
    # A quoted cell holds a tab. Trust the quotes only if the file is not a table without them.
    return _is_table(_unquoted(file, skipped)) or not _is_table(_quoted(file, "\t", skipped))


def records(file: TextFile, columns: Columns, name: str) -> Iterator[Record]:
    """Lines above the header and empty rows are passed over."""
    if not (first := file.first_line()):
        return
    top = [splits(line) for line in islice(file.unchecked_lines(), tables.HEADER_WITHIN)]
    found = {
        separator: header
        for separator in _SEPARATORS
        if (header := tables.find_header([line[separator] for line in top], columns))
    }
    if found:
        separator = max(found, key=found.__getitem__)
        skipped, names = -found[separator].height, columns.header[:0]
    else:
        fitting = [s for s, cells in splits(first).items() if len(cells) == len(columns.header)]
        if not fitting:
            raise tables.no_header(name, first, columns)
        separator, skipped, names = fitting[0], 0, columns.header
    raw = separator == "\t" and _quotes_are_text(file, skipped)
    rows = _unquoted(file, skipped) if raw else _quoted(file, separator, skipped)
    advice = f"Put quotes around a text that holds {separator!r}."
    try:
        yield from tables.records(rows, names, f"{name}, line", advice, columns.head == TAGGER)
    except csv.Error as error:
        raise ImkernError(f"{name} cannot be read as a table, at {error}.") from error
