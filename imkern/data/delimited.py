"""Lines of text, and CSV and TSV as people save them."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from imkern.data import tables
from imkern.data.columns import Columns
from imkern.data.records import Record, undecodable

_SEPARATORS = "\t,;|"
csv.field_size_limit(2**31 - 1)  # it is 131,072 characters at first, and no reader has its own


def unchecked_lines(path: Path) -> Iterator[str]:
    """Bytes that are not UTF-8 are left for `undecodable` to find, in the row that has them."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        yield from file


def lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(unchecked_lines(path), 1):
        if fault := undecodable(line, f"{path}, line {number}"):
            raise ValueError(fault)
        yield line


def first_line(path: Path) -> str:
    return next((line.strip() for line in lines(path) if line.strip()), "")


def splits(line: str) -> dict[str, list[str]]:
    """A line's cells under each separator."""
    return {s: next(csv.reader([line], delimiter=s), []) for s in _SEPARATORS}


def _quoted(path: Path, separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    rest = islice(unchecked_lines(path), skipped, None)
    reader, start = csv.reader(rest, delimiter=separator, strict=True), skipped + 1
    try:
        for cells in reader:
            yield start, cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {start}: {error}") from error


def _unquoted(path: Path, skipped: int) -> Iterator[tuple[int, list[str]]]:
    rest = islice(enumerate(unchecked_lines(path), 1), skipped, None)
    return ((number, line.rstrip("\n").split("\t")) for number, line in rest)


def _is_table(rows: Iterator[tuple[int, list[str]]]) -> bool:
    widths = (len(cells) for _, cells in rows if any(cells))
    first = next(widths, 0)
    return all(width <= first for width in widths)


def _quotes_are_text(path: Path, skipped: int) -> bool:
    """Spreadsheets quote a TSV's cells. GLUE does not, and has unbalanced quotes."""
    try:
        if not sum("\t" in "".join(cells) for _, cells in _quoted(path, "\t", skipped)):
            return False
    except csv.Error:
        return True
    # A cell with a tab has swallowed its neighbours, unless only the quotes make this a table.
    return _is_table(_unquoted(path, skipped)) or not _is_table(_quoted(path, "\t", skipped))


def records(path: Path, columns: Columns, name: str) -> Iterator[Record]:
    """Lines above the header and empty rows are passed over."""
    if not (first := first_line(path)):
        return
    top = [splits(line) for line in islice(unchecked_lines(path), tables.HEADER_WITHIN)]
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
    raw = separator == "\t" and _quotes_are_text(path, skipped)
    rows = _unquoted(path, skipped) if raw else _quoted(path, separator, skipped)
    advice = f"Put quotes around a text that holds {separator!r}."
    try:
        yield from tables.records(rows, names, f"{name}, line", advice)
    except csv.Error as error:
        raise ValueError(f"{name} cannot be read as a table, at {error}.") from error
