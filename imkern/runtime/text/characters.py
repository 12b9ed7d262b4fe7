"""What the decoder takes each character for. Stored spellings depend on all of this."""

import unicodedata
from enum import IntEnum
from typing import NamedTuple

import regex

from imkern.runtime.text import alphabets, look_alikes


class Kind(IntEnum):
    """As in csrc/text/cells.h."""

    LETTER, ACCENTED, MARK, DIGIT, OTHER_SCRIPT, SPACE, SYMBOL, PICTURE = range(8)
    COMPATIBLE, INVISIBLE, JOINER, HIDDEN, DECORATION = range(8, 13)


class Character(NamedTuple):
    kind: Kind
    lower: int  # the code of its lower case
    letters: str  # that it may stand for, or the ASCII that it is
    script: int = alphabets.Script.NONE
    is_rare: bool = False


STAND_INS = {"0": "o", "1": "il", "2": "z", "3": "e", "4": "a", "5": "s", "6": "gb", "7": "t"}
STAND_INS |= {"8": "b", "9": "g", "@": "a", "$": "s", "!": "il", "|": "li", "+": "t", "(": "c"}
STAND_INS |= {"<": "c", "#": "h", "€": "e", "£": "le", "¢": "c", "¥": "y", "§": "s", "¡": "i"}
STAND_INS |= {"©": "c", "®": "r", "×": "x", "°": "o", "†": "t", "ß": "bs", "µ": "u", "þ": "p"}
# Greek and Cyrillic letters that Unicode's list of confusables leaves out.
STAND_INS |= dict(zip("βεηικμντχωδπ", "benikuvtxwdn", strict=True))
STAND_INS |= dict(zip("вдиклмнптцшщьяє", "banknmhntuwwbre", strict=True))
DRAWINGS = {"/\\": "a", "/-\\": "a", "|3": "b", "|)": "d", "|=": "f", "ph": "f", "|-|": "h"}
DRAWINGS |= {"|<": "k", "|_": "l", "|\\/|": "m", "/\\/\\": "m", "rn": "m", "|\\|": "n", "()": "o"}
DRAWINGS |= {"[]": "o", "|2": "r", "|_|": "u", "\\/": "v", "\\/\\/": "w", "vv": "w", "><": "x"}

# Tags mirror ASCII. A variation selector is a byte, and the first 16 are in another block.
_HIDING = (0xE0000, range(0x20, 0x7F)), (0xE0100 - 16, range(0x20, 0x7F))
_JOINER = regex.compile(
    r"[\u200c-\u200f\u061c\u2066-\u2069\u202a-\u202c\U000e007f\p{Variation_Selector}]"
)
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Cf}\x00-\x1f\x7f]")
_ACCENT = regex.compile(r"[\u0300-\u0304\u0306-\u030c\u031b\u0323\u0326-\u0328]")
_NAMED = regex.compile(r"(?:LATIN|INDICATOR SYMBOL).* LETTER (?:[A-Z]{2,} )*([A-Z])(?: WITH .*)?$")
_ENCLOSED = regex.compile(
    "CIRCLED|SQUARED|PARENTHESIZED|FULLWIDTH|MATHEMATICAL|LIGATURE|DOUBLE-STRUCK|^SCRIPT|BLACK-LETTER|OUTLINED"
)
_INDICATORS = range(0x1F1E6, 0x1F1E6 + 26)  # two of them make a flag
_APOSTROPHES = "’‘`\x92"  # the last is from a Windows code page that was misread
_EMOJI = regex.compile(r"\p{Extended_Pictographic}")


def _compatible(character: str, name: str) -> str:
    """The ASCII of a letter or digit in another font or in a frame. Superscripts are not such."""
    if not _ENCLOSED.search(name):
        return ""
    plain = unicodedata.normalize("NFKC", character).strip("()")
    if plain.isascii() and plain.isalnum():
        return plain
    if (digit := unicodedata.digit(character, None)) is not None:
        return str(digit)
    named = _NAMED.search(name)
    return named[1].lower() if named and not _EMOJI.match(character) else ""


def _letters(character: str, name: str) -> str:
    """The one or two letters that a reader may take this character for."""
    named = _NAMED.search(name)
    readings = (
        look_alikes.unaccented(unicodedata.normalize("NFKC", character)),
        named[1] if named else "",
        *STAND_INS.get(character.lower(), ""),
        *(look_alikes.confusable(character) if not character.isascii() else ()),
    )
    single = (reading for reading in readings if len(reading) == 1 and reading.isascii())
    letters = (letter.lower() for letter in single if letter.isalpha())
    return "".join(dict.fromkeys(letters))[:2]


def _kind(character: str) -> Kind:
    category = unicodedata.category(character)
    if character.isspace() or character == "\N{BRAILLE PATTERN BLANK}":
        return Kind.SPACE
    if _JOINER.match(character):
        return Kind.JOINER
    if _INVISIBLE.match(character):
        return Kind.INVISIBLE
    if category[0] == "M":
        return Kind.MARK if _ACCENT.match(character) else Kind.DECORATION
    if character.isascii():
        if character.isalpha():
            return Kind.LETTER
        return Kind.DIGIT if character.isdigit() else Kind.SYMBOL
    if category[0] == "L" or category == "Nd":
        return Kind.ACCENTED if look_alikes.LATIN.match(character) else Kind.OTHER_SCRIPT
    return Kind.SYMBOL if category[0] == "P" or category in ("Sc", "Cc") else Kind.PICTURE


def describe(version: int, code: int) -> Character:
    """For spelling of that format."""
    character, name = chr(code), unicodedata.name(chr(code), "")
    for start, codes in _HIDING:
        if code - start in codes:
            return Character(Kind.HIDDEN, code, chr(code - start))
    if not character.isascii() and (plain := _compatible(character, name)):
        return Character(Kind.COMPATIBLE, code, plain)
    if version >= 5 and code in _INDICATORS:
        return Character(Kind.COMPATIBLE, code, chr(ord("a") + _INDICATORS.index(code)))
    kind = _kind(character)
    readable = kind not in (Kind.LETTER, Kind.MARK, Kind.SPACE) and kind < Kind.COMPATIBLE
    lower = ord("'" if character in _APOSTROPHES else character.lower()[0])
    letters = _letters(character, name) if readable else ""
    if version < 5 or not (readable or kind == Kind.LETTER):
        return Character(kind, lower, letters)
    letters = "".join(dict.fromkeys(alphabets.SHAPES.get(character, "") + letters))[:2]
    script = alphabets.script_of(character, name, bool(letters))
    return Character(kind, lower, letters, script, alphabets.is_rare(character, script))
