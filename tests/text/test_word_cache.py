"""Words that were met before are looked up, and the ids stay those of the tokenizers library."""

from itertools import chain

import pytest
from tokenizers import AddedToken, normalizers

from imkern.runtime.text import word_cache
from imkern.runtime.text.word_cache import WordCache, reads_words_apart
from tests.text.test_tokenizer import Counting
from tests.text.tiny_tokenizers import hard_texts, tiny

SPACES = " \t\n\x0b\x1c\x85\xa0\u2028\u3000\x00\u0301"
TEXTS = hard_texts(300) + [f"a{one}{two} b{one} {two}'s!{one}" for one in SPACES for two in SPACES]


def library_ids(backend, texts):
    return [encoding.ids for encoding in backend.encode_batch(texts, add_special_tokens=False)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("bert", {"do_lower_case": False}),
        ("mpnet", {}),
        ("roberta", {}),
        ("roberta", {"add_prefix_space": True}),
        ("modernbert", {}),
    ],
)
def test_a_texts_ids_are_those_of_its_words(kind, options, monkeypatch):
    monkeypatch.setattr(word_cache, "_are_few_short_words", lambda texts: True)
    backend = tiny(kind, **options).backend_tokenizer
    backend.add_tokens(["..", AddedToken("aaa", single_word=True), AddedToken("Ёж", lstrip=True)])
    assert reads_words_apart(backend)
    cache, expected = WordCache(backend), library_ids(backend, TEXTS)
    assert cache.ids(TEXTS) == expected == [cache.ids([text])[0] for text in TEXTS]


@pytest.mark.parametrize(
    ("kind", "change", "text"),
    [
        ("bert", "New York", "New York"),
        ("bert", "  ", "a\t\x00 b"),
        ("roberta", AddedToken("<e>", rstrip=True), "<e> the"),
        ("roberta", normalizers.Strip(), "the film"),
        ("bert", normalizers.Replace(" ", ""), "the film"),
    ],
)
def test_what_reaches_across_a_space_is_left_to_the_library(kind, change, text):
    backend = tiny(kind).backend_tokenizer
    if isinstance(change, normalizers.Normalizer):
        backend.normalizer = change
    else:
        backend.add_tokens([change])
    assert not reads_words_apart(backend)
    apart = library_ids(backend, word_cache._WORD.findall(text))
    assert WordCache(backend).ids([text]) == library_ids(backend, [text]) != [[*chain(*apart)]]


def test_it_splits_a_word_once_and_keeps_few(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 3)
    cache = WordCache(counting := Counting(tiny("bert").backend_tokenizer))

    def characters(text):
        counting.characters = 0
        cache.ids([text])
        return counting.characters

    long, many = "a b " + "c" * 40, "a b " * 20_000
    texts = "a b b", "a b", long, long, many, "a d e", "a"
    assert [*map(characters, texts)] == [3, 0, 41, 41, len(many), 4, 1]
    assert [characters("a " + "!" * 17) for _ in range(2)] == [18, 18]
