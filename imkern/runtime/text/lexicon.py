"""Spelling of formats 1 to 3, which correct one word at a time.

Stored folders and their certificates depend on these rules, so they must not change.
"""

import copy
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import regex

from imkern.errors import ImkernError
from imkern.runtime.caching import cached_property
from imkern.runtime.text import english, look_alikes
from imkern.runtime.text.edits import in_case_of, typos

if TYPE_CHECKING:
    from symspellpy import SymSpell

# Formats 1 and 2 have no list of spared words, and correct to any word however rare. Format 1 also
# ignores which edit is likelier, and leaves words of two letters alone.
NEWEST = 3
MAX_WORDS = 500_000
_LONGEST = 40  # a word with more letters is not corrected
_PER_EDIT = 10  # how much likelier a keyboard typo is than any other edit
# Short unknown words are mostly names and abbreviations, so they are corrected only to common
# words. This gives the highest rank allowed, for each length.
_RAREST = {2: 300, 3: 300, 4: 2000, 5: 10_000}
_CHUNK = regex.compile(r"\S+")
_ADDRESS = regex.compile(r"://|[@#_\\]|\w\.\w|/[^/]*/")  # also paths, tags, identifiers
_WORD = regex.compile(r"[\p{L}\p{Nd}\p{Cf}][\p{L}\p{M}\p{Nd}\p{Cf}]*")
_LATIN_WORD = regex.compile(rf"\p{{Latin}}{{1,{_LONGEST}}}")
_APOSTROPHES = "'", "\N{RIGHT SINGLE QUOTATION MARK}"
_INNER_DIGITS = regex.compile(r"[a-z][a-z0-9]+[a-z]")
_FOR_DIGITS = [
    str.maketrans({digit: letter for letter, digit in pairs})
    for pairs in (reversed(look_alikes.DIGITS.items()), look_alikes.DIGITS.items())
]  # 1 is an i, or else an l


def _usual_count(rank: int) -> float:
    """A stand-in count for the word of this rank, from 0, by Zipf's law."""
    return 500 / (rank + 10)


def _latin(words: Iterable[str]) -> list[str]:
    """The words in Latin script, in lower case, each once."""
    return list(dict.fromkeys(word.lower() for word in words if _LATIN_WORD.fullmatch(word)))


def _drops_a_g(found: regex.Match[str]) -> bool:
    """Whether the word ends like goin'."""
    return bool(
        found[0][-2:].lower() == "in" and found.string.startswith(_APOSTROPHES, found.end())
    )


class Lexicon:
    """The words that a spelling correction knows. Threads may share it.

    Args:
        words: Those that a typo may be corrected to, the commonest first.
        version: The format whose rule applies.
        spared: Other words that are never changed.
    """

    def __init__(
        self, words: Iterable[str], version: int = NEWEST, spared: Iterable[str] = ()
    ) -> None:
        self.words, self.version = _latin(words)[:MAX_WORDS], version
        self._ranks = {word: rank for rank, word in enumerate(self.words)}
        self._known = self._ranks.keys() | set(spared)
        self._pattern = english.outside_spared(_WORD.pattern) if version > 2 else _WORD
        self._meant = lru_cache(1 << 16)(self._likeliest)

    @property
    def _spared(self) -> list[str]:
        return sorted(self._known - self._ranks.keys())

    def record(self) -> dict[str, Any]:
        spared = {"spared": " ".join(self._spared)} if self.version > 2 else {}
        return {"format": self.version, "words": " ".join(self.words)} | spared

    @classmethod
    def from_record(cls, fields: Mapping[str, Any], what: str) -> Self:
        version = fields["format"]
        words, spared = fields.get("words"), fields.get("spared", None if version > 2 else "")
        if not (isinstance(words, str) and words.strip() and isinstance(spared, str)):
            raise ImkernError(f"{what} is damaged: a list of words is missing.")
        return cls(words.split(), version, spared.split())

    @cached_property
    def _index(self) -> "SymSpell":
        from symspellpy import SymSpell  # which a decoder's folder does without

        index = SymSpell(max_dictionary_edit_distance=1)
        for rank, word in enumerate(self.words):
            index.create_dictionary_entry(word, len(self.words) - rank)
        return index

    def near(self, word: str) -> list[str]:
        """The known words that are one letter added, dropped, changed or swapped away."""
        from symspellpy import Verbosity
        from symspellpy.editdistance import DistanceAlgorithm, EditDistance

        index = copy.copy(self._index)  # threads cannot share the table of an edit distance
        index.distance_comparer = EditDistance(DistanceAlgorithm.DAMERAU_OSA)
        return [found.term for found in index.lookup(word, Verbosity.ALL) if found.distance]

    def _likeliest(self, word: str) -> str:
        def chance(other: str) -> float:
            count = _usual_count(self._ranks[other])
            return count if word in typos(other) else count / _PER_EDIT

        if self.version == 1:
            return next(iter(self.near(word)), word) if len(word) > 2 else word
        near = (other for other in self.near(word) if max(len(word), len(other)) > 2)
        if self.version > 2 and (rarest := _RAREST.get(len(word))):
            near = (other for other in near if chance(other) > _usual_count(rarest))
        return max(near, key=chance, default=word)

    def correct(self, text: str) -> str:
        return str(_CHUNK.sub(lambda chunk: self._chunk(chunk[0]), text))

    def _chunk(self, chunk: str) -> str:
        if chunk.lower() in self._known or _ADDRESS.search(chunk):
            return chunk
        return str(self._pattern.sub(self._word, chunk))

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
        if known := next((other for other in readings if other in self._known), None):
            return in_case_of(word, known)
        if not _LATIN_WORD.fullmatch(word):
            return given
        if len(word) < 3 and (
            word.isupper() or found.string.endswith(_APOSTROPHES, 0, found.start())
        ):
            return word  # as in UK and we'll
        if self.version > 2 and _drops_a_g(found) and f"{lower}g" in self._known:
            return word
        return word if (meant := self._meant(lower)) == lower else in_case_of(word, meant)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.words, self.version, self._spared)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # nothing can change it
