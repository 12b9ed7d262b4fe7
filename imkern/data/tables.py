"""Delimited text and JSON Lines, as rows keyed by lower-case column names."""

import csv
import io
import json
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

Row = dict[str, Any]

MAX_BYTES = 2**28
_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 20  # lines from the top


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MB. Pass a part of it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def column_name(cell: str) -> str:
    return cell.strip().lower()


def _row(path: Path, line: int, cells: Iterable[tuple[str, Any]], wanted: Collection[str]) -> Row:
    row: Row = {}
    for cell, value in cells:
        if (name := column_name(cell)) in row and name in wanted:
            raise ValueError(f"{path}, line {line}: two columns are named {name!r}. Rename one.")
        row[name] = value
    return row


def json_rows(path: Path, wanted: Collection[str]) -> list[Row]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"{path}, line {number}, is not JSON: {error.msg}.") from error
            if not isinstance(record, dict):
                raise ValueError(f"{path}, line {number}, must be a JSON object.")
            rows.append(_row(path, number, record.items(), wanted))
    return rows


def find_header(text: str, wanted: Collection[str]) -> tuple[int, str] | None:
    """The first line with a wanted column name, counting from 0, and its separator."""
    for number, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN)):
        splits = {s: next(csv.reader([line[:4096]], delimiter=s), []) for s in _SEPARATORS}
        named = [s for s, cells in splits.items() if any(column_name(c) in wanted for c in cells)]
        if named:
            return number, max(named, key=lambda separator: len(splits[separator]))
    return None


def _records(lines: list[str], separator: str, first: int) -> list[tuple[int, list[str]]]:
    """Each record's cells, and the number of the line on which it ends."""
    reader = csv.reader(lines, delimiter=separator, strict=True)
    try:
        records = [(first + reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        if separator != "\t":
            raise csv.Error(f"line {first + reader.line_num}: {error}") from error
        records = []
    # Spreadsheets quote tab-separated cells, but GLUE does not, and has unbalanced quotes.
    if separator == "\t" and (not records or any("\t" in c for _, r in records for c in r)):
        return [(first + n, line.rstrip("\n").split("\t")) for n, line in enumerate(lines, 1)]
    return records


def delimited_rows(path: Path, text: str, wanted: Collection[str]) -> list[Row]:
    """Lines above the header and empty rows are passed over."""
    found = find_header(text, wanted)
    if found is None:
        raise ValueError(
            f"{path} has no column named {' or '.join(map(repr, wanted))}. It starts with "
            f"{text.lstrip().partition(chr(10))[0][:100]!r}. Name the column with --column."
        )
    skipped, separator = found
    try:
        (_, header), *records = _records(list(io.StringIO(text))[skipped:], separator, skipped)
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as a table, at {error}.") from error
    rows = []
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line}, has {len(cells)} cells under a header of {len(header)}. "
                f"Put quotes around a text that holds {separator!r}."
            )
        if any(cell.strip() for cell in cells):
            rows.append(_row(path, line, zip(header, cells, strict=False), wanted))
    return rows
