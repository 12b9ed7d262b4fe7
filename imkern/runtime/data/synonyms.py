"""Lists of words: synonyms, which are ours, the user's or WordNet's, and words to keep."""

import importlib.util
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.text_files import TextFile, tell_of_guess
from imkern.runtime.storage import checksums
from imkern.runtime.text import english
from imkern.runtime.text.candidates import CANDIDATES
from imkern.runtime.text.edits import WORD, Synonyms, in_case_of

SYNONYMS = Path(__file__).with_name("synonyms.txt")
_THESAURUS = Path(__file__).with_name("thesaurus.txt")
_SYNONYM = re.compile(r"[^\s,;]+")
_SPELLING = (  # where a word meets its ending, at the +
    (r"([^aeiou])y\+s", r"\1ies"),
    (r"([^aeiou])y\+(?!ing)", r"\1i"),
    (r"(s|x|ch|sh|o)\+s", r"\1es"),
    (r"e\+ed", "ed"),
    (r"([^e])e\+ing", r"\1ing"),
    (r"^([^aeiou]+[aeiou])([^aeiouwxy])\+(ed|ing)", r"\1\2\2\3"),
    (r"([bp])le\+ly", r"\1ly"),
    (r"ic\+ly", "ically"),
    (r"\+", ""),
)
_OTHER_MEANING = re.compile("(hard|late|short|near|high|fair|pretti)ly|business|seed|leaded")
Groups = str | os.PathLike[str] | Iterable[Iterable[str]]  # of synonyms, or their file


def read_synonyms(source: Groups = SYNONYMS) -> Synonyms:
    """Each word's synonyms, from groups of words or from a file with a group on each line."""
    if isinstance(source, str | os.PathLike):
        file = TextFile(Path(source), "utf-8" if source == SYNONYMS else None)
        tell_of_guess(file, Columns(), str(source))
        name, lines = f"{source} has no line", file.lines()
        groups = [_SYNONYM.findall(line.partition("#")[0]) for line in lines]
    else:
        name, groups = "synonyms has no group", [_group(words) for words in source]
    if not any((synonyms := _by_word(groups)).values()):
        raise ImkernError(f"{name} with two or more words.")
    return synonyms


def _by_word(groups: Iterable[Iterable[str]]) -> Synonyms:
    synonyms: dict[str, list[str]] = defaultdict(list)
    for group in groups:
        words = [word.lower() for word in group]
        for word in words:
            synonyms[word] += [other for other in words if other != word]
    return dict(synonyms)


def _with_ending(word: str, ending: str) -> str | None:
    """By the regular rules of spelling, if that makes an English word."""
    form = f"{word}+{ending}"
    for pattern, replacement in _SPELLING:
        form = re.sub(pattern, replacement, form)
    return form if form in english.chances() and not _OTHER_MEANING.fullmatch(form) else None


@cache
def _built_in() -> Synonyms:
    """The strict list first, and then the thesaurus with its words' regular forms."""
    groups: list[list[str]] = []
    for line in _THESAURUS.read_text("utf-8").splitlines():
        if (words := line.partition("#")[0].split())[:1] == ["+"]:
            endings = words[1:]
        elif words:
            forms = ([_with_ending(word, ending) for word in words] for ending in endings)
            groups += [words, *([*filter(None, same)] for same in forms)]
    strict, loose = read_synonyms(), _by_word(groups)
    return {word: [*strict.get(word, ()), *loose.get(word, ())] for word in {**strict, **loose}}


def _group(given: Iterable[str]) -> list[str]:
    words = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not words or not all(isinstance(word, str) and _SYNONYM.fullmatch(word) for word in words):
        raise ImkernError(
            f"synonyms has {given!r:.60}. It needs lists of single words, as in [['good', 'fine']]."
        )
    return words


def _installed_wordnet() -> Any:
    if importlib.util.find_spec("nltk") is None:
        return None
    from nltk.corpus import wordnet

    try:
        wordnet.ensure_loaded()
    except LookupError:
        return None
    return wordnet


def _is_reserved(word: str, other: str) -> bool:
    """True for one pair in three, in either order."""
    return zlib.crc32(" ".join(sorted((word.lower(), other))).encode()) % 3 == 0


class Thesaurus:
    """The user's `own` synonyms if given. Otherwise the built-in ones, and WordNet's if present."""

    def __init__(self, own: Any = None) -> None:
        self._listed = _built_in() if own is None else read_synonyms(own)
        self._wordnet = _installed_wordnet() if own is None else None
        self._found: dict[str, list[str]] = {}
        self.is_own = own is not None
        self.name = "built-in" if own is None else f"own, {checksums.of_json(self._listed)[:8]}"
        self.name += " and WordNet" if self._wordnet else ""

    def _every(self, word: str) -> list[str]:
        if (lower := word.lower()) not in self._found:
            others = [*self._listed.get(lower, ()), *self._from_wordnet(lower)]
            self._found[lower] = [other for other in dict.fromkeys(others) if other != lower]
        return self._found[lower]

    def __call__(self, word: str) -> list[str]:
        """The word's closest synonyms, in its letter case."""
        return [in_case_of(word, other) for other in self._every(word)[:CANDIDATES]]

    def reserved(self, word: str) -> list[str]:
        """Those that hardening never learns, so that they can judge it. None of a user's is."""
        every = [] if self.is_own else self._every(word)
        others = [other for other in every if _is_reserved(word, other)]
        return [in_case_of(word, other) for other in others[:CANDIDATES]]

    def unreserved(self, word: str) -> list[str]:
        """Those that training may learn."""
        others = [own for own in self._every(word) if self.is_own or not _is_reserved(word, own)]
        return [in_case_of(word, other) for other in others[:CANDIDATES]]

    def _from_wordnet(self, word: str) -> Iterator[str]:
        """A rare sense changes the meaning, so only senses seen in WordNet's corpus count."""
        senses = self._wordnet.lemmas(word) if self._wordnet else []
        senses = [sense for sense in senses if sense.name() == word]  # not "WHO" for "who"
        used = sorted(
            (sense for sense in senses if sense.count()), key=lambda sense: -sense.count()
        )
        for sense in used or senses[:1]:
            names = sense.synset().lemma_names()
            yield from (name for name in names if name.islower() and WORD.fullmatch(name))


def read_words(source: str | os.PathLike[str] | Iterable[str]) -> tuple[str, ...]:
    """The given words, or those of a file, between spaces, commas, semicolons or lines."""
    if isinstance(source, str | os.PathLike):
        lines = TextFile(Path(source), None).lines()
        source = [word.strip('"') for line in lines for word in _SYNONYM.findall(line)]
    words = [*source] if isinstance(source, Iterable) else [source]
    if not all(isinstance(word, str) for word in words):
        raise ImkernError(f"keep={source!r:.60} must be a file or a list of words.")
    return tuple(sorted({word.strip().lower() for word in words} - {""}))
