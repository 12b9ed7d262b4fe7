"""Characters that pass for a Latin letter, and those that cannot be seen."""

import unicodedata
from functools import lru_cache

import regex
from confusable_homoglyphs import confusables

DIGITS = {"o": "0", "i": "1", "l": "1", "e": "3", "a": "4", "s": "5", "t": "7"}
LATIN = regex.compile(r"\p{Latin}")
_INVISIBLE, _ACCENT = regex.compile(r"\p{Cf}"), regex.compile(r"\p{M}")
_NEIGHBOURING_LETTER = regex.compile(r"(?=\p{Ll}|\p{Lu})[\p{Cyrillic}\p{Greek}]")


def confusable(character: str) -> list[str]:
    """The characters that look like this one, by Unicode's list of confusables (UTS #39)."""
    found = confusables.is_confusable(character, greedy=True) or ()
    return [other["c"] for entry in found for other in entry["homoglyphs"]]


@lru_cache(4096)
def _as_latin(character: str) -> str:
    if character.isascii() or LATIN.match(character):
        return character
    letters = (other for other in confusable(character) if other.isascii() and other.isalpha())
    return next(letters, character)


def plain(word: str) -> str:
    """Removes invisible characters and undoes look-alikes, if the word has a Latin letter."""
    visible = unicodedata.normalize("NFKC", _INVISIBLE.sub("", word))
    return "".join(map(_as_latin, visible)) if LATIN.search(visible) else word


def unaccented(word: str) -> str:
    return str(_ACCENT.sub("", unicodedata.normalize("NFD", word)))


@lru_cache(4096)
def disguises(letter: str) -> tuple[str, ...]:
    """The strings that a reader still takes for this letter."""
    foreign = [other for other in confusable(letter) if _NEIGHBOURING_LETTER.fullmatch(other)]
    accented = unicodedata.normalize("NFC", f"{letter}\N{COMBINING ACUTE ACCENT}")
    hidden = f"{letter}\N{ZERO WIDTH SPACE}"
    return *sorted(foreign)[:2], *DIGITS.get(letter.lower(), ""), accented, hidden
