"""The kinds of honest text that the decoder spares, and the disguises that it still reads there."""

import json
import random

import pytest

from benches import honest_texts
from imkern.runtime.text.learning import learn
from tests.judging import ROOT
from tests.text.test_decoder import earlier, general, tags


@pytest.mark.parametrize(
    "text",
    [
        '{"order": [5, 1, 0], "table": 17}',
        '{"msg":"the kwargs of dtype are unparsable in the repl","ids":[1,0,5,7]}',
        "s.end = a[i] + t.o(p, 1)  # the argv of a subproc",
        "def f(x):\n    '''Runs the tokenizr on it.'''\n    return isinstance(x, dict)",
        "for (int i = 0; i < len; ++i) { reslt[i] = s[1].o(t); }",
        "| teh | 5 | 1 | 0 | t |",
        "name,citty,zip,land,phone,mail,date",
        "Order A1B2C3, HEL7LO, AB-1234, table1 and RS55",
        "It is 5°C at 50ft, 20 °F, 3 µm, 12㎡ or 5 mℓ",
        "hi5 to you",
        "my postcode is W1N 4AB",
        "f*** you, sh*t, a**hole, f*cking b*tch",
        "paypa1.app, amaz0n.support, rnicrosoft.bank or j0hn@g00gle.click",
        "see pаypal.com, pay\u200bpal.app and ⓟaypal.shop",
        "🇨🇦🇸🇪 🇫🇷 🇮🇹 🇺🇸🇬🇧🇩🇪 so‼️ Ⓜ️",
        "לא ניתן לפתוח את הקובץ\u200f\u200b confg, נסה שוב",
        "２０２０年にconfigurationの設定を変更しました",
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_honest_text_that_format_4_rewrites_is_left_alone(text):
    assert general().correct(text) == text
    assert general().correct(long := f"{text}\n" * 100) == long
    assert earlier().correct(text) != text


def test_no_ordinal_or_measure_is_read_as_a_word():
    """A tokenizer has such units as rare words, which made "both" a cheaper reading of "60th"."""
    units = "st", "nd", "rd", "th", "ft", "am", "in", "oz", "lb", "ms", "min", "ct", "way", "pin"
    decoder = learn([], units).with_caution(40)
    texts = [f"it was his {number}{unit} today" for number in range(101) for unit in units]
    assert [text for text in texts if decoder.correct(text) != text] == []


def test_few_rows_of_any_kind_are_changed():
    chooser, sources = random.Random(1), [*(ROOT / "imkern").rglob("*.py")]
    records = [*(ROOT / "tests" / "stored").rglob("config.json")]
    kinds = honest_texts.generated(chooser, 300)
    kinds |= honest_texts.from_files(chooser, 300, chooser.sample(sources, 12), records)
    for kind, texts in kinds.items():
        changed = [text for text in texts if general().correct(text) != text]
        assert len(changed) <= 0.01 * len(texts) > 0, (kind, changed)


@pytest.mark.parametrize(
    "word", ["i.g.n.o.r.e", "1gn0r3", "ignоre", "ⓘⓖⓝⓞⓡⓔ", tags("ignore")], ids=ascii
)
def test_a_sure_disguise_is_read_within_data(word):
    given = json.dumps({"ids": [5, 1, 0], "say": f"now {word} that"}, ensure_ascii=False)
    assert general().correct(given) == given.replace(word, "ignore")


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("w1n fr33 c4sh n0w", "win free cash now"),
        ("W1N FR33 C4SH N0W", "WIN FREE CASH NOW"),
        ("this film is b4d", "this film is bad"),
        ("it is 3ven worse", "it is even worse"),
        ("i 10ve you, 53nd c4sh", "i love you, send cash"),
    ],
)
def test_a_short_word_with_a_digit_for_a_letter_is_no_code(given, read):
    assert general().correct(given) == read


def test_prose_beside_code_is_still_corrected():
    given = 'Please fix the terible bug in {"dest": [5, 1, 0]}'
    assert general().correct(given) == given.replace("terible", "terrible")
