"""CoNLL files: a word on each line with its tag last, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby

from imkern.runtime.data.columns import Columns
from imkern.runtime.data.other_heads import TAGS, TOKENS
from imkern.runtime.data.records import Record
from imkern.runtime.data.text_files import TextFile

_CELL = re.compile(r"[^ \t\r\n]+")
_COMMENT = re.compile(r"-DOCSTART-|# \S+ =")
_TAG = re.compile(r"O|[BIESLU]-\S+")


def is_conll(file: TextFile, columns: Columns) -> bool:
    """Judges by the first line, for a file whose suffix does not tell."""
    cells = _CELL.findall(top := file.first_line())
    tagged = len(cells) > 1 and (_TAG.fullmatch(cells[-1]) or cells[-1] in (columns.classes or ()))
    return bool(tagged or _COMMENT.match(top))


def records(file: TextFile, columns: Columns, name: str) -> Iterator[Record]:
    lines = enumerate(file.unchecked_lines(), 1)
    cells = ((n, [] if _COMMENT.match(line) else _CELL.findall(line)) for n, line in lines)
    for filled, group in groupby(cells, lambda line: bool(line[1])):
        if filled:
            numbers, rows = zip(*group, strict=True)
            where = f"{name}, line {numbers[0]}"
            if odd := [n for n, row in zip(numbers, rows, strict=True) if len(row) != len(rows[0])]:
                fault = f"{name}, line {odd[0]}, has other columns than line {numbers[0]}."
                yield Record(where, fault=fault)
            else:
                tags = [row[-1] for row in rows] if len(rows[0]) > 1 else None
                yield Record(where, (TOKENS[0], TAGS[0]), ([row[0] for row in rows], tags), True)
