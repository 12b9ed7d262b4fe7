"""Spelling of formats 1 to 3, and the synonyms that attacks try."""

import pickle
import sys
from itertools import product
from types import SimpleNamespace

import pytest

from imkern.runtime.data import synonyms
from imkern.runtime.text import english, look_alikes
from imkern.runtime.text.edits import typos
from imkern.runtime.text.lexicon import Lexicon
from imkern.runtime.text.spelling import spelling_from

WORDS = "food mood terrible big sth cop a film good is and café firm or see the"
LEXICON = Lexicon(WORDS.split(), spared=["zzzz"])


def test_correct_english_is_never_changed():
    near = Lexicon(
        ["valid", "must", "quit", "wife", "right", "going", "clock", "all", "and"],
        spared=english.chances(),
    )
    text = "A vapid film mustn't, MUSTN’T or mustnt &quot;be&quot; &amp wifi tight goin' o'clock"
    assert near.correct(text) == text
    assert near.correct("qiut vaild's") == "quit valid's"


@pytest.mark.parametrize(
    ("given", "corrected"),
    [
        ("a  terible\tflim!", "a  terrible\tfilm!"),
        ("Terible TERIBLE (terible)", "Terrible TERRIBLE (terrible)"),
        ("xood", "food"),  # and not mood or good, which are rarer
        ("bg Bg", "big Big"),
        ("fi\N{CYRILLIC SMALL LETTER O}m g\N{GREEK SMALL LETTER OMICRON}od", "film good"),
        ("ter\N{ZERO WIDTH SPACE}ri\N{SOFT HYPHEN}ble ｇｏｏｄ", "terrible good"),
        (
            "go\N{COMBINING ACUTE ACCENT}od térrible cafe\N{COMBINING ACUTE ACCENT}",
            "good terrible café",
        ),
        ("g00d b1g fi1m", "good big film"),
    ],
)
def test_unknown_words_are_corrected_once_and_for_all(given, corrected):
    assert LEXICON.correct(given) == LEXICON.correct(corrected) == corrected


@pytest.mark.parametrize(
    "text",
    [
        "food firm Café zzzzzz",
        "BG it'bg it’bg iz x",
        "5th 100 3.14 good2 A1B2 x² ½",
        "https://terible.org/flim flim@terible.org terible.txt /usr/flim/ #terible my_flim",
        "кот сор хорошо γεια 很好 我喜欢flim می\N{ZERO WIDTH NON-JOINER}خواهم",
        "👩\N{ZERO WIDTH JOINER}💻 ❤️good",
        "terible" * 20_000,
    ],
    ids=["words", "short", "numbers", "addresses", "scripts", "emoji", "long"],
)
def test_what_is_left_alone(text):
    assert LEXICON.correct(text) == text


def test_every_typo_and_disguise_of_a_lone_word_is_undone():
    word = "terrible"
    disguised = [
        word[:i] + other + word[i + 1 :]
        for i in range(1, len(word) - 1)
        for other in look_alikes.disguises(word[i])
    ]
    assert len(disguised) > 15
    assert {LEXICON.correct(one) for one in (*typos(word), *disguised)} == {word}


def test_a_keyboard_typo_outweighs_a_commoner_word():
    assert Lexicon(["mood", "good"], spared=()).correct("hood") == "good"  # h touches g


def test_a_short_word_is_corrected_only_to_a_common_one():
    filler = [*map("".join, product("qxz", repeat=7))]
    assert Lexicon(["pol", "terrible", *filler]).correct("ppl terible") == "pol terrible"
    assert Lexicon([*filler, "pol", "terrible"]).correct("ppl terible") == "ppl terrible"


@pytest.mark.parametrize(("version", "corrected"), [(1, "mood bg mood"), (2, "good big mood")])
def test_earlier_formats_keep_their_rules(version, corrected):
    record = {"format": version, "words": "mood good big"}
    old = spelling_from(record, "it")
    for copy in old, pickle.loads(pickle.dumps(old)):
        assert (copy.correct("hood bg moon"), copy.record()) == (corrected, record)
    assert Lexicon(old.words, spared=["hood", "moon"]).correct("hood bg moon") == "hood big moon"


def test_it_is_stored_with_a_format():
    for copy in spelling_from(LEXICON.record(), "it"), pickle.loads(pickle.dumps(LEXICON)):
        assert (copy.words, copy.correct("xood")) == (LEXICON.words, "food")
    with pytest.raises(ValueError, match="upgrade imkern"):
        spelling_from(LEXICON.record() | {"format": 6}, "it")
    with pytest.raises(ValueError, match="damaged"):
        spelling_from({"format": 1}, "it")


def test_wordnet_adds_the_senses_that_are_in_use(monkeypatch):
    def sense(name, count, *others):
        synset = SimpleNamespace(lemma_names=lambda: [name, *others])
        return SimpleNamespace(name=lambda: name, count=lambda: count, synset=lambda: synset)

    senses = [sense("good", 0, "commodity"), sense("good", 2, "sound", "in_force")]
    senses += [sense("good", 9, "just", "fine"), sense("GOOD", 9, "acronym")]
    monkeypatch.setitem(sys.modules, "nltk", None)
    monkeypatch.setattr(synonyms, "_built_in", synonyms.read_synonyms)
    assert synonyms.Thesaurus()("Good") == ["Fine", "Decent"]
    wordnet = SimpleNamespace(lemmas=lambda word: senses)
    monkeypatch.setattr(synonyms, "_installed_wordnet", lambda: wordnet)
    both, own = synonyms.Thesaurus(), synonyms.Thesaurus([["good", "ace"]])
    assert (both.name, both("good")) == (
        "built-in and WordNet",
        ["fine", "decent", "just", "sound"],
    )
    assert own("good") == ["ace"]


@pytest.mark.parametrize(
    ("word", "has", "lacks"),
    [
        ("stopped", "halted", "quited"),
        ("stories", "tales", "storys"),
        ("horribly", "atrociously", "horrible"),
        ("tragically", "disastrously", "tragicly"),
        ("watched", "observed", "seed"),
    ],
)
def test_the_thesaurus_has_the_regular_forms_of_its_words(word, has, lacks):
    assert has in synonyms._built_in()[word]
    assert lacks not in synonyms._built_in()[word]


def test_hardening_learns_no_reserved_synonym():
    thesaurus, listed = synonyms.Thesaurus(), synonyms.read_synonyms()
    learnt = thesaurus.unreserved
    pairs = [{(a, b) for a in listed for b in own(a)} for own in (learnt, thesaurus.reserved)]
    assert min(map(len, pairs)) > 300
    assert not pairs[0] & {*pairs[1], *((b, a) for a, b in pairs[1])}
    own = synonyms.Thesaurus([["good", *"abcdefg"]])
    assert (own.reserved("good"), own.unreserved("good")) == ([], [*"abcdefg"])
