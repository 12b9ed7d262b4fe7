"""A tokenizer's spelling correction is never lost silently."""

import copy
import json
import pickle

import pytest
import tokenizers
import torch
import transformers

import imkern.auto  # noqa: F401
from imkern.on_transformers.spelling import spelling_of, with_spelling, without_spelling
from imkern.on_transformers.tokenizer import tokenizer_of
from imkern.runtime.text.decoder import Decoder
from imkern.runtime.text.lexicon import Lexicon
from tests.judging import run_python
from tests.support import WORDS, command, tiny_classifier, tiny_tokenizer, write_rows

WRONG, RIGHT = ("a goood flim", "the muisc"), ("a good film", "the music")
DECODER = Decoder({"60": " ".join(WORDS)}, {})


@pytest.fixture
def folder(tmp_path):
    stock = tiny_tokenizer()
    with_spelling(stock, DECODER).save_pretrained(tmp_path)
    tiny_classifier(layers=1).save_pretrained(tmp_path)
    assert spelling_of(stock) is None
    return tmp_path


@pytest.mark.parametrize("kind", [tiny_tokenizer, transformers.ByT5Tokenizer])
@pytest.mark.parametrize("spelling", [DECODER, Lexicon(WORDS)], ids=["decoder", "lexicon"])
def test_every_way_to_tokenize_corrects(kind, spelling):
    stock = kind()
    spelt = with_spelling(stock, spelling)
    for one in spelt, copy.deepcopy(spelt), pickle.loads(pickle.dumps(spelt)):
        assert one(*WRONG) == stock(*RIGHT) != stock(*WRONG)
    assert spelt([WRONG, WRONG]) == stock([RIGHT, RIGHT])
    assert spelt(text=[*WRONG], text_pair=[*WRONG]) == stock([*RIGHT], [*RIGHT])
    assert spelt.encode(WRONG[0]) == stock.encode(RIGHT[0])
    assert spelt.tokenize(WRONG[0]) == stock.tokenize(RIGHT[0])


def test_it_survives_saving_again_and_reaches_pipelines_and_commands(folder, capsys):
    loaded = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    loaded.save_pretrained(folder)
    again = transformers.BertTokenizer.from_pretrained(folder)
    assert (again(*WRONG), again.padding_side) == (tiny_tokenizer()(*RIGHT), "left")
    classify = transformers.pipeline("text-classification", str(folder), device=torch.device("cpu"))
    assert classify(WRONG[0]) == classify(RIGHT[0]) != classify("a zzzzz film")
    rows = write_rows(folder / "a.jsonl", [{"text": WRONG[0]}, {"text": RIGHT[0]}])
    first, second = command(capsys, "predict", folder, rows)[1].splitlines()[1:]
    assert first == second.replace(RIGHT[0], WRONG[0])
    explained = json.loads(command(capsys, "predict", folder, rows, "--explain", "--json")[1])
    assert (explained["predictions"][0]["text"], explained["predictions"][0]["read_as"]) == (
        WRONG[0],
        RIGHT[0],
    )


def test_without_imkern_it_refuses_to_load(folder):
    script = (
        "import sys, transformers as t\n"
        "for load in t.AutoTokenizer.from_pretrained, t.BertTokenizer.from_pretrained, "
        "lambda name: t.pipeline('text-classification', name):\n"
        "    try: load(sys.argv[1])\n"
        "    except Exception as error: print(error)"
    )
    assert run_python("-c", script, folder).count("`import imkern.auto`") == 3


def test_tokenizer_json_does_not_load_alone(folder):
    with pytest.raises(Exception, match=r"import imkern\.auto"):
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert "imkern" in json.loads((folder / "tokenizer.json").read_text())["normalizer"]["type"]
    without_spelling(transformers.AutoTokenizer.from_pretrained(folder)).save_pretrained(folder)
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert plain.encode(WRONG[0].upper()).ids == tiny_tokenizer().encode(WRONG[0])


def test_offsets_are_those_of_the_callers_text():
    spelt, pair = with_spelling(tiny_tokenizer(), DECODER), ("a g o o d flim", "the\u200b mu51c😊")
    words = [["a", "g o o d", "flim"], ["the", "mu51c", "😊"]]

    def pieces(offsets, parts):
        return [
            pair[part][a:b] for (a, b), part in zip(offsets, parts, strict=True) if part is not None
        ]

    for options in {}, {"return_tensors": "pt"}, {"return_tensors": "np"}:
        for given, batched in (pair, False), (([pair],), True), (([pair[0]], [pair[1]]), True):
            encoded = spelt(*given, return_offsets_mapping=True, **options)
            offsets = (
                encoded["offset_mapping"][0] if batched or options else encoded["offset_mapping"]
            )
            assert pieces(offsets, encoded.sequence_ids()) == words[0] + words[1]
    for one in encoded, pickle.loads(pickle.dumps(encoded)), copy.deepcopy(encoded):
        assert (one.token_to_chars(2), one.word_to_chars(0, 1, 1)) == ((2, 9), (5, 10))
        assert (one.char_to_token(6), one.char_to_word(0, 7, 1), one.char_to_token(1)) == (
            2,
            1,
            None,
        )
    cut = {"truncation": True, "max_length": 4, "return_overflowing_tokens": True}
    windows = spelt([*pair], return_offsets_mapping=True, **cut)["offset_mapping"]
    assert [one[1] for one in windows] == [(0, 1), (10, 14), (0, 3), (10, 11)]
    split = spelt(["the", "f.i.l.m"], is_split_into_words=True, return_offsets_mapping=True)
    assert split["offset_mapping"][1:3] == [(0, 3), (0, 7)]


@pytest.mark.parametrize(
    "text", ["film😊", "😊film", "the★film", "filmЖ", "film❤️👍🏽", "film" + "x" * 120]
)
def test_no_readable_word_is_lost_with_what_is_glued_to_it(text):
    assert "film" not in tiny_tokenizer().tokenize(text)
    assert "film" in with_spelling(tiny_tokenizer(), DECODER).tokenize(text)


def test_an_earlier_format_refuses_to_give_offsets():
    spelt = with_spelling(tiny_tokenizer(), Lexicon(WORDS))
    with pytest.raises(ValueError, match="offsets"):
        spelt(*WRONG, return_offsets_mapping=True)
    encoded = spelt(WRONG[0])
    for one in encoded, pickle.loads(pickle.dumps(encoded)), copy.deepcopy(encoded):
        assert one.word_ids() == [None, 0, 1, 2, None]
        for name in "token_to_chars", "word_to_chars", "char_to_token", "char_to_word":
            with pytest.raises(ValueError, match="offsets"):
                getattr(one, name)(2)
        with pytest.raises(ValueError, match="offsets"):
            print(one[0].offsets)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_vocabularys_whole_words_are_found_in_order(name):
    words = Lexicon(
        tokenizer_of(transformers.AutoTokenizer.from_pretrained(name)).whole_words()
    ).words
    assert words.index("the") < words.index("film") < words.index("terrible")
    assert "ically" not in words
