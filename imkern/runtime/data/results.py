"""The rows that imkern writes, and reading those of `eval` back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from imkern.runtime.data.columns import column_name
from imkern.runtime.data.labels import Label, is_placeholder
from imkern.runtime.data.other_heads import TEXTS
from imkern.runtime.data.records import BadRowError
from imkern.runtime.storage.formats import check_format

FORMAT = 1  # of a line of --predictions or --mistakes, and of `predict`'s JSON
PREDICTION = "format", "task", "kind", "where", "labels", "predictions", "texts"
MISTAKE = "format", "task", "kind", "where", "label", "predictions", *TEXTS
_SHARED = frozenset(PREDICTION) & frozenset(MISTAKE)


def kept_names(keep: Sequence[str], taken: Collection[str]) -> list[str]:
    """The output's names for kept columns. A name that is `taken` becomes `input_NAME`."""
    names: list[str] = []
    for name in keep:
        while column_name(name) in {*taken, *map(column_name, names)}:
            name = f"input_{name}"
        names.append(name)
    return names


def plain(cell: Any) -> Any:
    """A kept cell as a JSON value. A date or a UUID becomes text."""
    if cell is None or isinstance(cell, str | int | float):
        return cell
    if isinstance(cell, Label):
        return cell.name
    if isinstance(cell, Mapping):
        return {str(key): plain(value) for key, value in cell.items()}
    return [*map(plain, cell)] if isinstance(cell, list | tuple) else str(cell)


def clearest_name(labels: Sequence[str], known: Collection[str] | None = None) -> str:
    """Chooses among models' names for one label: a known one, or else one not like LABEL_0."""
    return min(labels, key=lambda name: (name not in (known or ()), is_placeholder(name)))


def is_result(names: Collection[str]) -> bool:
    return _SHARED.issubset(names)


def read_result(
    fields: Mapping[str, Any], where: str, known: Collection[str] | None
) -> tuple[list[tuple[Any, ...]], object]:
    """A line's texts and its true label. An attack on several models finds a text for each."""
    check_format(fields["format"], FORMAT, where)
    if "texts" not in fields:
        parts = tuple(fields.get(name) for name in TEXTS)
        return [parts if parts[1] else parts[:1]], fields.get("label")
    texts, labels = fields["texts"], fields.get("labels")
    if not (_strings(labels) and isinstance(texts, list) and all(map(_strings, texts))):
        raise BadRowError(f"{where} lacks the lists of texts and labels that `eval` writes.")
    if fields["task"] in ("sample", "certified", "searched") and fields["kind"] == "clean":
        texts = []  # it repeats an earlier line
    return list(dict.fromkeys(map(tuple, texts))), clearest_name(fields["labels"], known)


def _strings(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(part, str) for part in value)
