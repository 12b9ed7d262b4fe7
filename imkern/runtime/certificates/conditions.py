"""All that decides an answer besides the weights, the length and the precision.

Certificates hold what this computes, so a change of it needs a new format.
"""

import json
import re
from collections.abc import Iterator
from typing import Protocol

from imkern.runtime.folders import record
from imkern.runtime.folders.config import Fields, completed
from imkern.runtime.folders.defaults import DEFAULTS
from imkern.runtime.folders.families import IM_PREFIX
from imkern.runtime.predict import flag
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.storage import checksums
from imkern.runtime.text.tokenizer import Tokenizer

_PROBE = "The CAFÉ's 2,048 naïve e-mails:\tＡＢ ﬁne\N{ZERO WIDTH SPACE} 你好 Ελλάς Ёж 👍 [x]  ok?!"
_WORDS = 2000  # of the vocabulary, which are joined in pairs to show how words are split
# Keys of a config that decide no answer, or that another of the conditions covers.
_INERT = re.compile(
    "dropout|init|cache|name|path|task|label|version|dtype|model_type|architectures|problem_type"
    "|output_(attentions|hidden_states)|return_dict|chunk_size_feed_forward|is_encoder_decoder"
    "|^(imkern|thresholds|sentence_transformers|auto_map|_)"
)
_NAMES = {
    "tokenizer": "The tokenizer is not the one that was certified.",
    "spelling": "The spelling correction is not the one that was certified.",
    "side": "Texts are cut on the {now}, and the certificate is for the {then}.",
    "thresholds": "The thresholds are {now}, and the certificate is for {then}.",
    "labels": "The model's labels are not the certificate's.",
}


def _tokenizer(tokenizer: Tokenizer) -> str:
    """By what it does, since the same tokenizer is saved in other ways by other versions."""
    vocabulary = tokenizer.vocabulary()
    plain = sorted(word for word in vocabulary if word.isascii() and word.isalpha())
    words = plain[:: len(plain) // _WORDS + 1]
    joined = " ".join(map(str.__add__, words, reversed(words)))
    texts = (_PROBE,), (joined,), (_PROBE, "a b")
    ids, types = zip(*(text.tokens for text in tokenizer.uncorrected().whole(texts)), strict=True)
    return checksums.of_json([vocabulary, ids, types if tokenizer.typed else None])


class _Config(Protocol):
    """Ours, or one of transformers."""

    model_type: str

    def to_dict(self) -> Fields: ...


def _flattened(fields: Fields, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _settings(config: _Config) -> Fields:
    """A known family has all the keys of its `DEFAULTS`, under any version of transformers."""
    name, fields = config.model_type.removeprefix(IM_PREFIX), config.to_dict()
    fields = json.loads(json.dumps(fields | record.activations_in(fields), default=str))
    fields = completed(fields | {"model_type": name})
    if name != "albert":  # the weights show any other's depth, and a live config may lag behind it
        fields.pop("num_hidden_layers", None)
    entries = fields.items() if name in DEFAULTS else _flattened(fields)
    given = {key: value for key, value in entries if value is not None and not _INERT.search(key)}
    return {key: None for key, default in DEFAULTS.get(name, {}).items() if default is None} | given


def conditions_of(classifier: Classifier) -> Fields:
    encoder, config = classifier.encoder, classifier.model.config
    spelling = encoder.tokenizer.spelling
    flagged = {flag.KEY: getattr(config, flag.KEY)} if hasattr(config, flag.KEY) else {}
    return {
        "tokenizer": _tokenizer(encoder.tokenizer),
        "spelling": spelling and checksums.of_json(spelling.record()),
        "side": encoder.side,
        "prompt": encoder.prompt,
        "thresholds": dict(getattr(config, "thresholds", None) or {}) | flagged,
        "labels": checksums.of_json([*classifier.classes.names]),
        "config": _settings(config),
    }


def unrecorded(then: Fields, config: _Config) -> list[str]:
    """The settings that may decide an answer, and that only the certificate or the config has.

    Format 3 has no lists or dicts. An unknown family's keys come and go with transformers.
    """
    old, new = then["config"], _settings(config)
    deciding = DEFAULTS.get(config.model_type.removeprefix(IM_PREFIX), old | new)
    lone = (old.keys() ^ new.keys()) & deciding.keys()
    return sorted(key for key in lone if (old | new)[key] and not _INERT.search(key))


def is_sound(conditions: Fields) -> bool:
    return bool(conditions.keys() >= _NAMES.keys() and isinstance(conditions["config"], dict))


def differences(then: Fields, now: Fields) -> Iterator[str]:
    """It compares the settings that both have. `unrecorded` names the others."""
    for name, words in _NAMES.items():
        if then[name] != now[name]:
            yield words.format(then=then[name], now=now[name])
    if then.get("prompt", "") != now["prompt"]:  # which format 3 lacks, and never added
        yield "The default prompt is not the one that was certified."
    for key in sorted(then["config"].keys() & now["config"].keys()):
        old, new = then["config"][key], now["config"][key]
        if old != new and (old or new):  # a setting that is off may also be left out
            yield f"The config has {key}={new!r}, and the certificate is for {old!r}."
