"""The JSON that pandas' `to_json` writes, in each of its orientations."""

from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.data.columns import Columns, column_name


def as_rows(document: Any, columns: Columns, name: str) -> Any:
    """The rows as a list of objects, if the document is such a table. Otherwise the document."""
    if isinstance(document, list):  # "values"
        listed = columns.header and all(isinstance(row, list) for row in document)
        return _named(columns.header, document, name) if listed else document
    if not isinstance(document, dict) or not document:
        return document
    if isinstance(rows := document.get("data"), list):  # "split", and "table"
        split = isinstance(document.get("columns"), list) and all(type(r) is list for r in rows)
        return _named(document["columns"], rows, name) if split else rows
    if not all(isinstance(part, dict) for part in document.values()):
        return document

    def has_text(names: Any) -> bool:
        return not {*map(column_name, names)}.isdisjoint(columns.wanted)

    if not has_text(document) and any(map(has_text, document.values())):  # "index"
        return list(document.values())
    index = dict.fromkeys(key for column in document.values() for key in column)  # "columns"
    return [{title: column.get(key) for title, column in document.items()} for key in index]


def _named(names: Any, rows: list[list[Any]], name: str) -> list[dict[str, Any]]:
    if len({*map(str, names)}) < len(names):
        raise ImkernError(f"{name} has the columns {list(names)}, and two have one name.")
    if odd := next((n for n, row in enumerate(rows, 1) if len(row) != len(names)), None):
        raise ImkernError(f"{name}, row {odd}, has {len(rows[odd - 1])} cells for {list(names)}.")
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]
