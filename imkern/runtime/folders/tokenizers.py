"""A folder's tokenizer, with the tokens that transformers would give, and mostly without it."""

import json
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import AddedToken, models

from imkern.errors import ImkernError
from imkern.runtime.folders.families import IM_PREFIX
from imkern.runtime.folders.folder import CONFIG as MODEL_CONFIG
from imkern.runtime.folders.folder import Folder
from imkern.runtime.folders.tokenizer_classes import (
    AS_SAVED,
    CLASSES,
    DEFAULT_CLASSES,
    TokenizerClass,
    byte_level,
    id_of,
    word_piece,
)
from imkern.runtime.folders.tokenizer_guards import CONFIG, KEY, STANDALONE, unguarded
from imkern.runtime.storage.files import reading
from imkern.runtime.text.fast_tokenizer import FastTokenizer
from imkern.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from imkern.runtime.text.spelling import Spelling

# In the order in which those that a vocabulary lacks get their ids.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_EXTRA, _OLD_EXTRA = "extra_special_tokens", "additional_special_tokens"
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
# Settings that only transformers follows, as are special tokens in other roles.
_UNFOLLOWED = {"auto_map", "init_inputs", "fast_tokenizer_files", "fix_mistral_regex", "vocab"}
_UNFOLLOWED |= {"merges", "post_processor", "model_specific_special_tokens"}
_UNLIMITED = int(1e30)  # as transformers has it


def read_tokenizer(folder: Folder, lower_case: bool = False) -> Tokenizer:
    """`lower_case` is sentence-transformers' `do_lower_case`."""
    with reading(folder, "a tokenizer"):
        settings = _settings(folder)
        kind = _class_of(folder, settings)
        built = _built(folder, kind, settings) if kind else None
    if built:
        return built.lower_cased() if lower_case else built
    asked: Tokenizer = import_module("imkern.on_transformers.tokenizer").read_with_transformers(
        folder, lower_case
    )
    return asked


def _settings(folder: Folder) -> dict[str, Any]:
    settings: dict[str, Any] = folder.json(CONFIG) or {}
    if _OLD_EXTRA in settings and not settings.get(_EXTRA):
        settings[_EXTRA] = settings.pop(_OLD_EXTRA)
    if "added_tokens_decoder" in settings:
        return settings
    return settings | {**(folder.json("special_tokens_map.json") or {})}


def _class_of(folder: Folder, settings: Mapping[str, Any]) -> TokenizerClass | None:
    """None where only transformers knows what it would build."""
    config = folder.json(MODEL_CONFIG) or {}
    usual = DEFAULT_CLASSES.get(str(config.get("model_type")).removeprefix(IM_PREFIX), "")
    if (config and not usual) or any(map(_is_unfollowed, settings.items())):
        return None
    if CLASSES.get(usual) is AS_SAVED:  # whichever class the folder names
        return AS_SAVED
    name = settings.get("tokenizer_class") or config.get("tokenizer_class") or usual
    return CLASSES.get(name.removesuffix("Fast"))


def _is_unfollowed(setting: tuple[str, Any]) -> bool:
    key, value = setting
    if key.endswith("_token"):
        return key not in _ROLES and isinstance(value, str | dict)
    return bool(value) and (key in _UNFOLLOWED or (key == _EXTRA and isinstance(value, dict)))


