"""English in other glyphs, honest text in their scripts, and offsets in an override."""

import random
from string import ascii_lowercase

import pytest

from imkern.runtime.predict.entities import entities_of
from imkern.runtime.text.alphabets import ALPHABETS
from imkern.runtime.text.pieces import Word
from imkern.runtime.text.spelling import Correction
from tests.text.test_decoder import earlier, general

SENTENCE = (
    "you have been chosen to receive a cash prize, so call this number before the end of the day"
)
INDICATORS = "".join(chr(0x1F1E6 + n) for n in range(26))


def written(text, glyphs):
    return text.translate(str.maketrans(ascii_lowercase, glyphs))


@pytest.mark.parametrize("name", ALPHABETS)
def test_a_few_words_in_a_known_alphabet_are_read(name):
    hidden = written("free cash prize", ALPHABETS[name])
    assert general().correct(f"Get your {hidden} now!") == "Get your free cash prize now!"


@pytest.mark.parametrize("between", ["", "\u200b", "\u200c"], ids=ascii)
def test_regional_indicators_are_letters_though_some_make_flags(between):
    hidden = between.join(written("free cash for you today", INDICATORS))
    assert general().correct(hidden) == "free cash for you today"


@pytest.mark.parametrize("first", [0x5D0, 0xE01, 0x1401, 0x20A0, 0x4E00, 0xA100], ids=hex)
def test_a_sentence_is_read_under_any_mapping(first):
    glyphs = "".join(map(chr, random.Random(0).sample(range(first, first + 26), 26)))
    read = general().correct(written(SENTENCE, glyphs)).split()
    assert sum(map(str.__eq__, read, SENTENCE.split())) >= len(read) - 2


@pytest.mark.parametrize(
    "text",
    [
        "הסרט הזה היה ארוך מדי ולא נהניתי ממנו בכלל, אבל המוזיקה הייתה יפה מאוד",
        "ภาพยนตร์ เรื่องนี้ ยาวเกินไป และ ฉัน ไม่ชอบ เลย แต่ เพลง ไพเราะ มาก",
        "这部电影太长了，山下有几千人，一尺一刀",
        "Этот фильм был слишком длинным, но сор и роса на море нам не мешали",
        "процесс не является дочерним процессом этого процессора, и командного тоже",
        "ᐃᓄᒃᑎᑐᑦ ᐅᖃᐅᓯᖅ ᓄᓇᕗᑦ ᐃᖃᓗᐃᑦ ᖁᔭᓐᓇᒦᒃ",
        "It costs ₹5, ₩900 or ₱20, and a→d is α×β in the μm range",
        "The word שם means name, and 山 is a mountain",
    ],
    ids=lambda text: ascii(text[:6]),
)
def test_honest_text_in_those_scripts_is_left_alone(text):
    assert general().correct(text) == text


@pytest.mark.parametrize("decoder", [general, earlier])
def test_offsets_within_an_override_are_those_of_each_word(decoder):
    text, correction = (
        "so \u202emlif elbirret yrev\u202c now",
        Correction(decoder(), lambda _: False),
    )
    assert correction.read(text) == "so very terrible film now"
    spans = [*map(correction.origins(text), [(0, 2), (3, 7), (8, 16), (17, 21), (22, 25)])]
    assert [text[slice(*span)] for span in spans] == ["so", "yrev", "elbirret", "mlif", "now"]
    words = [Word(number, *span) for number, span in enumerate(spans)]
    (entity,) = entities_of(text, words, ["O", "O", "B-A", "I-A", "O"], [1.0] * 5)
    assert entity["word"] == "mlif elbirret"
