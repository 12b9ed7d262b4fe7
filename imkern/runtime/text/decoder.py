"""Spelling of format 4: the likeliest clean reading of a whole text. csrc/text finds it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cache
from html.entities import html5
from string import ascii_lowercase
from types import ModuleType
from typing import Any, Self

from imkern.errors import ImkernError, UnavailableError
from imkern.runtime.caching import cached_property
from imkern.runtime.compiled import extensions
from imkern.runtime.text import characters
from imkern.runtime.text.edits import TOUCHING, Text

FORMAT = 4
LONGEST = 2**24  # characters in a text
_ENDINGS = "com|org|net|edu|gov|info|biz|io|co|uk|de|fr|ru|cn|ly|html?|txt|pdf|py|js|json|csv|exe"
_MAY_HAVE_ADDRESS = re.compile(r"[&/\\]|\.[a-z]{2}", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?P<entity>&[a-z]\w{1,31};?)|\b(?:[a-z]{2,9}://|www\.|[a-z]:\\\w\w)[!-~]+"
    r"|(?<![^\s(])[~.]{0,2}/[\w.-]{2,64}/[!-~]*"
    rf"|(?<![\w.@+-])[\w.@+-]{{2,128}}\.(?:{_ENDINGS})\b(?:/[!-~]*)?",
    re.IGNORECASE | re.ASCII,
)
_RIGHT_TO_LEFT = "\N{RIGHT-TO-LEFT OVERRIDE}"
_OVERRIDDEN = re.compile(f"(?<={_RIGHT_TO_LEFT})[^\N{POP DIRECTIONAL FORMATTING}\n]+")
Groups = Mapping[str, str]  # from a number to words, with a space between them
Spans = tuple[list[int], list[int]]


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
    """

    words: Groups = field(repr=False)
    pairs: Groups = field(repr=False)
    keep: tuple[str, ...] = ()
    caution: int = 0

    def record(self) -> dict[str, Any]:
        tables = {"words": dict(self.words), "pairs": dict(self.pairs), "keep": [*self.keep]}
        return {"format": FORMAT, "caution": self.caution, **tables}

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
        return cls(record["words"], record["pairs"], tuple(record["keep"]), int(record["caution"]))

    def with_caution(self, caution: int) -> Self:
        other = replace(self, caution=caution)
        vars(other)["_native"] = self._native
        return other

    @cached_property
    def _native(self) -> Any:
        tables = ([(int(n), some) for n, some in own.items()] for own in (self.words, self.pairs))
        touching = (TOUCHING[letter] for letter in ascii_lowercase)
        keys = [sum(1 << ord(key) - ord("a") for key in around) for around in touching]
        return _library().Decoder(
            *tables, [*characters.DRAWINGS.items()], keys, characters.describe
        )

    @cached_property
    def _kept_words(self) -> re.Pattern[str]:
        longest_first = sorted(self.keep, key=len, reverse=True)
        return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)", re.I)

    def _left_alone(self, text: str) -> list[tuple[int, int]]:
        found = _ADDRESS.finditer(text) if _MAY_HAVE_ADDRESS.search(text) else ()
        spans = [match.span() for match in found if not match["entity"] or match[0][1:] in html5]
        if self.keep:
            spans = sorted([*spans, *(word.span() for word in self._kept_words.finditer(text))])
        return spans

    def _read(self, text: str) -> tuple[int, str, str]:
        """The cost, the clean text, and `text` in the order in which it was read.

        People see an overridden run backwards and programs do not, so either may be meant.
        """
        if len(text) > LONGEST:
            raise ImkernError(f"A text has {len(text):,} characters, and the limit is {LONGEST:,}.")
        if _RIGHT_TO_LEFT not in text:
            return self._read_in_order(text)
        shown = _OVERRIDDEN.sub(lambda run: run[0][::-1], text)
        return min(map(self._read_in_order, (shown, text)), key=lambda found: found[0])

    def _read_in_order(self, text: str) -> tuple[int, str, str]:
        cost, clean = self._native.read(text, self._left_alone(text), self.caution)
        return cost, clean, text

    def correct(self, text: str) -> str:
        return self._read(text)[1]

    def spans(self, text: str) -> Spans:
        """For each character of the clean text, its start and its end in `text`."""
        ordered = self._read(text)[2]
        found: Spans = self._native.spans(ordered, self._left_alone(ordered), self.caution)
        return found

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
        return type(self), (self.words, self.pairs, self.keep, self.caution)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # nothing can change it
