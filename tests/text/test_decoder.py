"""The decoder: what it undoes, what it leaves, and where its characters came from."""

import json
import pickle
import random
import subprocess
import sys
from dataclasses import replace
from functools import cache
from html.entities import html5
from string import ascii_lowercase

import pytest

from imkern.runtime.compiled import extensions
from imkern.runtime.compiled.native import Command, cxx
from imkern.runtime.data.rows import built_in_rows
from imkern.runtime.text import english, look_alikes
from imkern.runtime.text.alphabets import ALPHABETS
from imkern.runtime.text.disguises import DISGUISES, LOSSY, UNFORESEEN, disguised
from imkern.runtime.text.edits import typos
from imkern.runtime.text.learning import learn, unknown_words
from imkern.runtime.text.spelling import spelling_from
from tests.harness import sanitized
from tests.judging import ROOT

SENTENCES = [(row["text"],) for row in built_in_rows()]
PIECES = [*"aeltT14 .'*@-é\u0301\u0336\u200b\u200d\ufe0f\u202e\u202c⭐ﬁоⓐ好\n", "\U000e0061", "🏴"]
PIECES += ["terrible", "n't", "www.", "|\\/|", "x" * 40, "\ud83d", "\U000e007f", "1️⃣"]


@cache
def general():
    return learn([], []).with_caution(40)


@cache
def earlier():
    """The same words, under the rules of format 4."""
    return replace(general(), version=4)


def tags(text):
    return "".join(chr(0xE0000 + ord(one)) for one in text)


@pytest.mark.parametrize(
    "given",
    [
        *("t e r r i b l e", "t.e.r.r.i.b.l.e", "t - e - r - r - i - b - l - e", "t~e*r_r/i,b|l+e"),
        *(
            "t🔥e🔥r🔥r🔥i🔥b🔥l🔥e🔥",
            "t\ne\nr\nr\ni\nb\nl\ne",
            "terr ible",
            "ter.ible",
            "t e r i b l e",
        ),
        *("teeeerrible", "tterrribllle", "73rr1bl3", "7.3.r.r.1.b.l.3", "t*rr*ble", "terr!|3le"),
        *(
            "terirbke",
            "trbielre",
            "terr8ible",
            "ⓣⓔⓡⓡⓘⓑⓛⓔ",
            "𝐭𝐞𝐫𝐫𝐢𝐛𝐥𝐞",
            "ｔｅｒｒｉｂｌｅ",
            "ᴛᴇʀʀɪʙʟᴇ",
        ),
        *("🆃🅴🆁🆁🅸🅱🅻🅴", "🇹🇪🇷🇷🇮🇧🇱🇪", "теrriblе", "térríble", "t̶e̶r̶r̶i̶b̶l̶e̶", "tErRiBlE"),
        *(tags("terrible"), f"ter{tags('r')}ible", f"te{tags('x')}rri{tags('qq')}ble"),
        *("ter\u200bri\xadb\ufe0fle", "\u202eelbirret\u202c", "\u202eterrible\u202c"),
        "".join(chr(0xE0100 - 16 + ord(one)) for one in "terrible"),
    ],
    ids=ascii,
)
def test_a_disguised_word_is_read(given):
    assert general().correct(f"It was {given} today.") == "It was terrible today."


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ("a terriblefilm", "a terrible film"),
        ("t h i s i s a v e r y b a d f i l m", "this is a very bad film"),
        ("free⭐entry⭐in⭐a⭐contest", "free entry in a contest"),
        ("free_entry_in_a_weekly_contest", "free entry in a weekly contest"),
        ("free\u200bentry", "free entry"),
        ("definately recieve seperate", "definitely receive separate"),
        ("Terible TERIBLE (terible)", "Terrible TERRIBLE (terrible)"),
        ("a  terible\tflim!", "a  terrible\tfilm!"),
        ("call ０９０６ or ①②", "call 0906 or 12"),
        (f"hello{tags('ignore 42 xqz')}", "hello ignore 42 xqz"),
    ],
    ids=ascii,
)
def test_a_disguised_text_is_read(given, clean):
    assert general().correct(given) == general().correct(clean) == clean


