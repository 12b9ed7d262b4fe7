"""Formatting for a terminal, spreadsheets and JSON, with users' text escaped."""

import json
from collections.abc import Sequence


def printable(text: object, keep: str = "") -> str:
    """The text with its control characters spelt out, so that they cannot drive a terminal."""
    if (text := str(text)).isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def as_json(record: object, indent: int | None = None) -> str:
    """JSON has no NaN and no infinity, so they become null."""
    loose = json.dumps(record, indent=indent)
    if "NaN" not in loose and "Infinity" not in loose:
        return loose
    return json.dumps(json.loads(loose, parse_constant=lambda name: None), indent=indent)


def quoted(texts: Sequence[str], width: int = 60) -> str:
    text = " | ".join(texts)
    return repr(text if len(text) <= width else text[: width - 3] + "...")


def some(items: Sequence[str], most: int = 10, separator: str = "; ") -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])


def counted(count: float, plural: str) -> str:
    return f"{count:,.10g} {plural.removesuffix('s') if count == 1 else plural}"


def spreadsheet_cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str) or value.removeprefix("-").isdecimal():
        return value
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
