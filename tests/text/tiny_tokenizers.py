"""A tiny tokenizer of each class that the known families use, and texts that are hard for them."""

import json
import random
import re
from functools import cache

import tokenizers
import transformers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "Regards, Anna Keller. The film was good, and the food wasn't bad at all!",
    "He said \"Berlin\" (not Paris) in 2024; café, naïve... O'Brien's e-mail?",
    "我 在 北京 工作 。 Ёж [x] <y> aaaa ....",
]
FRAGMENTS = [
    *" ".join(CORPUS).split(),
    *[" "] * 30,
    *("\n", "\t", "\r\n", "  ", "\xa0", "\u3000", "\u200b", "\ufeff", "\x00", "\xad", "▁", "\x85"),
    *("e\u0301", "İ", "ß", "Σ", "ﬁ", "Ａ", "😀", "🇩🇪", "हिन्दी", "``", "''", "'s", "12345", "."),
    *("[SEP]", "[MASK]", "<mask>", "</s>", "<s>", "[UNK]", "<unk>", "<pad>", "New York", "<e 1>"),
]
_SQUARE = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_ANGLED = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def hard_text(chooser, fragments):
    """Some fragments are repeated, which gives long words and long gaps."""
    chosen = chooser.choices(FRAGMENTS, k=fragments)
    return "".join(part * chooser.choice([1] * 40 + [3, 7, 150]) for part in chosen)


def hard_texts(count, longest=40):
    chooser = random.Random(0)
    return [
        "",
        *FRAGMENTS,
        *(hard_text(chooser, chooser.randint(1, longest)) for _ in range(count)),
    ]


def _word_piece(special):
    words = " ".join(CORPUS).split()
    letters = sorted({*"".join(words), *"".join(words).lower()})
    pieces = [*special, *letters, *(f"##{c}" for c in letters), *filter(str.isalpha, words), "##ll"]
    return {"vocab": {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}}


def _byte_level(special):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [*map(tuple, model["merges"])]}


def _unigram(special):
    chooser, text = random.Random(0), "▁" + " ".join(CORPUS).replace(" ", "▁")
    runs = {text[i : i + n] for n in (2, 3, 4) for i in range(len(text))}
    some = chooser.sample(sorted(run for run in runs if re.fullmatch("▁?[A-Za-z]+", run)), 120)
    pieces = dict.fromkeys([*sorted({*text, *text.lower()}), *some, "aa", ".."])
    return {"vocab": [(s, 0.0) for s in special] + [(p, -chooser.uniform(2, 9)) for p in pieces]}


def _modernbert(**options):
    """As the real one, it has runs of spaces among its added tokens."""
    backend = tokenizers.Tokenizer(models.BPE(**_byte_level(_SQUARE)))
    backend.normalizer, backend.decoder = normalizers.NFC(), tokenizers.decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
    )
    backend.add_tokens(["  ", "    "])
    special = {f"{token[1:-1].lower()}_token": token for token in _SQUARE}
    special["mask_token"] = AddedToken("[MASK]", lstrip=True, special=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options)


_CLASSES = {
    "bert": ("BertTokenizer", _word_piece, _SQUARE),
    "distilbert": ("DistilBertTokenizer", _word_piece, _SQUARE),
    "mpnet": ("MPNetTokenizer", _word_piece, [*_ANGLED, "[UNK]"]),
    "roberta": ("RobertaTokenizer", _byte_level, _ANGLED),
    "deberta": ("DebertaTokenizer", _byte_level, _SQUARE),
    "xlm-roberta": ("XLMRobertaTokenizer", _unigram, _ANGLED),
    "camembert": ("CamembertTokenizer", _unigram, ["<s>NOTUSED", *_ANGLED]),
    "deberta-v2": ("DebertaV2Tokenizer", _unigram, ["[PAD]", "[CLS]", "[SEP]", "[UNK]"]),
    "albert": ("AlbertTokenizer", _unigram, ["<pad>", "<unk>", *_SQUARE[2:]]),
}
KINDS = [*_CLASSES, "modernbert"]


@cache
def _vocabulary(kind):
    _, make, special = _CLASSES[kind]
    return make(special)


def tiny(kind, **options):
    if kind == "modernbert":
        return _modernbert(**options)
    return getattr(transformers, _CLASSES[kind][0])(**_vocabulary(kind), **options)


def tokens_by(theirs, texts, **options):
    """As pairs of ids and types."""
    encoded = theirs([text if len(text) > 1 else text[0] for text in texts], **options)
    types = encoded.get("token_type_ids") or [None] * len(texts)
    rows = zip(encoded["input_ids"], types, strict=True)
    return [(tuple(ids), kinds if kinds is None else tuple(kinds)) for ids, kinds in rows]


def assert_alike(ours, theirs, texts):
    rows = [(text,) for text in texts] + [*zip(texts[:20], texts[-20:], strict=True)]
    expected = theirs([row if len(row) > 1 else row[0] for row in rows], verbose=False).encodings
    found = ours.whole(rows)
    assert [pieces.tokens for pieces in found] == tokens_by(theirs, rows, verbose=False)
    assert ours.cut(rows, 10**6)[0] == [pieces.tokens for pieces in found]
    for pieces, encoding in zip(found, expected, strict=True):
        assert (pieces.names, pieces.special) == (encoding.tokens, encoding.special_tokens_mask)
        assert pieces.spans == encoding.offsets
        for skip in True, False:
            assert ours.decode(encoding.ids, skip) == theirs.decode(encoding.ids, skip)
    assert (ours.side, ours.max_length) == (theirs.truncation_side, theirs.model_max_length)
    assert (ours.unknown_id, ours.special_ids) == (theirs.unk_token_id, {*theirs.all_special_ids})
    assert (ours.vocabulary(), ours.size) == (theirs.get_vocab(), len(theirs))
    assert ours.added(pair=True) == theirs.num_special_tokens_to_add(pair=True)
