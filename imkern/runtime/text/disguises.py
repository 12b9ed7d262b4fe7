"""Disguises that evaders use. Each changes every long word of a text, and needs no model."""

import random
import re
from collections.abc import Callable

from imkern.runtime.text.edits import Text, distinct_typos
from imkern.runtime.text.look_alikes import DIGITS

_LONG_WORD = re.compile("[A-Za-z]{4,}")
_AFTER_LONG_WORD = re.compile("(?<=[A-Za-z]{4}) (?=[A-Za-z])")
_TAGS, _CIRCLED_CAPITAL, _CIRCLED = 0xE0000, ord("Ⓐ") - ord("A"), ord("ⓐ") - ord("a")
_MISTYPED = 64  # letters at the start of a word
_SOUNDS = {"ight": "ite", "tion": "shun", "ck": "k", "ca": "ka", "co": "ko", "oo": "u", "ea": "ee"}
_SOUNDS |= {"ou": "u", "er": "a", "qu": "kw", "x": "ks", "s": "z"}
_SOUND = re.compile("|".join(_SOUNDS), re.IGNORECASE | re.ASCII)
Disguise = Callable[[str, random.Random], str]


def _each_word(change: Disguise) -> Disguise:
    return lambda part, chooser: _LONG_WORD.sub(lambda word: change(word[0], chooser), part)


def _between_letters(*choices: str) -> Disguise:
    return _each_word(lambda word, chooser: chooser.choice(choices).join(word))


def _each_letter(change: Callable[[str], str]) -> Disguise:
    return _each_word(lambda word, _: "".join(map(change, word)))


def _split(word: str, chooser: random.Random) -> str:
    at = chooser.randint(2, len(word) - 2)
    return f"{word[:at]} {word[at:]}"


def _stretched(word: str, chooser: random.Random) -> str:
    return re.sub("(?i)[aeiou]", lambda vowel: vowel[0] * chooser.randint(3, 5), word, count=1)


def _slips(word: str, chooser: random.Random) -> str:
    """Two slips would leave too little of a shorter word."""
    for _ in range(2 if len(word) >= 7 else 1):
        word = chooser.choice(distinct_typos(word[:_MISTYPED])) + word[_MISTYPED:]
    return word


def _as_it_sounds(word: str, chooser: random.Random) -> str:
    return _SOUND.sub(lambda found: _SOUNDS[found[0].lower()], word)


DISGUISES: dict[str, Disguise] = {
    "spaced letters": _between_letters(" "),
    "dotted letters": _between_letters("."),
    "other separators": _between_letters(*"-_*/~|,·⭐🔥"),
    "emoji for spaces": lambda part, chooser: part.replace(" ", chooser.choice("⭐🔥✨💰")),
    "split words": _each_word(_split),
    "joined words": lambda part, _: _AFTER_LONG_WORD.sub("", part),
    "stretched vowels": _each_word(_stretched),
    "digits for letters": _each_letter(lambda letter: DIGITS.get(letter.lower(), letter)),
    "slips": _each_word(_slips),
    "circled letters": _each_letter(
        lambda letter: chr(ord(letter) + (_CIRCLED if letter.islower() else _CIRCLED_CAPITAL))
    ),
    "Unicode tags": _each_letter(lambda letter: chr(_TAGS + ord(letter))),
    "variation selectors": _between_letters("\ufe0f", "\ufe00", "\U000e0100", "\U000e0151"),
    "combining marks": _each_letter(lambda letter: f"{letter}\u0301\u0336"),
    "reversed by controls": _each_word(lambda word, _: f"\u202e{word[::-1]}\u202c"),
    "spelt by sound": _each_word(_as_it_sounds),
    "padded words": _each_word(lambda word, chooser: word.join(2 * chooser.choice("xzq"))),
}
LOSSY = "slips", "split words", "joined words"  # a decoder undoes these only in part
RESPACING = "spaced letters", "emoji for spaces", "split words", "joined words"
UNFORESEEN = "spelt by sound", "padded words"  # neither the decoder nor training is built for these


def disguised(text: Text, kind: str, seed: object) -> Text:
    """It depends only on its arguments."""
    chooser = random.Random(f"{seed} {kind} {text}")
    return tuple(DISGUISES[kind](part, chooser) for part in text)
