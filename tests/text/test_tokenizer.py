"""`Tokenizer` gives the tokens of transformers, from as little of a text as that needs."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from imkern import ImkernError
from imkern.on_transformers.spelling import with_spelling
from imkern.on_transformers.tokenizer import tokenizer_of
from imkern.runtime.text.decoder import Decoder
from imkern.runtime.text.lexicon import Lexicon
from tests.text.tiny_tokenizers import KINDS, assert_alike, hard_text, hard_texts, tiny, tokens_by

SIDES = "right", "left"
DECODER = Decoder({"50": "the film was good and food anna keller regards"}, {})


def with_added_tokens(kind):
    tokenizer = tiny(kind)
    greedy = AddedToken("<e 1>", lstrip=True, rstrip=True)
    tokenizer.add_tokens(["New York", "..", greedy, AddedToken("aaa", single_word=True)])
    return tokenizer


def assert_cuts_alike(theirs, rows, length, side, only_first=False):
    found, truncated = tokenizer_of(theirs).cut(rows, length, side, only_first=only_first)
    whole = tokens_by(theirs, rows)
    theirs.truncation_side, strategy = side, "only_first" if only_first else "longest_first"
    assert found == tokens_by(theirs, rows, truncation=strategy, max_length=length)
    assert truncated == [len(ids) > length for ids, _ in whole]


class Counting:
    """A back end that adds up the characters that it is given."""

    def __init__(self, backend):
        self.backend, self.characters = backend, 0

    def __getattr__(self, name):
        def counted(texts, **options):
            self.characters += sum(map(len, texts))
            return getattr(self.backend, name)(texts, **options)

        return counted if name.startswith("encode") else getattr(self.backend, name)


def characters_read(kind, text, side):
    ours = tokenizer_of(tiny(kind))
    counting = Counting(ours.backend)
    tokens, truncated = replace(ours, backend=counting).cut([text], 16, side)
    return counting.characters, len(tokens[0].ids), truncated[0]


@pytest.mark.parametrize("kind", KINDS)
def test_it_reads_as_the_live_tokenizer_does(kind):
    theirs = with_added_tokens(kind)
    assert_alike(tokenizer_of(theirs), theirs, hard_texts(20))


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_text_is_cut_as_transformers_cuts_it(kind, side):
    chooser = random.Random(f"{kind} {side}")
    for theirs, length in (tiny(kind), 9), (with_added_tokens(kind), 24):
        rows = [(hard_text(chooser, chooser.choice([0, 5, 150, 400])),) for _ in range(24)]
        assert_cuts_alike(theirs, rows, length, side)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "modernbert"])
def test_a_pair_is_cut_as_transformers_cuts_it(kind, side):
    theirs, counts = tiny(kind), [0, 1, 4, 6, 7, 12, 13, 14, 55, 56, 130, 131]
    pairs = [(" the" * first, " a" * second) for first in counts for second in counts]
    for length in 15, 16:
        assert_cuts_alike(theirs, [*pairs, (" a" * 12,)], length, side)
    assert_cuts_alike(theirs, [(first, "a a") for first, _ in pairs], 12, side, only_first=True)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["bert", "roberta", "deberta-v2", "modernbert"])
def test_no_place_where_an_excerpt_may_end_changes_the_tokens(kind, side):
    """Each text has few tokens before a hard spot, and the spot slides over the excerpt's end."""
    spots = ["New York", "<e 1>", " " * 300 + "<e 1>" + " " * 300, "a" * 301, "." * 301]
    spots += ["[MASK]", " " * 300 + "[MASK]"]
    order = -1 if side == "left" else 1
    rows = [
        ("".join(["a ", filler * count, spot, " the film" * 60][::order]),)
        for spot in spots
        for filler in ("\n", "\x00")
        for count in range(70, 130, 2)
    ]
    assert_cuts_alike(with_added_tokens(kind), rows, 5, side)


