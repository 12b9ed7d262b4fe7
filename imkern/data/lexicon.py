"""Spelling correction: an unknown word becomes the known word that most likely was meant.

Hardened folders and their certificates rest on this rule, so a change of it needs a new format.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Self

import regex
from symspellpy import SymSpell, Verbosity

from imkern.data import look_alikes
from imkern.data.variants import in_case_of, typos
from imkern.formats import check_format

FORMAT = 2  # 1 takes the commonest word one edit away, and leaves words of two letters alone
MAX_WORDS = 500_000
_LONGEST = 40  # letters of a word that is corrected
_PER_TYPO = 50  # uses of a word for each given keyboard typo of it
_PER_EDIT = 10  # such typos for each given edit of another kind
_CHUNK = regex.compile(r"\S+")
_ADDRESS = regex.compile(r"://|[@#_\\]|\w\.\w|/[^/]*/")  # with paths, tags and identifiers
_WORD = regex.compile(r"[\p{L}\p{Nd}\p{Cf}][\p{L}\p{M}\p{Nd}\p{Cf}]*")
_LATIN_WORD = regex.compile(rf"\p{{Latin}}{{1,{_LONGEST}}}")
_APOSTROPHES = "'", "\N{RIGHT SINGLE QUOTATION MARK}"
_INNER_DIGITS = regex.compile(r"[a-z][a-z0-9]+[a-z]")
_FOR_DIGITS = [
    str.maketrans({digit: letter for letter, digit in pairs})
    for pairs in (reversed(look_alikes.DIGITS.items()), look_alikes.DIGITS.items())
]  # 1 is an i, or else an l


def usual_count(rank: Any) -> Any:
    """Zipf's law for ranks from 0, with the weight that a vocabulary's order has beside counts."""
    return 500 / (rank + 10)


class Lexicon:
    """Known words of the Latin script, in lower case, the commonest first. Threads may share it."""

    def __init__(self, words: Iterable[str], version: int = FORMAT) -> None:
        usable = (word.lower() for word in words if _LATIN_WORD.fullmatch(word))
        self.words = list(dict.fromkeys(usable))[:MAX_WORDS]
        self._known = {word: rank for rank, word in enumerate(self.words)}
        self._version, self._lock = version, threading.Lock()
        self._meant = lru_cache(1 << 16)(self._likeliest)

    @classmethod
    def of(cls, texts: Iterable[str], vocabulary: Iterable[str], kept: Iterable[str] = ()) -> Self:
        """The texts' words, those to be `kept`, and the vocabulary's.

        One of the last is left out if it is likelier to be a typo of a word of the texts.
        """
        chunks = (chunk for text in texts for chunk in text.split() if not _ADDRESS.search(chunk))
        counts = Counter(word.lower() for chunk in chunks for word in _WORD.findall(chunk))
        kept = cls(kept).words
        ranked = enumerate(cls([*vocabulary, *kept]).words)
        often = counts + Counter({word: usual_count(rank) for rank, word in ranked})
        mistyped = {
            typo
            for word in cls(counts).words
            for typo in typos(word)
            if len(word) > 2 and 0 < _PER_TYPO * often[typo] < often[word]
        }
        known = often.keys() - mistyped.difference(counts, kept)
        return cls(sorted(known, key=lambda word: (-often[word], word)))

    def record(self) -> dict[str, Any]:
        return {"format": self._version, "words": " ".join(self.words)}

    @classmethod
    def from_record(cls, record: object, what: str) -> Self:
        fields = record if isinstance(record, Mapping) else {}
        version = check_format(fields.get("format"), FORMAT, what)
        if not isinstance(words := fields.get("words"), str) or not words.strip():
            raise ValueError(f"{what} is damaged: it has no words.")
        return cls(words.split(), version)

    @cached_property
    def _index(self) -> SymSpell:
        index = SymSpell(max_dictionary_edit_distance=1)
        for rank, word in enumerate(self.words):
            index.create_dictionary_entry(word, len(self.words) - rank)
        return index

    def near(self, word: str) -> list[str]:
        """Other words that are a letter added, dropped, changed or swapped away, in order."""
        with self._lock:  # the index keeps its edit distance's table between look-ups
            return [
                found.term for found in self._index.lookup(word, Verbosity.ALL) if found.distance
            ]

    def _likeliest(self, word: str) -> str:
        def chance(other: str) -> float:
            return float(usual_count(self._known[other])) / (
                1 if word in typos(other) else _PER_EDIT
            )

        if self._version == 1:
            return next(iter(self.near(word)), word) if len(word) > 2 else word
        near = (other for other in self.near(word) if max(len(word), len(other)) > 2)
        return max(near, key=chance, default=word)

    def correct(self, text: str) -> str:
        return str(_CHUNK.sub(lambda chunk: self._chunk(chunk[0]), text))

    def _chunk(self, chunk: str) -> str:
        if chunk.lower() in self._known or _ADDRESS.search(chunk):
            return chunk
        return str(_WORD.sub(self._word, chunk))

    def _word(self, found: regex.Match[str]) -> str:
        given: str = found[0]
        if given.lower() in self._known:
            return given
        word = look_alikes.plain(given)
        if (lower := word.lower()) in self._known:
            return word
        readings = [look_alikes.unaccented(lower)]
        if _INNER_DIGITS.fullmatch(lower):
            readings += [lower.translate(table) for table in _FOR_DIGITS]
        if known := next((one for one in readings if one in self._known), None):
            return in_case_of(word, known)
        if not _LATIN_WORD.fullmatch(word):
            return given
        if len(word) < 3 and (
            word.isupper() or found.string.endswith(_APOSTROPHES, 0, found.start())
        ):
            return word  # as in UK and we'll
        return word if (meant := self._meant(lower)) == lower else in_case_of(word, meant)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.words, self._version)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # nothing can change it
