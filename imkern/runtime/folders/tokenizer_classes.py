"""How transformers' classes for the known families build their tokenizers.

Each takes the vocabulary from the folder's files, and its other steps from tokenizer_config.json.
"""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

Settings = Mapping[str, Any]  # tokenizer_config.json, with each special token as its text
Saved = Mapping[str, Any]  # tokenizer.json


def word_piece(saved: Saved, settings: Settings) -> Tokenizer:
    backend = Tokenizer(models.WordPiece(saved["model"]["vocab"], unk_token=settings["unk_token"]))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend


def byte_level(saved: Saved, settings: Settings) -> Tokenizer:
    model = saved["model"]
    merges = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    backend = Tokenizer(models.BPE(model["vocab"], [(first, second) for first, second in merges]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    return backend


def _unigram(
    saved: Saved,
    unknown_id: int,
    steps: list[normalizers.Normalizer],
    splits: list[pre_tokenizers.PreTokenizer],
    scheme: str,
) -> Tokenizer:
    backend = Tokenizer(models.Unigram([*map(tuple, saved["model"]["vocab"])], unknown_id))
    backend.normalizer = normalizers.Sequence(steps)
    spaces = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, spaces])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


def _character_map(saved: Saved) -> list[normalizers.Normalizer]:
    """SentencePiece's own normalizer, if the file has one."""
    normalizer = saved.get("normalizer") or {}
    maps = (
        step.get("precompiled_charsmap") for step in normalizer.get("normalizers", [normalizer])
    )
    first = next(filter(None, maps), None)
    return [normalizers.Precompiled(base64.b64decode(first))] if first else []


def _split_at_spaces(
    saved: Saved, settings: Settings, unknown_id: int, steps: list[normalizers.Normalizer]
) -> Tokenizer:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    splits: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.WhitespaceSplit()]
    return _unigram(saved, unknown_id, steps + _character_map(saved), splits, scheme)


def _xlm_roberta(saved: Saved, settings: Settings) -> Tokenizer:
    return _split_at_spaces(saved, settings, 3, [])


def _camembert(saved: Saved, settings: Settings) -> Tokenizer:
    pieces = enumerate(saved["model"]["vocab"])
    unknown_id = next((i for i, (piece, _) in pieces if piece == settings["unk_token"]), 0)
    return _split_at_spaces(saved, settings, unknown_id, [])


def _albert(saved: Saved, settings: Settings) -> Tokenizer:
    steps: list[normalizers.Normalizer] = [normalizers.Replace(mark * 2, '"') for mark in "`'"]
    if not settings.get("keep_accents"):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if settings.get("do_lower_case", True):
        steps.append(normalizers.Lowercase())
    backend = _split_at_spaces(saved, settings, 1, steps)
    # Alone among these classes, it keeps the saved template.
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    rest = json.dumps({"model": empty, "post_processor": saved.get("post_processor")})
    backend.post_processor = Tokenizer.from_str(rest).post_processor
    return backend


def _deberta_v2(saved: Saved, settings: Settings) -> Tokenizer:
    pieces, unknown = saved["model"]["vocab"], [settings["unk_token"], 0]
    unknown_id = pieces.index(unknown) if unknown in pieces else settings.get("unk_id", 1)
    steps: list[normalizers.Normalizer] = []
    if settings.get("do_lower_case"):
        steps.append(normalizers.Lowercase())
    strip = normalizers.Strip(left=False)
    if character_map := _character_map(saved):
        steps += [*character_map, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    splits: list[pre_tokenizers.PreTokenizer] = []
    if settings.get("split_by_punct"):
        splits.append(pre_tokenizers.Punctuation())
    scheme = "always" if settings.get("add_prefix_space", True) else "first"
    return _unigram(saved, unknown_id, steps, splits, scheme)


def id_of(backend: Tokenizer, token: str) -> int:
    if (number := backend.token_to_id(token)) is None:
        raise ValueError(f"it has no special token {token!r}")
    return number


Finish = Callable[[Tokenizer, Settings], processors.PostProcessor]


def _template(pair: str, first: str = "cls_token", last: str = "sep_token") -> Finish:
    """`pair` is what follows a single text's template."""

    def finish(backend: Tokenizer, settings: Settings) -> processors.PostProcessor:
        start, end = settings[first], settings[last]
        special = [(token, id_of(backend, token)) for token in (start, end)]
        single = f"{start} $A {end}"
        return processors.TemplateProcessing(single, f"{single} {pair.format(end)}", special)

    return finish


def _roberta_template(backend: Tokenizer, settings: Settings) -> processors.PostProcessor:
    start, end = settings["cls_token"], settings["sep_token"]
    return processors.RobertaProcessing(
        (end, id_of(backend, end)),
        (start, id_of(backend, start)),
        settings.get("trim_offsets", True),
        settings.get("add_prefix_space", False),
    )


@dataclass(frozen=True)
class TokenizerClass:
    build: Callable[[Saved, Settings], Tokenizer] | None = None  # None takes the file as it is
    finish: Finish | None = None  # the template, made once the special tokens have their ids
    special: Mapping[str, Any] = field(default_factory=dict)  # the default special tokens
    typed: bool = False
    strips_mask: bool = False  # whether a mask token that no file describes takes spaces before it


def _special(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_SQUARE = _special(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_SQUARE_ENDS = _SQUARE | _special(bos="[CLS]", eos="[SEP]")
_ANGLED = _special(
    bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"
)
_UNUSED = {"additional_special_tokens": ["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"]}
_TYPED, _UNTYPED = "$B:1 {0}:1", "{0} $B {0}"
_BERT = TokenizerClass(word_piece, _template(_TYPED), _SQUARE, typed=True)
_XLM_ROBERTA = TokenizerClass(_xlm_roberta, _template(_UNTYPED, "bos_token", "eos_token"), _ANGLED)
AS_SAVED = TokenizerClass()

CLASSES = {
    "BertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "DistilBertTokenizer": replace(_BERT, typed=False),
    "MPNetTokenizer": TokenizerClass(
        word_piece, _roberta_template, _ANGLED | _special(unk="[UNK]"), strips_mask=True
    ),
    "RobertaTokenizer": TokenizerClass(byte_level, _roberta_template, _ANGLED),
    "DebertaTokenizer": TokenizerClass(byte_level, _template(_UNTYPED), _SQUARE_ENDS, typed=True),
    "XLMRobertaTokenizer": _XLM_ROBERTA,
    "CamembertTokenizer": replace(
        _XLM_ROBERTA, build=_camembert, special=_ANGLED | _UNUSED, strips_mask=True
    ),
    "DebertaV2Tokenizer": TokenizerClass(_deberta_v2, _template(_TYPED), _SQUARE_ENDS, typed=True),
    "AlbertTokenizer": TokenizerClass(
        _albert, None, _SQUARE_ENDS | _special(unk="<unk>", pad="<pad>")
    ),
    "PreTrainedTokenizer": AS_SAVED,
    "TokenizersBackend": AS_SAVED,
}
"""By `tokenizer_class`, without the ending "Fast"."""

DEFAULT_CLASSES = {
    **dict.fromkeys(("bert", "distilbert", "electra", "nomic_bert"), "BertTokenizer"),
    **dict.fromkeys(("xlm-roberta", "gte", "jina_embeddings_v3"), "XLMRobertaTokenizer"),
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "deberta": "DebertaTokenizer",
    "camembert": "CamembertTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
    "albert": "AlbertTokenizer",
    "modernbert": "TokenizersBackend",
}
"""By `model_type`, for a folder that names no class."""
