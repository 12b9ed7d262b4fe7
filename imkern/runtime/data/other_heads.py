"""Rows for multi-label classifiers, rerankers and taggers."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from imkern.runtime.data.labels import JOINED, Label, label_of
from imkern.runtime.data.records import BadRowError

SINGLE_LABEL, MULTI_LABEL, RERANKER, TAGGER = "single-label", "multi-label", "reranker", "tagger"
TRIPLE = "query", "positive", "negative"
TEXTS, PASSAGE = ("text", "text_pair"), "passage"
QUERIES = "query", "anchor", "question"
TOKENS = "tokens", "words"
TAGS = "ner_tags", "tags", "labels", "label", "entities", "ner", "spans"
Bounds = tuple[tuple[int, int], ...]  # starts and ends in a text
# As FlagEmbedding and sentence-transformers' mining name them, too.
_PASSAGES = re.compile(r"(pos)(?:itives?)?(?:_\d+)?|(neg)(?:atives?)?(?:_\d+)?")
_WORD = re.compile(r"\w+(?:['’]\w+)*|\S")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,\[\]]+""")
_MARKS = {"0": False, "false": False, "1": True, "true": True}
_NUMBER = re.compile(r"[01](\.\d*)?|true|false", re.IGNORECASE)
_IGNORED = "-100"  # transformers' mark for a token with no tag


def words(text: Sequence[str]) -> list[str]:
    """The words of a tagger's row."""
    return text[0].split(" ")


def word_bounds(text: str, start: int, end: int) -> Bounds:
    """The words of a stretch of running text, with each punctuation mark as a word of its own."""
    return tuple(word.span() for word in _WORD.finditer(text, start, end))


def fields_of(kind: str, text: Sequence[str]) -> dict[str, Any]:
    """A row's text, under the names by which it is read."""
    if kind == TAGGER:
        return {TOKENS[0]: words(text)}
    ranked = {2: (QUERIES[0], PASSAGE), 3: TRIPLE} if kind == RERANKER else {}
    return dict(zip(ranked.get(len(text), TEXTS), text, strict=False))


def passages(cell: object) -> list[object]:
    """A cell may hold several. A passage such as "[1]" only looks like a list."""
    found = listed(cell)
    if not isinstance(found, list):
        return [cell]
    spelt = isinstance(cell, str) and not all(isinstance(passage, str) for passage in found)
    return [cell] if spelt else found


def gathered_passages(fields: Mapping[str, object]) -> dict[str, object]:
    """A reranker's positives and negatives, from all the columns that hold some."""
    found: dict[str, list[object]] = {}
    for name, cell in fields.items():
        if kind := _PASSAGES.fullmatch(name):
            gathered = found.setdefault(TRIPLE[1] if kind[1] else TRIPLE[2], [])
            gathered += [] if cell is None or cell == "" else passages(cell)
    return dict(found)


def listed(cell: Any) -> Any:
    """The cell as a list, if it is one or spells one as JSON, Python or NumPy do. Else the cell."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if cell.lstrip(" [")[:1] in "({" or cell.lstrip().startswith("[["):
                return ast.literal_eval(cell.strip())
            return [ast.literal_eval(item) for item in _ITEM.findall(cell)]
    return list(cell) if type(cell) is tuple else cell


def _mark(cell: Any, name: str, where: str) -> bool:
    if (mark := _MARKS.get(re.sub(r"\.0*$", "", str(cell).strip().lower()))) is None:
        raise BadRowError(f"{where} has {cell!r:.60} for the label {name!r}. It must be 1 or 0.")
    return mark


def label_set(cell: Any, where: str, names: Sequence[str]) -> tuple[Label, ...] | None:
    """The labels that a text has, among the model's `names`. None if that is unknown."""
    cell = listed(cell)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if isinstance(cell, str) and cell.strip() not in names:
        parts = (part.strip() for part in re.split("[,;|]", cell))
        known = {name.casefold() for name in names}
        cell = [n for p in parts for n in ([p] if p.casefold() in known else JOINED.split(p))]
    elif not isinstance(cell, list | Mapping):
        cell = [cell]
    if isinstance(cell, list) and len(cell) == len(names):
        marks = all(_NUMBER.fullmatch(str(mark).strip()) for mark in cell)
        cell = dict(zip(names, cell, strict=True)) if marks else cell
    if isinstance(cell, Mapping):
        cell = [name for name, mark in cell.items() if _mark(mark, name, where)]
    return tuple(filter(None, (label_of(name, where, names) for name in cell)))


def tags_of(cell: Any, where: str, count: int) -> tuple[Label | None, ...] | None:
    """A tag for each of `count` words, or None if the cell is empty."""
    cell = listed(cell)
    if not (tags := cell.split() if isinstance(cell, str) else cell):
        return None
    if not isinstance(tags, list) or len(tags) != count:
        raise BadRowError(
            f"{where} has {count} words, and needs as many tags, or spans that each have a start, "
            f"an end and a label, not {cell!r:.80}."
        )
    return tuple(None if str(tag) == _IGNORED else label_of(tag, where) for tag in tags)
