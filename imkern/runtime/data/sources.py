"""Files, data sets and collections in memory, as records."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.data import (
    attack_logs,
    conll,
    delimited,
    folders,
    frames,
    results,
    tables,
    workbooks,
)
from imkern.runtime.data.columns import USUAL_LABELS, Columns, column_name
from imkern.runtime.data.fences import unfenced
from imkern.runtime.data.labels import Label
from imkern.runtime.data.other_heads import TAGGER
from imkern.runtime.data.records import Record, record_of, undecodable
from imkern.runtime.data.text_files import TextFile, tell_of_guess
from imkern.runtime.storage.files import reading
from imkern.runtime.storage.formats import check_format

MAX_JSON_BYTES = 2**28  # a .json file is the one kind that is read whole
_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-]+(:[\w.-]+)?:[\w.\[\]%:+-]+")
_PART = re.compile(r"(.+\.(?:xls[xm]|zip)):(.+)", re.IGNORECASE)  # a sheet, or a member
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?: , )?")


def file_of(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """What a source reads on disk, and the part of it that it names."""
    path = Path(os.path.expanduser(source))
    if not path.exists() and (found := _PART.fullmatch(os.fspath(source))):
        return Path(os.path.expanduser(found[1])), found[2]
    return path, None


def records(source: Any, columns: Columns, name: str) -> Iterator[Record]:
    if not isinstance(source, str | os.PathLike):
        return _in_memory(source, name)
    path, part = file_of(source)
    if path.is_dir():
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return _in_memory(_saved_dataset(path, name), name)
        return folders.records(path, columns, name)
    if not path.exists():
        if part is None and _HUB_NAME.fullmatch(name):
            return _in_memory(_hub_dataset(name), name)
        raise FileNotFoundError(
            f"There is no file {name}. For a data set on the hub, write NAME:SPLIT or "
            "NAME:CONFIG:SPLIT, as in nyu-mll/glue:sst2:validation."
        )
    if not path.is_file():
        raise ImkernError(f"{name} is a pipe or a device, and rows are read twice. Give a file.")
    if part and path.suffix.lower() != ".zip":
        return workbooks.records(TextFile(path), columns, name, part)
    newline = "" if columns.head == TAGGER else None  # whose offsets count every character
    return _from_file(TextFile(path, columns.encoding, part, newline), columns, name)


def _from_file(file: TextFile, columns: Columns, name: str) -> Iterator[Record]:
    if (reader := _READERS.get(file.suffix)) is None:
        kinds = ", ".join(filter(None, _READERS))
        raise ImkernError(f"{name} must be a {kinds} file, or have no extension.")
    if reader not in (workbooks.records, _parquet):
        tell_of_guess(file, columns, name)
        file = unfenced(file, columns, name)
    lines = reader is _plain or file.suffix == ".tsv"
    if lines and columns.head == TAGGER and conll.is_conll(file, columns):
        reader = conll.records
    return reader(file, columns, name)


def _plain(file: TextFile, columns: Columns, name: str) -> Iterator[Record]:
    """A text on each line, unless the first lines show a table or JSON."""
    top = file.first_line()
    if not file.suffix and (top in ("[", "{") or top.startswith(('[{"', '{"'))):
        return _json(file, columns, name)
    if top.startswith('{"') and top.endswith("}"):
        return _json_lines(file, columns, name)
    below = islice(file.unchecked_lines(), tables.HEADER_WITHIN)  # the header may be under a title
    headed = any(_names_texts(names, columns) for names in _readings(top)) or any(
        _names_texts(names, columns) and not names.isdisjoint(USUAL_LABELS)
        for line in below
        for names in _readings(line.strip())
    )
    if (headed or columns.text or columns.header) and not _FASTTEXT_LABEL.search(top):
        return delimited.records(file, columns, name)
    return _texts(file, name)


def _readings(line: str) -> Iterator[set[str]]:
    """The column names that `line` would give as a header, under each separator."""
    for separator, cells in delimited.splits(line).items():
        if separator == "\t" or f"{separator} " not in line:  # which would be prose
            yield set(map(column_name, cells))


def _names_texts(names: set[str], columns: Columns) -> bool:
    return any(map(names.issuperset, columns.usual_texts))


def _texts(file: TextFile, name: str) -> Iterator[Record]:
    """A text on each line, with any labels that are written as fastText writes them."""
    blank = False
    for number, line in enumerate(file.unchecked_lines(), 1):
        if labels := _FASTTEXT_LABEL.findall(line) if "__label__" in line else []:
            line = _FASTTEXT_LABEL.sub("", line)
        if labels or line.strip():
            label = labels[0] if len(labels) == 1 else labels or None
            where, cells = f"{name}, line {number}", (line.strip(), label)
            yield Record(where, ("text", "label"), cells, True, after_blank=blank)
        else:
            blank = True


def _json_lines(file: TextFile, columns: Columns, name: str) -> Iterator[Record]:
    for number, line in enumerate(file.unchecked_lines(), 1):
        if line.strip():
            where = f"{name}, line {number}"
            try:
                yield record_of(json.loads(line), where)
            except (ValueError, RecursionError) as error:
                why = getattr(error, "msg", error)  # without the position within the line
                fault = undecodable(line, where) or f"{where}, is not JSON: {why}."
                yield Record(where, fault=fault)


def _json_or_lines(file: TextFile, columns: Columns, name: str) -> Iterator[Record]:
    reader = _json if file.first_line()[:2] in ("[", "[{") else _json_lines
    return reader(file, columns, name)


def _json(file: TextFile, columns: Columns, name: str) -> Iterator[Record]:
    with file.binary() as data:
        data.seek(MAX_JSON_BYTES)
        too_large = bool(data.read(1))
    if too_large:
        raise ImkernError(
            f"{name} is past the limit of {MAX_JSON_BYTES >> 20} MB for JSON. Save it as .jsonl."
        )
    text = "".join(file.lines()).rstrip()
    try:
        document = json.loads(text or "[]")
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ImkernError(f"{name}, line {error.lineno}, is not JSON: {error.msg}.") from error
        yield from _json_lines(file, columns, name)  # as `datasets` saves a .json
        return
    except (ValueError, RecursionError) as error:  # a huge number, or nesting that is too deep
        raise ImkernError(f"{name} cannot be read as JSON: {error}") from error
    if attack_logs.is_advglue(document):
        yield from attack_logs.advglue_records(document, columns, name)
        return
    if isinstance(document, dict) and document.keys() == {"format", "predictions"}:
        check_format(document["format"], results.FORMAT, name)  # as `predict` writes
        document = document["predictions"]
    document = frames.as_rows(document, columns, name)
    yield from _in_memory(document if isinstance(document, list | dict) else [document], name)


def _parquet(file: TextFile, columns: Columns, name: str) -> Iterator[Record]:
    from pyarrow import parquet

    def rows() -> Iterator[dict[str, Any]]:
        with reading(name, "Parquet"):
            for batch in table.iter_batches(1024):
                yield from batch.to_pylist()

    with file.binary() as data:
        with reading(name, "Parquet"):
            table = parquet.ParquetFile(data)
            features = _parquet_features(table.schema_arrow)
        yield from _numbered(rows(), features, name)


def _parquet_features(schema: Any) -> Any:
    """The features of the integer columns only, since `datasets` cannot read every other type."""
    import pyarrow

    if b"huggingface" not in (schema.metadata or {}):
        return {}
    from datasets import Features

    kinds = {field: getattr(field.type, "value_type", field.type) for field in schema}  # of lists
    whole = [field for field, kind in kinds.items() if pyarrow.types.is_integer(kind)]
    return Features.from_arrow_schema(pyarrow.schema(whole, schema.metadata))


def _saved_dataset(path: Path, name: str) -> Any:
    import datasets

    with reading(name, "a folder that `datasets` saved"):
        return datasets.load_from_disk(str(path))


def _hub_dataset(name: str) -> Any:
    import datasets

    head, bracket, part = name.partition("[")
    *path, split = head.split(":")
    try:
        return datasets.load_dataset(*path, split=split + bracket + part)
    except Exception as error:  # the hub's client has many kinds of its own
        raise OSError(f"{name} is no file, and did not load as a data set: {error}") from error


def _in_memory(rows: Any, name: str) -> Iterator[Record]:
    if hasattr(rows, "notna"):  # a DataFrame
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "with_format"):  # a Dataset, whose rows may come as frames or tensors
        if isinstance(rows, Mapping):
            raise ImkernError(
                f"{name} has the splits {list(rows)}. Pass one, or the folder of one."
            )
        if getattr(rows, "format", {}).get("type") != "custom":
            rows = rows.with_format(None)
    elif isinstance(rows, Mapping):
        if rows and all(isinstance(column, list) for column in rows.values()):
            if len(set(map(len, rows.values()))) > 1:
                raise ImkernError(f"{name} has columns of different lengths: {list(rows)}.")
            rows = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        else:
            rows = [rows]
    elif not isinstance(rows, Iterable):
        raise TypeError(f"{name} must be dicts, a Dataset, a DataFrame or a path, not {rows!r}.")
    return _numbered(rows, getattr(rows, "features", None) or {}, name)


def _numbered(rows: Iterable[Any], features: Mapping[str, Any], name: str) -> Iterator[Record]:
    """Numbers the rows. A `datasets` ClassLabel becomes its name, and its -1 becomes None."""
    kinds = {column: getattr(kind, "feature", kind) for column, kind in features.items()}
    named = {column: kind.names for column, kind in kinds.items() if hasattr(kind, "names")}
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        for column, names in named.items():
            row[column] = _named(row[column], names, where)
        yield record_of(row, where)


def _named(cell: Any, names: list[str], where: str) -> Any:
    if isinstance(cell, list):
        return [_named(tag, names, where) for tag in cell]
    if (index := -1 if cell is None else int(cell)) >= len(names):
        raise ImkernError(f"{where} has the class {index}, and its schema names {len(names)}.")
    return Label(names[index], index) if index >= 0 else None


_READERS = {
    "": _plain,
    ".txt": _plain,
    ".csv": delimited.records,
    ".tsv": delimited.records,
    ".xlsx": workbooks.records,
    ".xlsm": workbooks.records,
    ".json": _json,
    ".jsonl": _json_or_lines,
    ".ndjson": _json_or_lines,
    ".parquet": _parquet,
    **dict.fromkeys((".conll", ".iob", ".bio"), conll.records),
    **dict.fromkeys((".train", ".valid", ".test"), _plain),  # as fastText's files are named
}
