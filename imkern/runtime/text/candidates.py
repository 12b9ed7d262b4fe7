"""The changes that an attack tries, and the random ones that training draws."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from string import ascii_lowercase, digits

from imkern.runtime.caching import cached_property
from imkern.runtime.text import look_alikes
from imkern.runtime.text.edits import (
    Change,
    Place,
    Text,
    distinct_typos,
    in_case_of,
    typos,
    words_of,
)
from imkern.runtime.text.lexicon import Lexicon

SEEN = ("synonyms", "typos")  # the kinds of changed word that training draws too
RESERVED, CHARACTERS = "unseen synonyms", "any character"
WORD_KINDS = (*SEEN, RESERVED, "insertions", "look-alikes", "real words")
CANDIDATES = 8  # for each word
_EDITED = 64  # letters at the start of a word; the rest of a longer one stays as it is
_DRAWS, _REAL_WORDS = 48, 6  # changes that training draws at a time, and real words among them
_CHARACTERS = f"{ascii_lowercase}{digits} .,-'*!"  # that an edit may add
_RUN = re.compile(r"\w+")

SynonymsOf = Callable[[str], list[str]]


def _insertions(word: str) -> Iterator[str]:
    """One letter added. Doubled letters are left out, since they are typos."""
    for i in range(len(word) + 1):
        beside = word[max(i - 1, 0) : i + 1].lower()
        yield from (word[:i] + new + word[i:] for new in ascii_lowercase if new not in beside)


def _look_alikes(word: str) -> Iterator[str]:
    for i, letter in enumerate(word):
        yield from (word[:i] + other + word[i + 1 :] for other in look_alikes.disguises(letter))


_EDITS = {"typos": typos, "insertions": _insertions, "look-alikes": _look_alikes}


class Candidates:
    """Replacements for a word, by kind of change. They depend only on the seed and the word."""

    def __init__(
        self, vocabulary: Callable[[], Iterable[str]], synonyms: Mapping[str, SynonymsOf], seed: int
    ) -> None:
        """`synonyms` has a list for each kind of change that is one."""
        self._vocabulary, self._synonyms, self._seed = vocabulary, synonyms, seed

    @cached_property
    def _real_words(self) -> Lexicon:
        return Lexicon(word for word in self._vocabulary() if len(word) > 2)

    def __call__(self, kind: str, word: str) -> list[str]:
        if kind in self._synonyms:
            return self._synonyms[kind](word)
        if kind == "real words":
            near = self._real_words.near(word.lower())
            return [in_case_of(word, other) for other in near[:CANDIDATES]]
        every = sorted(set(_EDITS[kind](word[:_EDITED])) - {word[:_EDITED]})
        chosen = random.Random(f"{self._seed} {word}").sample(every, min(CANDIDATES, len(every)))
        return [start + word[_EDITED:] for start in chosen]


def _typos(word: str) -> list[str]:
    return [typo + word[_EDITED:] for typo in distinct_typos(word[:_EDITED])]


def runs_of(text: Text) -> dict[Place, str]:
    """As `words_of`, with short words and numbers too."""
    found = ((number, run) for number, part in enumerate(text) for run in _RUN.finditer(part))
    return {(number, *run.span()): run[0] for number, run in found}


def _edit(text: Text, place: Place, at: int, removed: int, added: str) -> Change:
    part = text[place[0]]
    added = added.upper() if part[place[1] : place[2]].isupper() else added
    return Change((place[0], at, min(at + removed, len(part))), added)


def _around(place: Place) -> range:
    return range(max(place[1] - 1, 0), min(place[2], place[1] + _EDITED) + 1)


def character_edits(text: Text, place: Place) -> Iterator[Change]:
    """Each character dropped, added or replaced, in a word and on either side of it."""
    for at in _around(place):
        yield _edit(text, place, at, 1, "")
        yield from (_edit(text, place, at, old, new) for old in (0, 1) for new in _CHARACTERS)


def random_edit(text: Text, place: Place, chooser: random.Random) -> Change:
    """One of `character_edits`. Drops and spaces are few, so they are drawn more often."""
    at, added = chooser.choice(_around(place)), chooser.choice([*_CHARACTERS, *["", " "] * 3])
    return _edit(text, place, at, chooser.randint(0, 1) if added else 1, added)


class RandomChanges:
    """Draws the changes that training tries: synonyms, typos, or those of any character."""

    def __init__(self, vocabulary: Callable[[], Iterable[str]], synonyms: SynonymsOf) -> None:
        self._synonyms = synonyms
        self._real_words = lru_cache(1 << 16)(partial(Candidates(vocabulary, {}, 0), "real words"))

    def places(self, kind: str, text: Text) -> list[Place]:
        """The words that this kind can change. An evader also edits numbers and short words."""
        words = (runs_of if kind == CHARACTERS else words_of)(text)
        return [at for at, word in words.items() if kind != "synonyms" or self._synonyms(word)]

    def __call__(
        self, kind: str, text: Text, places: Sequence[Place], chooser: random.Random
    ) -> Iterator[Change]:
        """Changes of one word among `places`. Few edits make a real word, so some are put first."""

        def drawn(others: SynonymsOf, most: int) -> list[Change]:
            words = ((at, text[at[0]][at[1] : at[2]]) for at in chooser.sample(places, some))
            every = [Change(at, other) for at, word in words for other in others(word)]
            return chooser.sample(every, min(len(every), most))

        some = min(len(places), _DRAWS)
        if kind == CHARACTERS:
            yield from drawn(self._real_words, _REAL_WORDS)
            for _ in range(_DRAWS if places else 0):
                yield random_edit(text, chooser.choice(places), chooser)
        else:
            yield from drawn(self._synonyms if kind == "synonyms" else _typos, _DRAWS)
