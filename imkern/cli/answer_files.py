"""The forms in which `predict` writes its answers. Each takes them as a stream."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy

from imkern.runtime import display
from imkern.runtime.data.results import FORMAT
from imkern.runtime.data.row import in_groups
from imkern.runtime.predict.heads import Answer
from imkern.runtime.predict.vectors import EMBEDDING

_ROW_GROUP = 8192


class Answers(NamedTuple):
    rows: Iterator[Answer]
    total: int
    columns: Sequence[str]
    kept: Mapping[str, set[type]]  # the columns that are copied from the input, with their types


def _listed(answers: Answers) -> Iterable[Answer]:
    if EMBEDDING not in answers.columns or EMBEDDING in answers.kept:
        return answers.rows
    return (row | {EMBEDDING: numpy.asarray(row[EMBEDDING]).tolist()} for row in answers.rows)


def _cells(row: Answer, names: Iterable[str]) -> list[object]:
    """With JSON for a list, an object or a truth value."""
    cells = ("" if (cell := row.get(name)) is None else cell for name in names)
    return [
        display.as_json(cell) if isinstance(cell, list | dict | bool) else cell for cell in cells
    ]


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {name: round(score, 4) for name, score in value.items()}
    if isinstance(value, list):
        return [round(item, 4) if isinstance(item, float) else item for item in value]
    return f"{value:.4f}" if isinstance(value, float) else value


def as_table(answers: Answers, file: TextIO) -> None:
    own = [name for name in answers.columns if name not in answers.kept]
    print("\t".join(map(display.printable, answers.columns)), file=file)
    for row in _listed(answers):
        cells = _cells(row | {name: _rounded(row.get(name)) for name in own}, answers.columns)
        file.write("\t".join(map(display.printable, cells)) + "\n")


def as_json(answers: Answers, file: TextIO) -> None:
    file.write(f'{{"format": {FORMAT}, "predictions": [')
    for number, row in enumerate(_listed(answers)):
        file.write(f"{',' if number else ''}\n {display.as_json(row)}")
    file.write("\n]}\n")


def _as_json_lines(answers: Answers, file: TextIO) -> None:
    file.writelines(display.as_json(row) + "\n" for row in _listed(answers))


def _as_csv(answers: Answers, file: TextIO) -> None:
    rows = chain([answers.columns], (_cells(row, answers.columns) for row in _listed(answers)))
    csv.writer(file).writerows(map(display.spreadsheet_cell, cells) for cells in rows)


def _as_array(answers: Answers, path: Path) -> None:
    first = next(vectors := (row[EMBEDDING] for row in answers.rows))
    header = {"descr": first.dtype.str, "fortran_order": False}
    with path.open("wb") as file:
        numpy.lib.format.write_array_header_1_0(
            file, header | {"shape": (answers.total, len(first))}
        )
        file.writelines(vector.tobytes() for vector in chain([first], vectors))


def _as_parquet(answers: Answers, path: Path) -> None:
    """A kept column with cells of several kinds, lists or huge integers has them as text."""
    import pyarrow
    from pyarrow import parquet

    kinds: list[tuple[set[type], object]] = [
        ({bool}, pyarrow.bool_()),
        ({int}, pyarrow.int64()),
        ({int, float}, pyarrow.float64()),
    ]

    def column(name: str, cells: list[Any]) -> Any:
        if name == EMBEDDING:
            return pyarrow.FixedSizeListArray.from_arrays(numpy.concatenate(cells), len(cells[0]))
        if name not in answers.kept:
            return pyarrow.array(cells)
        for types, kind in kinds:
            if answers.kept[name] - {type(None)} <= types:
                return pyarrow.array(cells, kind)
        spelt = (c if c is None or isinstance(c, str) else display.as_json(c) for c in cells)
        return pyarrow.array(spelt, pyarrow.string())

    tables = (
        pyarrow.table({name: column(name, [row[name] for row in rows]) for name in answers.columns})
        for rows in in_groups(answers.rows, _ROW_GROUP)
    )
    with parquet.ParquetWriter(path, (first := next(tables)).schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


AS_TEXT = {".csv": _as_csv, ".jsonl": _as_json_lines, ".json": as_json}
AS_VECTORS = {".npy": _as_array, ".parquet": _as_parquet}
