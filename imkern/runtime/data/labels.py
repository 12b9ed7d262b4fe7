"""Labels in files, and which of a model's classes each one means."""

import math
import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from imkern.errors import ImkernError
from imkern.runtime.data.records import BadRowError

JOINED = re.compile(r"(?<=.)#(?=[^#])")  # between the labels of one row, as Doccano writes them
_PLACEHOLDER = re.compile(r"label_\d+")
_WHOLE = re.compile(r"([+-]?\d{1,18})([.,]0*)?([eE]\+0+)?")
_SCORE = re.compile(r"[+-]?(\d*[.,]\d+(e[+-]?\d+)?%?|\d+e-\d+)")
_NUMERALS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
# What spreadsheets, pandas and databases write for no value.
_MISSING = re.compile(r"#(N/A|NULL!|NUM!|REF!|DIV/0!|NAME\?|VALUE!)|NaN|<NA>|\\N")
_DOUBTFUL = ("na", "n/a", "nan", "null")  # no value, unless a class is known to have that name
# These stand for no value in a column of numbers.
_NO_NUMBER = (*_DOUBTFUL, "none", "nil", "missing", "inf", "-inf", "?", "-", ".")


class Label(NamedTuple):
    """A label as the source gives it. Some sources have both a name and a number for a class."""

    name: str
    number: int | None = None


def label_of(cell: object, where: str, known: Collection[str] | None = None) -> Label | None:
    """A cell's label, or None if it has no value. A name in `known` is never taken as missing."""
    if isinstance(cell, Label):
        return cell
    if isinstance(cell, Mapping):  # spaCy's
        if not all(score in (0, 1, None) for score in cell.values()):
            raise BadRowError(f"{where} has the scores {cell!r:.80}. A label is needed: 1 or 0.")
        cell = [name for name, score in cell.items() if score]
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        if len(cell) > 1:
            raise BadRowError(f"{where} has the labels {cell}. imkern needs one label for a row.")
        return label_of(cell[0], where, known) if cell else None
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    name = str(cell).strip()
    if _MISSING.fullmatch(name) or (known is not None and name.casefold() in _DOUBTFUL):
        return Label(name) if _key(name) in map(_key, known or ()) else None
    return Label(name) if name else None


def _key(name: str) -> str:
    """The same for "Not entailment." and "not_entailment", and for "1.0" and "1"."""
    if whole := _WHOLE.fullmatch(name := unicodedata.normalize("NFKC", name).strip()):
        return str(int(whole[1]))
    return re.sub(r"(?<=\w)[\s-]+", "_", name.casefold().rstrip(".") or name)


def is_placeholder(name: str) -> bool:
    return _PLACEHOLDER.fullmatch(_key(name)) is not None


def _is_number(key: str) -> bool:
    return _WHOLE.fullmatch(key) is not None


def _numbers_in(key: str) -> list[int]:
    parts = re.findall(r"\d{1,18}|[^\W\d_]+", key)
    spelt = [_NUMERALS.index(part) for part in parts if part in _NUMERALS]
    return [int(part) for part in parts if part.isdecimal()] + spelt


def _flag(pairs: Iterable[tuple[object, str]]) -> str:
    return "--label-map " + shlex.quote(",".join(f"{theirs}={ours}" for theirs, ours in pairs))


def _check_are_classes(names: Mapping[str, str]) -> None:
    """Refuses a column of numbers that holds scores, or marks for missing values."""
    odd = [n for key, n in names.items() if not _is_number(key) and key not in ("true", "false")]
    scores = [name for name in odd if _SCORE.fullmatch(name.lower())]
    gaps = [name for name in odd if name.lower() in _NO_NUMBER]
    if len(scores) + len(gaps) < len(odd):  # beside words, they are names like any other
        return
    if scores:
        raise ImkernError(
            f"The labels are scores, such as {', '.join(scores[:3])}, and a classifier needs "
            "classes. Choose another column with --label-column, or give each value a class, as in "
            f"{_flag([(scores[0], 'CLASS')])}."
        )
    if 0 < len(gaps) < len(names):
        raise ImkernError(
            f"The label {gaps[0]!r} stands among numbers, and looks like a missing one. Empty its "
            f"cells and add --skip-bad-rows, or name its class: {_flag([(gaps[0], 'CLASS')])}."
        )


