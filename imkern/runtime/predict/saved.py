"""The encoder and the head that a model's config and its tokenizer describe."""

import math
from collections.abc import Mapping
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.data.labels import Classes
from imkern.runtime.folders.families import NO_LIMIT, position_limit
from imkern.runtime.predict import flag as flags
from imkern.runtime.predict.encoder import Encoder
from imkern.runtime.predict.flag import Flag
from imkern.runtime.predict.heads import Flagged, Labels, MultiLabel, Reranker, Thresholded
from imkern.runtime.predict.tagger import Tagger
from imkern.runtime.text.tokenizer import Tokenizer

CROSS_ENCODER = "sentence_transformers"
"""A config's entry for a CrossEncoder's `activation_fn`. imkern keeps its prompts there too."""
_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}
_UNNAMED_LENGTH = 2048  # for a model with no limit, whose tokenizer names none either


def length_limit(model: Any, tokenizer: Tokenizer, chosen: int | None) -> int:
    """By default, the least that the model and its tokenizer name."""
    limit, least = position_limit(model), tokenizer.added(pair=True) + 2
    if chosen is None:
        chosen = min(limit, tokenizer.max_length)
        chosen = _UNNAMED_LENGTH if chosen == NO_LIMIT else chosen
    if not isinstance(chosen, int) or not least <= chosen <= limit:
        raise ImkernError(
            f"max_length={chosen!r} is outside this model's range of {least} to {limit}."
        )
    return chosen


def classifier_encoder(model: Any, tokenizer: Tokenizer, max_length: int | None) -> Encoder:
    saved, length = cross_encoder_settings(model.config), length_limit(model, tokenizer, max_length)
    prompts = {name: prompt or "" for name, prompt in (saved.get("prompts") or {}).items()}
    return Encoder(tokenizer, length, tokenizer.side, prompts, saved.get("default_prompt_name"))


def classes_of(config: Any, label_map: Mapping[Any, Any] | None = None) -> Classes:
    return Classes([name for _, name in sorted((config.id2label or {}).items())], label_map)


def cross_encoder_settings(config: Any) -> Mapping[str, Any]:
    if not isinstance(settings := getattr(config, CROSS_ENCODER, None) or {}, Mapping):
        raise ImkernError(f"The config's {CROSS_ENCODER} is {settings!r:.60}, and not an object.")
    return settings


def _saved_activation(config: Any) -> str | None:
    older = getattr(config, "sbert_ce_default_activation_function", None)
    if (path := cross_encoder_settings(config).get("activation_fn", older)) is None:
        return None
    if not str(path).startswith("torch.") or (name := path.split(".")[-1]) not in _ACTIVATIONS:
        raise ImkernError(
            f"This CrossEncoder is saved with the activation {path!r:.80}. imkern has torch's "
            f"{', '.join(_ACTIVATIONS)}. Save it with one of those."
        )
    return _ACTIVATIONS[name]


def _log_odds(thresholds: object, classes: Classes) -> dict[str, float]:
    if not (
        isinstance(thresholds, Mapping)
        and thresholds.keys() <= set(classes.names)
        and all(isinstance(p, float) and 0 < p < 1 for p in thresholds.values())
    ):
        raise ImkernError(
            f"The model's config has thresholds={thresholds!r:.80}. It must map some of its "
            "labels to probabilities between 0 and 1."
        )
    return {name: math.log(p / (1 - p)) for name, p in thresholds.items()}


def _thresholded(classes: Classes, thresholds: Any, flag: Flag | None) -> Thresholded:
    odds = _log_odds(thresholds, classes)
    if flag and odds.keys() != {flag.label}:
        raise ImkernError(
            f"The model's config flags {flag.label!r:.60}, so its thresholds must have that label "
            f"alone, and they are {thresholds!r:.80}."
        )
    if len(odds) > 1 and not math.isclose(sum(thresholds.values()), 1):
        raise ImkernError(
            f"The model's config has thresholds={thresholds!r:.80}, by which a text could get "
            "both of its two labels or neither. Give a threshold for one of them."
        )
    label, threshold = next(iter(odds.items()))
    return Flagged(classes, flag, threshold) if flag else Thresholded(classes, label, threshold)


def head_of(kind: str, config: Any, label_map: Mapping[Any, Any] | None = None) -> Labels:
    """`kind` is the name of the model's class in transformers, or its end."""
    if not kind.endswith(("ForSequenceClassification", "ForTokenClassification")):
        raise ImkernError(
            f"A sequence or token classifier of transformers is needed, not a {kind}."
        )
    classes, problem = classes_of(config, label_map), config.problem_type
    if (thresholds := getattr(config, "thresholds", None)) is None:
        thresholds = {}
    tagger = kind.endswith("ForTokenClassification")
    if problem == "multi_label_classification" and not tagger:
        return MultiLabel(classes, _log_odds(thresholds, classes))
    record = getattr(config, flags.KEY, None)
    flag = None if record is None else Flag.from_record(record)
    if thresholds != {} and (tagger or (len(classes.names) != 2 and not flag)):
        raise ImkernError(
            "The model's config has thresholds, which imkern can use only in a multi-label model "
            "or a classifier of texts with two labels. Remove them from config.json."
        )
    if tagger:
        if len(classes.names) < 2:
            raise ImkernError("This tagger has one output. imkern needs two or more tags.")
        return Tagger(classes)
    activation = _saved_activation(config)
    if len(classes.names) == 1:
        return Reranker(classes, activation or ("none" if problem == "regression" else "sigmoid"))
    if problem == "regression":
        raise ImkernError("This model has a regression head with several outputs, and no classes.")
    head = _thresholded(classes, thresholds, flag) if flag or thresholds != {} else Labels(classes)
    if activation and activation != "none":  # which the library saves by default
        head.activation = activation
    return head
