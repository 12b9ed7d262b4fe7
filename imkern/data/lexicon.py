"""Spelling correction: an unknown word becomes the commonest known word that is one edit away.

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
from imkern.data.variants import in_case_of
from imkern.formats import check_format

FORMAT = 1
MAX_WORDS = 500_000
_SHORTEST, _LONGEST = 3, 40  # letters of a word that is corrected
_CHUNK = regex.compile(r"\S+")
_ADDRESS = regex.compile(r"://|[@#_\\]|\w\.\w|/[^/]*/")  # with paths, tags and identifiers
_WORD = regex.compile(r"[\p{L}\p{Nd}\p{Cf}][\p{L}\p{M}\p{Nd}\p{Cf}]*")
_LATIN_WORD = regex.compile(rf"\p{{Latin}}{{1,{_LONGEST}}}")
_INNER_DIGITS = regex.compile(r"[a-z][a-z0-9]+[a-z]")
_FOR_DIGITS = [
    str.maketrans({digit: letter for letter, digit in pairs})
    for pairs in (reversed(look_alikes.DIGITS.items()), look_alikes.DIGITS.items())
]  # 1 is an i, or else an l


class Lexicon:
    """Known words of the Latin script, in lower case, the commonest first. Threads may share it."""

    def __init__(self, words: Iterable[str]) -> None:
        usable = (word.lower() for word in words if _LATIN_WORD.fullmatch(word))
        self.words = list(dict.fromkeys(usable))[:MAX_WORDS]
        self._known, self._lock = frozenset(self.words), threading.Lock()
        self._nearest = lru_cache(1 << 16)(lambda word: next(iter(self.near(word)), word))

    @classmethod
    def of(cls, texts: Iterable[str], vocabulary: Iterable[str]) -> Self:
        """The texts' own words come first, by their counts, and then the vocabulary's."""
        chunks = (chunk for text in texts for chunk in text.split() if not _ADDRESS.search(chunk))
        counts = Counter(word.lower() for chunk in chunks for word in _WORD.findall(chunk))
        ranks = {word: rank for rank, word in enumerate(cls(vocabulary).words)}
        everything = counts.keys() | ranks.keys()
        return cls(sorted(everything, key=lambda w: (-counts[w], ranks.get(w, len(ranks)), w)))

    def record(self) -> dict[str, Any]:
        return {"format": FORMAT, "words": " ".join(self.words)}

    @classmethod
    def from_record(cls, record: object, what: str) -> Self:
        fields = record if isinstance(record, Mapping) else {}
        check_format(fields.get("format"), FORMAT, what)
        if not isinstance(words := fields.get("words"), str) or not words.strip():
            raise ValueError(f"{what} is damaged: it has no words.")
        return cls(words.split())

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

    def correct(self, text: str) -> str:
        return str(_CHUNK.sub(lambda chunk: self._chunk(chunk[0]), text))

    def _chunk(self, chunk: str) -> str:
        if chunk.lower() in self._known or _ADDRESS.search(chunk):
            return chunk
        return str(_WORD.sub(lambda word: self._word(word[0]), chunk))

    def _word(self, given: str) -> str:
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
        nearest = self._nearest(lower) if len(word) >= _SHORTEST else lower
        return word if nearest == lower else in_case_of(word, nearest)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.words,)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # nothing can change it
