"""Reading a folder as a classifier or an embedder, straight from its files wherever it can be."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from imkern.errors import ImkernError
from imkern.runtime.certificates.stored import published
from imkern.runtime.engine.spec import Normalize
from imkern.runtime.folders.checkpoint import read_checkpoint
from imkern.runtime.folders.config import read_config
from imkern.runtime.folders.families import UnfusableError, position_limit
from imkern.runtime.folders.folder import ADAPTER_CONFIG, Folder, Source
from imkern.runtime.folders.kinds import has_no_head, is_tagger, other_head
from imkern.runtime.folders.sentences import EmbedderSettings, read_sentence_folder, saved_length
from imkern.runtime.folders.tokenizers import read_tokenizer
from imkern.runtime.predict.classifier import AnyClassifier, Classifier
from imkern.runtime.predict.encoder import Encoder
from imkern.runtime.predict.runner import SavedRunner
from imkern.runtime.predict.saved import (
    CROSS_ENCODER,
    classifier_encoder,
    cross_encoder_settings,
    head_of,
    length_limit,
)
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.storage.files import reading
from imkern.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from imkern.on_transformers.live import LiveClassifier, LiveModel

LabelMap = Mapping[Any, Any] | None


def _within_positions(saved: int | None, model: Any) -> int | None:
    return saved and min(saved, position_limit(model))


def _follow_cross_encoder(folder: Folder, model: Any) -> int | None:
    """Puts a CrossEncoder's settings into the config, which a repair keeps. Returns its length."""
    whole = folder.json("config_sentence_transformers.json") or {}
    if whole.get("model_type") != "CrossEncoder":
        return None
    first = folder.json("sentence_bert_config.json") or {}
    if first.get("do_lower_case"):
        raise ImkernError(
            f"{folder} is a CrossEncoder with do_lower_case, which imkern cannot follow. Remove "
            "that from its sentence_bert_config.json, and give it texts in lower case."
        )
    names = "activation_fn", "prompts", "default_prompt_name"
    saved = {name: whole[name] for name in names if whole.get(name)}
    setattr(model.config, CROSS_ENCODER, {**cross_encoder_settings(model.config), **saved})
    return _within_positions(saved_length(first) or first.get("max_seq_length"), model)


def _as_certified(folder: Folder, classifier: AnyClassifier, length: int | None) -> AnyClassifier:
    """A repaired model reads its texts as it did when it was certified, but for a chosen length."""
    if (certificate := published(folder)) is None:
        return classifier
    encoder = classifier.encoder
    length = length_limit(classifier.model, encoder.tokenizer, length or certificate["max_length"])
    return classifier.changed(encoder=replace(encoder, max_length=length, certified=True))


def read_live_classifier(
    source: Source,
    device: str,
    backend: str = "auto",
    length: int | None = None,
    label_map: LabelMap = None,
) -> "LiveClassifier":
    """Reads a classifier of any family as transformers' modules."""
    from imkern.on_transformers.live import LiveClassifier
    from imkern.on_transformers.loading import load_classifier

    model, tokenizer = load_classifier(folder := Folder.open(source), device, backend)
    saved = _follow_cross_encoder(folder, model)
    classifier = LiveClassifier(model, tokenizer, saved if length is None else length, label_map)
    return _as_certified(folder, classifier, length)


def read_classifier(
    source: Source,
    device: str,
    backend: str = "auto",
    length: int | None = None,
    label_map: LabelMap = None,
) -> Classifier:
    """transformers builds it only if no family covers it."""
    if not (folder := Folder.open(source)).file(ADAPTER_CONFIG):
        classes = read_config(folder)[0].architectures or ()
        kind = "ForTokenClassification" if is_tagger(classes) else "ForSequenceClassification"
        with suppress(UnfusableError):  # transformers then says what is wrong, or runs it
            if not other_head(classes, is_tagger(classes)):
                model = read_checkpoint(folder, kind, device)
                saved = _follow_cross_encoder(folder, model)
                chosen = saved if length is None else length
                encoder = classifier_encoder(model, read_tokenizer(folder), chosen)
                head = head_of(kind, model.config, label_map)
                return _as_certified(folder, Classifier(encoder, SavedRunner(model), head), length)
    return read_live_classifier(folder, device, backend, length, label_map)


def _embedder_encoder(
    model: Any, tokenizer: Tokenizer, settings: EmbedderSettings, length: int | None
) -> Encoder:
    chosen = _within_positions(settings.max_length, model) if length is None else length
    length = length_limit(model, tokenizer, chosen)
    return Encoder(tokenizer, length, tokenizer.side, settings.prompts, settings.default_prompt)


def read_live_embedder(folder: Folder, device: str, length: int | None = None) -> "LiveModel":
    """Reads an embedder as the modules of sentence-transformers."""
    from imkern.on_transformers.live import LiveModel, ModuleRunner
    from imkern.on_transformers.loading import load_embedder
    from imkern.on_transformers.tokenizer import tokenizer_of

    model, tokenizer, settings, after = load_embedder(folder, device)
    if normalizes := type(after[-1]).__name__ == Normalize.__name__:
        del after[-1]
    embedder = LiveModel(
        _embedder_encoder(model, tokenizer_of(tokenizer), settings, length),
        ModuleRunner(model, after),
        Vectors(settings.pooling, normalizes, settings.kept_width),
    )
    embedder.tokenizer = tokenizer
    return embedder


def _read_embedder(folder: Folder, device: str, length: int | None) -> TextModel:
    """The library builds it only if the engine lacks a part. A last `Normalize` is the head's."""
    with suppress(UnfusableError):
        with reading(folder, "an embedder"):
            settings, head = read_sentence_folder(folder)
        normalizes = bool(head.steps) and isinstance(head.steps[-1], Normalize)
        head = head._replace(steps=head.steps[: len(head.steps) - normalizes])
        model = read_checkpoint(folder, "Model", device)
        return TextModel(
            _embedder_encoder(model, read_tokenizer(folder, settings.lower_case), settings, length),
            SavedRunner(model, head),
            Vectors(settings.pooling, normalizes, settings.kept_width),
        )
    return read_live_embedder(folder, device, length)


def read_model(
    source: Source,
    device: str,
    backend: str = "auto",
    length: int | None = None,
    label_map: LabelMap = None,
) -> TextModel:
    """An encoder with no head is an embedder. If it names no pooling, it takes the mean."""
    if has_no_head(folder := Folder.open(source)):
        return _read_embedder(folder, device, length)
    return read_classifier(folder, device, backend, length, label_map)
