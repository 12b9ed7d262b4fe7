"""Tokenizers that correct spelling first, and that never load without doing so."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from imkern.errors import ImkernError
from imkern.on_transformers import hooks
from imkern.on_transformers.folders import read_config
from imkern.on_transformers.offsets import put_back
from imkern.on_transformers.variants import Variant, variant_of
from imkern.runtime.folders import tokenizer_guards as guards
from imkern.runtime.folders.folder import CONFIG as MODEL_CONFIG
from imkern.runtime.folders.folder import Folder
from imkern.runtime.folders.tokenizer_guards import CONFIG, KEY, SIDE, STANDALONE
from imkern.runtime.storage.files import reading
from imkern.runtime.text.decoder import Decoder
from imkern.runtime.text.spelling import NO_OFFSETS, Correction, Spelling, spelling_from


class _Correcting(Variant):
    imkern_spelling: Spelling
    imkern_unreadable: dict[str, bool]

    @property
    def _correction(self) -> Correction:
        return Correction(self.imkern_spelling, self._is_unknown, self.imkern_unreadable)

    def _is_unknown(self, word: str) -> bool:
        stock = super()._encode_plus([word], add_special_tokens=False, verbose=False)  # type: ignore[misc]
        return bool(stock["input_ids"][0] == [getattr(self, "unk_token_id", None)])

    def _corrected(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return (list if isinstance(given, list) else tuple)(map(self._corrected, given))
        return self._correction.read(given) if isinstance(given, str) else given

    def _encode_plus(self, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any) -> Any:
        origins = self._correction.origins if isinstance(self.imkern_spelling, Decoder) else None
        if kwargs.get("return_offsets_mapping") and not origins:
            raise ImkernError(NO_OFFSETS)
        texts = self._corrected(text), self._corrected(text_pair)
        encoded = super()._encode_plus(*texts, *args, **kwargs)  # type: ignore[misc]
        if not origins or texts != (text, text_pair):
            rows = _rows(text, text_pair, kwargs.get("is_split_into_words", False))
            put_back(encoded, rows, origins)
        return encoded

    def tokenize(self, text: str, *args: Any, **kwargs: Any) -> Any:
        return super().tokenize(self._corrected(text), *args, **kwargs)  # type: ignore[misc]

    def _save_pretrained(self, save_directory: str, file_names: Any, **kwargs: Any) -> Any:
        path = next(Path(name) for name in file_names if str(name).endswith(CONFIG))
        config = json.loads(path.read_bytes()) | {KEY: self.imkern_spelling.record()}
        config[SIDE] = getattr(self, SIDE) + guards.REFUSAL
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        names = super()._save_pretrained(save_directory, file_names, **kwargs)  # type: ignore[misc]
        for name in names:
            if str(name).endswith(STANDALONE):
                _guard(Path(name))
        return names


def _rows(text: Any, text_pair: Any, is_split: bool) -> list[Any]:
    """The one or two parts of each row of a call, as transformers tells them apart."""

    def is_part(given: Any) -> bool:
        return isinstance(given[0] if is_split and given else given, str)

    if is_part(text):
        return [(text, text_pair)]
    if text_pair is not None:
        return [*zip(text, text_pair, strict=True)]
    return [(row,) if is_part(row) else row for row in text]


def _guard(path: Path) -> None:
    fields = guards.guarded(json.loads(path.read_bytes()))
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _unguarded(path: str | Path, folder: Path) -> str:
    fields = guards.unguarded(json.loads(Path(path).read_bytes()))
    (folder / STANDALONE).write_text(json.dumps(fields))
    return str(folder / STANDALONE)


def spelling_of(tokenizer: Any) -> Spelling | None:
    return tokenizer.imkern_spelling if isinstance(tokenizer, _Correcting) else None


def without_spelling(tokenizer: Any) -> Any:
    """Returns a copy of the tokenizer that corrects nothing."""
    other = copy.deepcopy(tokenizer)
    other.__class__ = getattr(type(other), "stock_class", type(other))
    for name in _Correcting.__annotations__:
        vars(other).pop(name, None)
    return other


def with_spelling(tokenizer: Any, spelling: Spelling) -> Any:
    """Returns a copy of the tokenizer that corrects in this way, and in no earlier one."""
    other = without_spelling(tokenizer)
    other.__class__ = variant_of(_Correcting, type(other))
    vars(other).update(imkern_spelling=spelling, imkern_unreadable={})
    return other


def _load(load: hooks.Call, kind: type, files: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    path = files.get("tokenizer_config_file")
    config = json.loads(Path(path).read_bytes()) if path else {}
    if KEY not in config:
        return load(kind, files, *args, **kwargs)
    spelling = spelling_from(config[KEY], f"The spelling in {path}")
    kwargs.setdefault(SIDE, guards.padding_side(config))
    with tempfile.TemporaryDirectory() as folder:
        if standalone := files.get("tokenizer_file"):
            files = files | {"tokenizer_file": _unguarded(standalone, Path(folder))}
        tokenizer = load(kind, files, *args, **kwargs)
    del tokenizer.init_kwargs[KEY]
    return with_spelling(tokenizer, spelling)


def install() -> None:
    hooks.wrap(PreTrainedTokenizerBase, "_from_pretrained", _load)


def load_tokenizer(folder: Folder, config: PreTrainedConfig | None = None) -> Any:
    """Loads a tokenizer with any spelling correction that it has, and hooks nothing.

    `config` is the model's stock one. By default it is read from the folder, if that has one.
    """
    if config is None and folder.file(MODEL_CONFIG):
        config = read_config(folder)[0]
    with reading(folder, "a tokenizer"):
        tokenizer = _load_tokenizer(folder, config)
    tokenizer.name_or_path = folder.name
    return tokenizer


def _load_tokenizer(folder: Folder, config: PreTrainedConfig | None) -> Any:
    saved, standalone = folder.json(CONFIG) or {}, folder.file(STANDALONE)
    if KEY not in saved:
        tokenizer = AutoTokenizer.from_pretrained(folder.path, config=config)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # as transformers makes of no files
            raise ImkernError(
                f"{folder} has no tokenizer. Save one there with its save_pretrained."
            )
        return tokenizer
    spelling = spelling_from(saved.pop(KEY), f"The spelling in {folder}")
    saved[SIDE] = guards.padding_side(saved)
    with tempfile.TemporaryDirectory() as stock:  # for the files as they were before the guards
        Path(stock, CONFIG).write_text(json.dumps(saved))
        if standalone:
            _unguarded(standalone, Path(stock))
            tokenizer = AutoTokenizer.from_pretrained(stock, config=config)
        else:  # a tokenizer in Python, whose own files have no guard
            tokenizer = AutoTokenizer.from_pretrained(
                folder.path, config=config, padding_side=saved[SIDE]
            )
            tokenizer.init_kwargs.pop(KEY, None)
    return with_spelling(tokenizer, spelling)
