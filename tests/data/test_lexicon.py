"""Spelling correction, and the synonyms that attacks try."""

import pickle
import sys
from types import SimpleNamespace

import pytest

from imkern.data import look_alikes, thesaurus
from imkern.data.lexicon import Lexicon
from imkern.data.variants import typos

TEXTS = ["The film is good", "a good film, and a firm café", "see flim.com or @flim"]
LEXICON = Lexicon.of(TEXTS, ["food", "mood", "terrible", "big", "sth", "##ing", "кот", "cop"])


def test_the_texts_words_come_first_by_their_counts():
    assert LEXICON.words[:3] == ["a", "film", "good"]
    assert LEXICON.words[-6:] == ["food", "mood", "terrible", "big", "sth", "cop"]
    assert not {"flim", "com", "##ing", "кот"} & {*LEXICON.words}


@pytest.mark.parametrize(
    ("given", "corrected"),
    [
        ("a  terible\tflim!", "a  terrible\tfilm!"),
        ("Terible TERIBLE (terible)", "Terrible TERRIBLE (terrible)"),
        ("xood", "good"),  # and not food or mood, which are rarer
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
        "5th 100 3.14 good2 A1B2 x² ½",
        "https://terible.org/flim flim@terible.org terible.txt /usr/flim/ #terible my_flim",
        "кот сор хорошо γεια 很好 我喜欢flim می\N{ZERO WIDTH NON-JOINER}خواهم",
        "👩\N{ZERO WIDTH JOINER}💻 ❤️good",
        "terible" * 20_000,
    ],
    ids=["words", "numbers", "addresses", "scripts", "emoji", "long"],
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


def test_it_is_stored_with_a_format():
    for copy in Lexicon.from_record(LEXICON.record(), "it"), pickle.loads(pickle.dumps(LEXICON)):
        assert (copy.words, copy.correct("xood")) == (LEXICON.words, "good")
    with pytest.raises(ValueError, match="upgrade imkern"):
        Lexicon.from_record(LEXICON.record() | {"format": 2}, "it")
    with pytest.raises(ValueError, match="damaged"):
        Lexicon.from_record({"format": 1}, "it")


def test_wordnet_adds_the_senses_that_are_in_use(monkeypatch):
    def sense(name, count, *others):
        synset = SimpleNamespace(lemma_names=lambda: [name, *others])
        return SimpleNamespace(name=lambda: name, count=lambda: count, synset=lambda: synset)

    senses = [sense("good", 0, "commodity"), sense("good", 2, "sound", "in_force")]
    senses += [sense("good", 9, "just", "fine"), sense("GOOD", 9, "acronym")]
    monkeypatch.setitem(sys.modules, "nltk", None)
    assert thesaurus.Thesaurus()("Good") == ["Fine", "Decent"]
    wordnet = SimpleNamespace(lemmas=lambda word: senses)
    monkeypatch.setattr(thesaurus, "_installed_wordnet", lambda: wordnet)
    both, own = thesaurus.Thesaurus(), thesaurus.Thesaurus([["good", "ace"]])
    assert (both.name, both("good")) == (
        "built-in and WordNet",
        ["fine", "decent", "just", "sound"],
    )
    assert own("good") == ["ace"]
