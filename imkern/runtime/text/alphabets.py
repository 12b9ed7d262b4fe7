"""Glyphs that generators of "fancy text" write for letters. Spelling of format 5 depends on this.

The shapes are hints. csrc/text/cipher.h finds the mapping of an alphabet that has none here.
"""

import unicodedata
from enum import IntEnum
from string import ascii_lowercase
from zlib import crc32

import regex


class Script(IntEnum):
    """As in csrc/text/cells.h. Any other script has a higher number."""

    NONE, LATIN, SYMBOLS, EAST_ASIAN = range(4)


ALPHABETS = {
    "currency signs": "₳฿₵ĐɆ₣₲ⱧłJ₭Ⱡ₥₦Ø₱QⱤ₴₮ɄV₩ӾɎⱫ",
    "syllabics": "ᗩᗷᑕᗪEᖴGᕼIᒍKᒪᗰᑎOᑭᑫᖇᔕTᑌᐯᗯ᙭Yᘔ",
    "Thai and Hebrew": "ค๒ς๔єŦﻮђเןкɭ๓ภ๏קợгรՇยשฬאץչ",
    "Chinese": "卂乃匚ᗪ乇千Ꮆ卄丨ﾌҜㄥ爪几ㄖ卩Ɋ尺丂ㄒㄩᐯ山乂ㄚ乙",
    "Japanese": "ﾑ乃ᄃり乇ｷムんﾉﾌズﾚﾶ刀のｱゐ尺丂ｲひ√Wﾒﾘ乙",
    "Yi": "ꍏꌃꉓꀸꍟꎇꁅꃅꀤꀭꀘ꒒ꂵꈤꂦꉣꆰꋪꌗ꓄ꀎꃴꅏꊼꌩꁴ",
    "Cherokee": "ᏗᏰፈᎴᏋᎦᎶᏂᎥᏠᏦᏝᎷᏁᎧᎮᎤᏒᏕᏖᏬᏉᏇጀᎩፚ",
    "Greek and Cyrillic": "αв¢∂єƒgнιנкℓмησρqяѕтυνωχуz",
    "phonetic": "ǟɮƈɖɛʄɢɦɨʝӄʟʍռօքզʀֆȶʊʋաӼʏʐ",
    "hooked": "ąცƈɖɛʄɠɧıʝƙƖɱŋơ℘զཞʂɬų۷ῳҳყʑ",
}

_EAST_ASIAN = regex.compile(
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\p{scx=Bopomofo}]"
)
_LATIN = regex.compile(r"[\p{Latin}\p{Block=Spacing_Modifier_Letters}]")
_EMOJI = regex.compile(r"[\p{Extended_Pictographic}\p{Emoji_Modifier}]")
# The letters of widely written languages. A script with thousands is left out, since it is no
# chance if a word has only the few of them that look Latin.
_EVERYDAY = regex.compile(
    r"[\x00-\u017f\u01a0\u01a1\u01af\u01b0\u0218-\u021b\u0259\u018f\u1ea0-\u1ef9\u0386-\u03ce"
    r"\u0400-\u045f\u0490-\u04e9\u0531-\u06ff\u0900-\u0dff\u0e01-\u0e3a\u0e40-\u0e46\u0e80-\u139f"
    r"\u3041-\u30ff]"
)


def _shapes() -> dict[str, str]:
    shapes: dict[str, str] = {}
    for glyphs in ALPHABETS.values():
        for glyph, letter in zip(glyphs, ascii_lowercase, strict=True):
            if not glyph.isascii():
                shapes[glyph] = shapes.get(glyph, "") + letter
    return shapes


SHAPES = _shapes()  # the letters that each glyph is written for


def script_of(character: str, name: str, has_shape: bool) -> int:
    """`Script.NONE` for one that is no letter in any alphabet, such as punctuation or an emoji."""
    category = unicodedata.category(character)
    if character.isascii():
        return Script.LATIN if character.isalpha() else Script.NONE
    if category[0] in "PC" or _EMOJI.match(character):
        return Script.SYMBOLS if has_shape and character not in "¡«»" else Script.NONE
    if _LATIN.match(character):
        return Script.LATIN
    if _EAST_ASIAN.match(character):
        return Script.EAST_ASIAN
    if category[0] != "L" and category != "Nd":
        return Script.SYMBOLS
    return len(Script) + crc32(name.partition(" ")[0].encode()) % (256 - len(Script))


def is_rare(character: str, script: int) -> bool:
    """Whether honest words seldom have it."""
    if not script or _EVERYDAY.match(character):
        return False
    return script in (Script.LATIN, Script.SYMBOLS) or character in SHAPES