def _built(folder: Folder, kind: TokenizerClass, given: dict[str, Any]) -> FastTokenizer | None:
    """None if the folder has its vocabulary only in a form that transformers must convert."""
    settings = {**kind.special, **given}
    names = {role: _text(settings[role]) for role in _ROLES if settings.get(role)}
    if kind.build is None:
        if not (backend := _as_saved(folder, KEY in settings)):
            return None
        added = backend.get_added_tokens_decoder()
        side = (backend.truncation or {}).get("direction")
        if backend.padding:
            settings.setdefault("pad_token", backend.padding["pad_token"])
        backend.no_truncation()
        backend.no_padding()
    else:
        if not (saved := _saved(folder, kind)):
            return None
        backend = kind.build(saved, settings | names)
        added = {token["id"]: _token(token) for token in saved.get("added_tokens", ())}
        side = (saved.get("truncation") or {}).get("direction")
    special = _add_tokens(backend, folder, kind, settings, added)
    if kind.finish:
        backend.post_processor = kind.finish(backend, settings | names)
    side = settings.get("truncation_side", (side or "right").lower())
    if side not in ("left", "right"):
        raise ImkernError(f"{folder} has truncation_side={side!r}. It must be left or right.")
    inputs = settings.get("model_input_names", ["token_type_ids"] * kind.typed)
    return FastTokenizer(
        backend=backend,
        side=side,
        max_length=int(settings.get("model_max_length", settings.get("max_len")) or _UNLIMITED),
        typed="token_type_ids" in inputs,
        unknown_id=backend.token_to_id(names["unk_token"]) if "unk_token" in names else None,
        special_ids=frozenset(id_of(backend, token) for token in special),
        spelling=_spelling(folder, settings[KEY]) if KEY in settings else None,
        splits_special=settings.get("split_special_tokens", False),
        tidies=settings.get("clean_up_tokenization_spaces", False),
    )


def _as_saved(folder: Folder, is_guarded: bool) -> tokenizers.Tokenizer | None:
    if not (path := folder.file(STANDALONE)):
        return None
    if is_guarded:
        return tokenizers.Tokenizer.from_str(json.dumps(unguarded(folder.json(STANDALONE))))
    return tokenizers.Tokenizer.from_file(str(path))


def _saved(folder: Folder, kind: TokenizerClass) -> dict[str, Any] | None:
    """tokenizer.json, or the same fields from the files of an earlier time."""
    if fields := folder.json(STANDALONE):
        return unguarded(fields)
    if kind.build is word_piece and (words := folder.file("vocab.txt")):
        return {"model": {"vocab": models.WordPiece.read_file(str(words))}}
    if kind.build is byte_level and (words := folder.file("vocab.json")):
        vocabulary, merges = models.BPE.read_file(str(words), str(folder.file("merges.txt")))
        return {"model": {"vocab": vocabulary, "merges": merges}}
    return None


def _add_tokens(
    backend: tokenizers.Tokenizer,
    folder: Folder,
    kind: TokenizerClass,
    settings: Mapping[str, Any],
    saved: dict[int, AddedToken],
) -> list[str]:
    """Adds those that the files list, and then any other special one. Returns the special ones."""
    named = {role: settings[role] for role in _ROLES if settings.get(role)}
    if kind.strips_mask and isinstance(mask := named.get("mask_token"), str):
        named["mask_token"] = {"content": mask, "lstrip": True}
    names, extra = {*map(_text, named.values())}, settings.get(_EXTRA)
    if "added_tokens_decoder" in settings:
        listed = {int(i): _token(token) for i, token in settings["added_tokens_decoder"].items()}
    else:
        oldest = (folder.json("added_tokens.json") or {}).items()
        marked = names.union(map(_text, extra or ()))
        listed = {i: AddedToken(text, special=text in marked) for text, i in oldest} | saved
    present = {*map(repr, backend.get_added_tokens_decoder().values())}
    tokens = [token for _, token in sorted(listed.items()) if repr(token) not in present]
    for token in tokens:
        token.special |= token.content in names
    backend.add_tokens(tokens)
    others = extra if isinstance(extra, list) else settings.get(_OLD_EXTRA) or ()
    special = [*named.values(), *others]
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens(
        [_token(token, special=True) for token in special if _text(token) not in known]
    )
    return [*map(_text, special)]


def _text(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _token(token: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    own = {} if isinstance(token, str) else {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(_text(token), **own | flags)


def _spelling(folder: Folder, record: object) -> "Spelling":
    from imkern.runtime.text.spelling import spelling_from  # slow, and most models do without

    spelling = spelling_from(record, f"The spelling in {folder}")
    spelling.correct("")  # loads the compiled decoder, so that no later call imports or builds
    return spelling