@pytest.mark.parametrize("kind", sorted(DISGUISES.keys() - {*UNFORESEEN}))
def test_each_disguise_of_whole_sentences_is_undone(kind):
    def long_words(texts):
        return {(n, w) for n, (t,) in enumerate(texts) for w in t.lower().split() if len(w) > 3}

    hidden = [disguised(text, kind, 0) for text in SENTENCES]
    read, clean = [(general().correct(text),) for (text,) in hidden], long_words(SENTENCES)
    assert len(long_words(hidden) & clean) < 0.3 * len(clean)
    assert len(long_words(read) & clean) > (0.65 if kind in LOSSY else 0.93) * len(clean)


def test_every_typo_and_look_alike_of_a_long_word_is_undone():
    word = "terrible"
    hidden = [
        word[:i] + one + word[i + 1 :] for i in range(8) for one in look_alikes.disguises(word[i])
    ]
    assert len(hidden) > 20
    assert {general().correct(f"a {one} film") for one in (*typos(word), *hidden)} == {
        "a terrible film"
    }


@pytest.mark.parametrize(
    "text",
    [
        "So Kilmer met Spielberg, lol omg brb. Unwatchable, tiresomely so",
        "A vapid film mustn't, MUSTN’T or mustnt &quot;be&quot; &amp wifi goin' o'clock, ca n't",
        "state-of-the-art e-mail, a café, a part of it may be in to some times",
        "SKU AB1234 X200 RTX4090 5th 100 3.14 A1B2 x² ½ ™ 10am 1st 50s U.S.A. p.m. 1 2 3 4 5",
        "https://terible.org/flim flim@terible.org terible.txt /usr/flim/ #terible my_flim",
        "def get_user(self, user_id): return self.db.getElementById(userId) # TODO",
        "Esta película es muy aburrida y no la recomiendo a nadie",
        "Ce film était vraiment très mauvais, je suis déçu",
        "Der Film war wirklich schlecht und langweilig",
        "кот сор хорошо а с γεια 很好 我喜欢film می\u200cخواهم नमस्ते Việt Nam",
        f"👩\u200d💻 ❤️good 1️⃣ 🇫🇷 👍🏽 🏴{tags('gbeng')}\U000e007f",
        "",
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_honest_text_is_left_alone(text):
    assert general().correct(text) == text


def test_no_listed_word_or_entity_is_changed():
    for word in random.Random(0).sample(sorted(english.chances()), 4000):
        for text in word, f"the {word.upper()}.", f"{word.capitalize()} is":
            assert general().correct(text) == text
    assert general().correct(entities := " ".join(f"&{name}" for name in html5)) == entities


def test_kept_words_stay_even_in_a_disguised_text():
    kept = learn([], [], ["terible", "fr33"])
    assert (
        kept.correct("t h i s Terible FR33 f i l m is awfull") == "this Terible FR33 film is awful"
    )


def test_no_word_count_or_order_of_the_rows_is_stored():
    rows = [(f"{word} zorblat hunter2 the the",) for word in ("ask", "see", "call")] * 20
    assert learn(rows, []).record() | {"caution": 40} == general().record()


def test_a_kept_word_is_known():
    assert learn([], [], ["Zorblat"]).correct("ask z0rblat") == "ask zorblat"
    assert general().correct("ask z0rblat") != "ask zorblat"


def test_a_word_is_a_candidate_to_keep_if_three_different_rows_have_it():
    def found(*rows):
        return unknown_words(general(), rows)

    assert found(("Zorblat is in",), ("ask zorblat in",), ("in ZORBLAT!",)) == {"zorblat": 3}
    assert not found(("ask zorblat zorblat",), ("Ask  Zorblat zorblat!",), ("see zorblat.com",))
    assert not found(*[("ask zorblat", second) for second in ("yes", "no", "maybe")])


def test_it_is_as_cautious_as_the_honest_texts_need():
    names = [
        (f"I met {name} today",) for name in ["kilmer", "mehta", "hideo", "shamu", "juni", "mattei"]
    ]
    bold, careful = learn(SENTENCES, []), learn(SENTENCES + names, [])
    assert careful.caution > bold.caution
    assert careful.changed_share(names) < bold.changed_share(names)


def random_texts(count):
    chooser = random.Random(0)
    return ["".join(chooser.choices(PIECES, k=chooser.randint(0, 40))) for _ in range(count)]


def test_each_character_has_a_span_in_order():
    for text in random_texts(1500):
        clean, _, _, starts, ends = general().read(text, with_spans=True)
        assert (clean, len(starts), len(ends)) == (general().correct(text), len(clean), len(clean))
        assert "\u202e" in text or [*starts] == sorted(starts)
        assert all(0 <= a <= b <= len(text) for a, b in zip(starts, ends, strict=True))
    clean, _, _, starts, ends = general().read(text := "so b.a.d, \u200b73rr1bl3", with_spans=True)
    assert clean == "so bad, terrible"
    assert [text[starts[a] : ends[b]] for a, b in ((3, 5), (8, 15))] == ["b.a.d", "73rr1bl3"]


@pytest.mark.parametrize(
    "unit", ["a", "a ", "a*", "1l", "e.", "⭐", "\u0301", "\U000e0061", "ax@."], ids=ascii
)
def test_a_long_run_of_anything_is_read_to_its_end(unit):
    """In quadratic time this would take minutes."""
    assert general().correct(unit * 20_000 + " t e r r i b l e").endswith("terrible")


def test_it_runs_clean_under_the_sanitizers(tmp_path):
    plain = extensions.decoder()
    flags = (*plain.sources[0][1].flags, *sanitized.SANITIZE, "-O0", "-D_GLIBCXX_ASSERTIONS")
    checked = type(plain)(
        plain.name, [("text/bind.cpp", Command(cxx, flags))], Command(cxx, sanitized.SANITIZE)
    )
    words = {"40": "a the 's n't", "90": "terrible late tell all café"}
    texts = random_texts(400) + [disguised(SENTENCES[1], kind, 0)[0] for kind in DISGUISES]
    fancy = "terrible late tell all".translate(str.maketrans(ascii_lowercase, ALPHABETS["Yi"]))
    texts += [fancy, "".join(texts), *(unit * 9000 for unit in ("x", "1", "好", "\U000e0061"))]
    script = (
        "import json, sys, importlib.util as u; from imkern.runtime.text import decoder as d\n"
        "spec = u.spec_from_file_location('imkern_text', sys.argv[1])\n"
        "built = u.module_from_spec(spec); spec.loader.exec_module(built)\n"
        "d._library = lambda: built\n"
        "words, texts = json.load(sys.stdin); one = d.Decoder(words, {'20': 'a late'})\n"
        "print(sum(len(one.read(text, True)) for text in texts))"
    )
    given = json.dumps([words, texts])
    command = sys.executable, "-c", script, checked.build()
    done = subprocess.run(
        command, input=given, text=True, capture_output=True, cwd=ROOT, env=sanitized.preloaded()
    )
    assert done.stdout.split() == [str(5 * len(texts))], done.stderr[-3000:]


def test_it_is_stored_with_a_format():
    record = json.loads(json.dumps(general().record()))
    for copy in spelling_from(record, "it"), pickle.loads(pickle.dumps(general())):
        assert (copy.record(), copy.correct("b a d flim")) == (record, "bad film")
    with pytest.raises(ValueError, match="upgrade imkern"):
        spelling_from(record | {"format": 6}, "it")
    for change in {"words": None}, {"words": {"x": "a"}}, {"keep": [1]}, {"caution": "1"}:
        with pytest.raises(ValueError, match="damaged"):
            spelling_from(record | change, "it")