@pytest.mark.parametrize("side", SIDES)
def test_pieces_that_merge_across_spaces_are_cut_alike(side):
    vocabulary = {"a": 0, "▁": 1, "a▁": 2, "a▁a▁": 3, "a▁a▁a▁a▁": 4}
    merges = [("a", "▁"), ("a▁", "a▁"), ("a▁a▁", "a▁a▁")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert_cuts_alike(theirs, [("a " * count,) for count in range(500, 508)], 4, side)


@pytest.mark.parametrize("filler", [" ", "\n", "\u200b", "\x00", "\u0301"])
def test_no_filler_hides_a_text(filler):
    ours = tokenizer_of(tiny("bert"))
    texts = [(filler * 20_000 + " the film was bad " + filler * 20_000,)]
    for side in SIDES:
        assert ours.cut(texts, 16, side) == (ours.cut([("the film was bad",)], 16)[0], [False])


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "modernbert"])
def test_the_work_is_bounded(kind, side):
    assert characters_read(kind, ("the film " * 10**5,), side) < (1000,)
    assert characters_read(kind, ("北京。\n" * 10**5,), side) < (1000,)
    assert characters_read(kind, ("a" * 50_000,), side) < (100_000,)
    read, length, truncated = characters_read(kind, ("a " * 25_000, "a " * 10**6), side)
    assert (read < 2 * 10**6, length, truncated) == (True, 16, True)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta"])
def test_only_a_part_of_a_huge_word_is_split(kind, side):
    read, length, truncated = characters_read(kind, ("a" * 1_900_000,), side)
    assert (read < 200_000, length, truncated) == (True, 16, True)


@pytest.mark.parametrize("side", SIDES)
def test_of_two_huge_parts_the_longer_gets_the_odd_token(side):
    pair = "." * 10**6, "," * 900_000
    assert characters_read("bert", pair, side)[0] < 200_000
    ours = tokenizer_of(tiny("bert"))
    assert ours.cut([pair, pair[::-1]], 16, side) == ours.cut(
        [("." * 30, "," * 20), ("," * 20, "." * 30)], 16, side
    )


def test_a_second_part_that_leaves_no_room_is_refused():
    with pytest.raises(ImkernError, match="leaves no room for a text within 8 tokens"):
        tokenizer_of(tiny("bert")).cut([("a a", "a " * 5)], 8, only_first=True)


def test_nothing_done_to_the_live_tokenizer_changes_it():
    theirs, texts = tiny("bert", split_special_tokens=True), [("The film [SEP] was New York",)] * 2
    ours, expected = tokenizer_of(theirs), tokens_by(theirs, texts)
    theirs(["a"], truncation=True, max_length=3, padding="max_length", split_special_tokens=False)
    theirs.add_tokens(["New York"])
    theirs.backend_tokenizer.normalizer = normalizers.NFC()
    for same in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert same.cut(texts, 99)[0] == [pieces.tokens for pieces in same.whole(texts)] == expected


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_it_corrects_as_the_live_tokenizer_does(kind):
    theirs = with_spelling(tiny(kind), DECODER)
    texts = ["the f1lm was g o o d", "good😀film", "the fi\u200blm", *hard_texts(20)]
    ours = tokenizer_of(theirs)
    assert_alike(ours, theirs, texts)
    assert ours.as_read(texts[0]) == "the film was good"
    assert_alike(ours.uncorrected(), tiny(kind), texts)
    for side in SIDES:
        assert_cuts_alike(theirs, [(f"{text} " * 99,) for text in texts[:3]], 9, side)


@pytest.mark.parametrize("spelling", [DECODER, Lexicon(["film", "good"])])
def test_threads_may_share_it(spelling):
    ours, chooser = tokenizer_of(with_spelling(tiny("bert"), spelling)), random.Random(0)
    calls = [
        ([(hard_text(chooser, 40) + " fiml g00d" * 500,)], 5 + i, SIDES[i % 2]) for i in range(24)
    ]

    def cut(call):
        return ours.cut(*call), ours.uncorrected().cut(*call)

    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(cut, calls)] == [*map(cut, calls)]


def test_an_earlier_spelling_corrects_but_places_nothing():
    ours = tokenizer_of(with_spelling(tiny("bert"), Lexicon(["film"])))
    mistyped, clean = ours.whole([("fiml",), ("film",)])
    assert mistyped.tokens == clean.tokens
    with pytest.raises(ImkernError, match="keeps no offsets"):
        _ = mistyped.spans


@pytest.mark.parametrize("side", SIDES)
def test_a_tokenizer_in_python_gives_its_tokens(side):
    theirs = with_spelling(transformers.CanineTokenizer(), DECODER)
    rows = [("the f1lm",), ("the film was good", "and the food"), ("a", "b")]
    assert_cuts_alike(theirs, rows, 8, side)
    (pieces,) = tokenizer_of(theirs).whole(rows[:1])
    assert (pieces.tokens.ids[1:-1], pieces.special) == (tuple(b"the film"), [1, *[0] * 8, 1])
    with pytest.raises(ImkernError, match="needs a fast tokenizer"):
        _ = pieces.words