def class_names(labels: Iterable[Label]) -> list[str]:
    """The classes that `labels` hold. Their order and spelling do not depend on the rows' order."""
    found: dict[str, Label] = {}
    for label in sorted(set(labels), key=lambda label: label.name):
        key = _key(label.name)
        found[key] = Label(key, int(key)) if _is_number(key) else label  # lower case sorts last
    for label in found.values():
        if len(parts := JOINED.split(label.name)) > 1 and found.keys() & set(map(_key, parts)):
            raise ImkernError(
                f"The label {label.name!r} joins several, as in Doccano's export, and training "
                f"needs one for a row. Choose, as in {_flag([(label.name, parts[0])])}."
            )
    _check_are_classes({key: label.name for key, label in found.items()})
    order = sorted(found, key=lambda key: (found[key].number is None, found[key].number, key))
    return [found[key].name for key in order]


class Classes:
    """A model's classes. Labels are matched by name, and by number where a side has no names."""

    def __init__(self, names: Sequence[str], label_map: Mapping[Any, Any] | None = None):
        self.names = [str(name) for name in names]
        self._keys = [_key(name) for name in self.names]
        self._numbered = all(map(_is_number, self._keys))
        self.nameless = self._numbered or all(map(is_placeholder, self.names))
        # Beside "1 star" to "5 stars", a 3 may be a rating or a place in the list.
        self._numbers = [_numbers_in(key) for key in self._keys]
        misplaced = [
            any(number <= len(names) for number in numbers) and place not in numbers
            for place, numbers in enumerate(self._numbers)
        ]
        self._ambiguous = 2 * sum(misplaced) >= len(names)
        self._found: dict[Label, int | None] = {}
        self._map: dict[str, int] = {}
        for entry in (label_map or {}).items():
            theirs, ours = map(str, entry)
            if self._find(ours) is None:  # written the other way round, as in LABEL_0=negative
                theirs, ours = ours, theirs
            if (index := self._find(ours)) is None:
                raise ImkernError(
                    f"The label map has {ours}={theirs}, and neither is among {self._listed()}."
                )
            self._map[_key(theirs)] = index

    def _listed(self) -> str:
        more = f" and {len(self.names) - 8} more" if len(self.names) > 8 else ""
        return f"the model's labels, {', '.join(map(repr, self.names[:8]))}{more}"

    def _by_name(self, name: str) -> int | None:
        if self.names.count(name) == 1:
            return self.names.index(name)
        return self._keys.index(key) if self._keys.count(key := _key(name)) == 1 else None

    def _by_place(self, name: str) -> int | None:
        if self._ambiguous or not _is_number(key := _key(name)):
            return None
        if self._numbered and self._keys != [str(i) for i in range(len(self.names))]:
            return None  # classes named 1 to 5 have no class 0
        return int(key) if 0 <= int(key) < len(self.names) else None

    def _find(self, name: str) -> int | None:
        return self._by_place(name) if (index := self._by_name(name)) is None else index

    def find(self, label: Label) -> int | None:
        for spelling in label:
            if spelling is not None and (key := _key(str(spelling))) in self._map:
                return self._map[key]
        if label.number is None:
            return self._find(label.name)
        # A source that names its classes "1" and "2" still numbers them from 0.
        place = self._by_place(str(label.number))
        if self.nameless and place is not None:
            return place
        if (index := self._by_name(label.name)) is None and _key(label.name) == str(label.number):
            return place
        return index

    def index(self, label: Label, where: str) -> int:
        if label not in self._found:
            self._found[label] = self.find(label)
        if (index := self._found[label]) is None:
            raise ImkernError(f"{where} has the label {label.name!r}, {self._advice(label)}")
        return index

    def _advice(self, label: Label) -> str:
        """How to map an unknown label. It never guesses which class is meant."""
        rated = all(len(numbers) == 1 for numbers in self._numbers) and len(self.names) <= 11
        if not (self._ambiguous and _is_number(_key(label.name))) or self._numbered:
            return (
                f"which is not among {self._listed()}. If it means one of them, put that one for "
                f"CLASS in {_flag([(label.name, 'CLASS')])}."
            )
        doubt = f"which may be a number in one of {self._listed()}, or a place among them from 0."
        if not rated:
            return f"{doubt} Say what each number means, as in {_flag([(label.name, 'CLASS')])}."
        by_name = _flag((n, name) for (n,), name in zip(self._numbers, self.names, strict=True))
        return (
            f"{doubt} For the first, add {by_name}. For the second, {_flag(enumerate(self.names))}."
        )
