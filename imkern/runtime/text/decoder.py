"""Spelling of formats 4 and 5: the likeliest clean reading of a whole text. csrc/text finds it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cache, partial
from string import ascii_lowercase
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy
from numpy.typing import NDArray

from imkern.errors import ImkernError, UnavailableError
from imkern.runtime.caching import cached_property
from imkern.runtime.compiled import extensions
from imkern.runtime.text import characters, spared
from imkern.runtime.text.edits import TOUCHING, Text

# Format 4 spares only addresses, knows no other alphabets, and lists words of the user's rows.
FORMATS = 4, 5
FORMAT = FORMATS[-1]
LONGEST = 2**24  # characters in a text
_SHORT = 1000  # characters. Most such texts are read as they are, with no need to spare anything.
_RIGHT_TO_LEFT = "\N{RIGHT-TO-LEFT OVERRIDE}"
_OVERRIDDEN = re.compile(f"(?<={_RIGHT_TO_LEFT})[^\N{POP DIRECTIONAL FORMATTING}\n]+")
Groups = Mapping[str, str]  # from a number to words, with a space between them
Positions = NDArray[numpy.int32]


class Reading(NamedTuple):
    text: str
    cost: int
    work: int  # the steps that finding it took
    starts: Positions  # if they were asked for: of each character, in the given text
    ends: Positions


@cache
def _library() -> ModuleType:
    try:
        return extensions.decoder().load()
    except UnavailableError as error:
        raise ImkernError(f"The spelling decoder must be compiled, but {error}") from error


@dataclass(frozen=True, eq=False)
class Decoder:
    """Threads may share it. Its numbers are in tenths of a nat.

    Attributes:
        words: The known words, by their cost.
        pairs: Pairs of them, by how much less the second costs after the first.
        keep: Words that are never changed.
        caution: How much less an unknown word costs, unless the text around it is disguised.
        version: The format whose rules apply.
    """

    words: Groups = field(repr=False)
    pairs: Groups = field(repr=False)
    keep: tuple[str, ...] = ()
    caution: int = 0
    version: int = FORMAT

    def record(self) -> dict[str, Any]:
        tables = {"words": dict(self.words), "pairs": dict(self.pairs), "keep": [*self.keep]}
        return {"format": self.version, "caution": self.caution, **tables}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], what: str) -> Self:
        def is_table(table: Any) -> bool:
            pairs = table.items() if isinstance(table, dict) else [("", None)]
            return all(re.fullmatch("[0-9]{1,4}", n) and isinstance(some, str) for n, some in pairs)

        words, pairs, keep, caution = map(record.get, ("words", "pairs", "keep", "caution"))
        listed = isinstance(keep, list) and all(isinstance(word, str) and word for word in keep)
        if not (
            words and is_table(words) and is_table(pairs) and listed and caution in range(1000)
        ):
            raise ImkernError(f"{what} is damaged: a list of words is missing.")
        tables = record["words"], record["pairs"], tuple(record["keep"])
        return cls(*tables, int(record["caution"]), record["format"])

    def with_caution(self, caution: int) -> Self:
        other = replace(self, caution=caution)
        vars(other)["_native"] = self._native
        return other

    @cached_property
    def _native(self) -> Any:
        tables = ([(int(n), some) for n, some in own.items()] for own in (self.words, self.pairs))
        touching = (TOUCHING[letter] for letter in ascii_lowercase)
        keys = [sum(1 << ord(key) - ord("a") for key in around) for around in touching]
        drawings = [*characters.DRAWINGS.items()]
        describe = partial(characters.describe, self.version)
        return _library().Decoder(self.version, *tables, drawings, keys, describe)

    @cached_property
    def _kept_words(self) -> re.Pattern[str]:
        longest_first = sorted(self.keep, key=len, reverse=True)
        return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)", re.I)

    def _spared(self, text: str) -> bytes:
        marks = spared.by_kind(text) if self.version >= 5 else bytearray(len(text))
        spared.keep_addresses(text, marks)
        for word in self._kept_words.finditer(text) if self.keep else ():
            spared.mark(marks, word.span(), spared.Spared.KEPT)
        return bytes(marks)

    def _search(self, text: str, marks: bytes, with_spans: bool) -> Reading:
        clean, cost, work, starts, ends = self._native.read(text, marks, self.caution, with_spans)
        starts, ends = numpy.frombuffer(starts, numpy.int32), numpy.frombuffer(ends, numpy.int32)
        return Reading(clean, cost, work, starts, ends)

    def _read_in_order(self, text: str, with_spans: bool) -> Reading:
        if self.version < 5 or len(text) > _SHORT:
            return self._search(text, self._spared(text), with_spans)
        reading = self._search(text, b"", with_spans)
        if reading.text != text and any(marks := self._spared(text)):
            return self._search(text, marks, with_spans)
        return reading

    def read(self, text: str, with_spans: bool = False) -> Reading:
        """People see an overridden run backwards and programs do not, so either may be meant."""
        if len(text) > LONGEST:
            raise ImkernError(f"A text has {len(text):,} characters, and the limit is {LONGEST:,}.")
        if _RIGHT_TO_LEFT not in text:
            return self._read_in_order(text, with_spans)
        order = _shown_order(text)
        codes = numpy.frombuffer(text.encode("utf-32-le", "surrogatepass"), numpy.uint32)
        turned = codes[order].tobytes().decode("utf-32-le", "surrogatepass")
        shown, written = (self._read_in_order(own, False) for own in (turned, text))
        if written.cost < shown.cost or (written.cost == shown.cost and self.version >= 5):
            return self._read_in_order(text, True) if with_spans else written
        return _turned_back(self._read_in_order(turned, True), order) if with_spans else shown

    def correct(self, text: str) -> str:
        return self.read(text).text

    def changes(self, text: str) -> Iterable[tuple[str, str]]:
        """The words between spaces that it changes, each with what it becomes."""
        if (clean := self.correct(text)) != text:
            before, after = text.split(), clean.split()
            for kind, i, j, k, n in SequenceMatcher(None, before, after).get_opcodes():
                if kind != "equal":
                    yield " ".join(before[i:j]), " ".join(after[k:n])

    def changed_share(self, texts: Iterable[Text]) -> float:
        """Of the words between spaces."""
        parts = [part for text in texts for part in text]
        changed = sum(len(old.split()) for part in parts for old, _ in self.changes(part))
        return changed / max(sum(len(part.split()) for part in parts), 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.words, self.pairs, self.keep, self.caution, self.version)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # nothing can change it


def _shown_order(text: str) -> Positions:
    """The positions of the characters, in the order in which people see them."""
    order = numpy.arange(len(text), dtype=numpy.int32)
    for run in _OVERRIDDEN.finditer(text):
        order[run.start() : run.end()] = order[run.start() : run.end()][::-1]
    return order


def _turned_back(reading: Reading, order: Positions) -> Reading:
    """With its spans in the text as it was written. They then run backwards in an override."""
    first = order[reading.starts]
    last = order[numpy.maximum(reading.ends - 1, reading.starts)]
    starts, ends = numpy.minimum(first, last), numpy.maximum(first, last)
    ends += reading.ends > reading.starts
    return reading._replace(starts=starts, ends=ends)
