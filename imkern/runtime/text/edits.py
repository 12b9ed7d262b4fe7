"""Changing the words of a text, and the rule that lists every single typo or synonym.

Certificates name that rule by its version, so a change of what it yields needs a new version.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple, Self

VERSION = 1
KINDS = ("typos", "synonyms")
WORD = re.compile(r"([^\W\d_]{3,})")
KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")

# Each row of keys is shifted to the right of the one above, so a key touches up to six others.
_KEYS = {(y, x): key for y, row in enumerate(KEYBOARD) for x, key in enumerate(row)}
_AROUND = (0, -1), (0, 1), (-1, 0), (-1, 1), (1, -1), (1, 0)
TOUCHING = {
    key: "".join(_KEYS.get((y + down, x + right), "") for down, right in _AROUND)
    for (y, x), key in _KEYS.items()
}
TOUCHING |= {key.upper(): others.upper() for key, others in TOUCHING.items()}

Text = tuple[str, ...]  # one text, or a pair
Place = tuple[int, int, int]  # of a word: which part of a pair, and its start and end there
Synonyms = Mapping[str, Sequence[str]]


class Change(NamedTuple):
    place: Place
    word: str  # replaces what stands there


def words_of(text: Text) -> dict[Place, str]:
    """The words that may be changed, in order: each run of three or more letters."""
    found = ((number, word) for number, part in enumerate(text) for word in WORD.finditer(part))
    return {(number, *word.span()): word[0] for number, word in found}


def changed(text: Text, *changes: tuple[Place, str]) -> Text:
    parts = list(text)
    for (number, start, end), word in sorted(changes, reverse=True):
        parts[number] = parts[number][:start] + word + parts[number][end:]
    return tuple(parts)


def typos(word: str) -> Iterator[str]:
    """A letter dropped, doubled, swapped with the next, or replaced by a key that touches it."""
    for i, letter in enumerate(word):
        before, after = word[:i], word[i + 1 :]
        yield before + after
        yield before + 2 * letter + after
        yield before + after[:1] + letter + after[1:]
        yield from (before + key + after for key in TOUCHING.get(letter, ""))


def distinct_typos(word: str) -> list[str]:
    """`typos`, each once, and without the word itself."""
    return [typo for typo in dict.fromkeys(typos(word)) if typo != word]


def count_typos(word: str) -> int:
    """The length of `distinct_typos`, in linear time.

    Each run of equal letters has one drop and one doubling, and each border of runs one swap.
    """
    runs = sum(1 for _ in groupby(word))
    return 3 * runs - 1 + sum(len(TOUCHING.get(letter, "")) for letter in word)


def in_case_of(word: str, other: str) -> str:
    if len(word) > 1 and word.isupper():
        return other.upper()
    return other.capitalize() if word[0].isupper() else other


def _occurrences(word: str, part: str) -> Iterator[re.Match[str]]:
    """Where `word` stands as a whole word, in any case. It may hold a hyphen or a digit."""
    return re.finditer(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", part, re.IGNORECASE)


@dataclass(frozen=True)
class Rule:
    """The kinds of single change that a guarantee covers."""

    kinds: tuple[str, ...]
    synonyms: Synonyms = field(default_factory=dict)

    def within(self, text: Text) -> Self:
        """This rule, with only the synonyms of the words that `text` has."""
        whole = " ".join(text)
        lower = whole.lower()
        present = (w for w in self.synonyms if w in lower and any(_occurrences(w, whole)))
        return replace(self, synonyms={w: list(dict.fromkeys(self.synonyms[w])) for w in present})

    def count(self, text: Text) -> int:
        """How many `changes` there are, without making them."""
        mistyped = sum(map(count_typos, words_of(text).values())) if "typos" in self.kinds else 0
        places = ((word, part) for word in self.synonyms for part in text)
        return mistyped + sum(len(self.synonyms[w]) for w, p in places for _ in _occurrences(w, p))

    def changes(self, text: Text) -> Iterator[Change]:
        for number, part in enumerate(text):
            if "typos" in self.kinds:
                for found in WORD.finditer(part):
                    for typo in distinct_typos(found[0]):
                        yield Change((number, *found.span()), typo)
            for word, others in self.synonyms.items():
                for found in _occurrences(word, part):
                    for other in others:
                        yield Change((number, *found.span()), in_case_of(found[0], other))
