"""Reading a folder as a classifier or an embedder, straight from its files wherever it can be."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from imkern.files import reading
from imkern.folders.checkpoint import read_checkpoint
from imkern.folders.folder import ADAPTER_CONFIG, Folder, Source
from imkern.folders.kinds import has_no_head, is_tagger, other_head
from imkern.folders.sentences import read_sentence_folder
from imkern.hf.families import UnfusableError
from imkern.hf.folders import read_config
from imkern.hf.spelling import load_tokenizer
from imkern.predict.classifier import Classifier
from imkern.predict.embedder import Embedder
from imkern.predict.shards import ALONE, Shard


def _checkpoint(folder: Folder, kind: str, device: torch.device) -> tuple[Any, Any]:
    checkpoint = read_checkpoint(folder, kind, device)
    return checkpoint, load_tokenizer(folder, read_config(folder)[0])


def read_classifier(
    source: Source,
    device: torch.device,
    backend: str = "auto",
    length: int | None = None,
    label_map: Mapping[Any, Any] | None = None,
    shard: Shard = ALONE,
    *,
    modules: bool = False,
) -> Classifier:
    """Reads a classifier. transformers builds it with `modules`, or if no family covers it."""
    folder = Folder.open(source)
    if not modules and not folder.file(ADAPTER_CONFIG):
        saved = read_config(folder)[0].architectures or ()
        kind = (
            "ForTokenClassification"
            if (tagger := is_tagger(saved))
            else "ForSequenceClassification"
        )
        with suppress(UnfusableError):  # transformers then says what is wrong, or runs it
            if not other_head(saved, tagger):
                return Classifier(*_checkpoint(folder, kind, device), length, label_map, shard)
    from imkern.hf.loading import load_classifier  # which imports transformers' models

    return Classifier(*load_classifier(folder, device, backend), length, label_map, shard)


def read_embedder(
    source: Source, device: torch.device, length: int | None = None, *, modules: bool = False
) -> Embedder:
    """Reads an embedder. The library builds it with `modules`, or if the engine lacks a part."""
    folder = Folder.open(source)
    if not modules:
        with suppress(UnfusableError):
            with reading(folder, "an embedder"):
                settings, head = read_sentence_folder(folder)
            if not settings.lower_case:
                return Embedder(*_checkpoint(folder, "Model", device), settings, head, length)
    from imkern.hf.loading import load_embedder

    return Embedder(*load_embedder(folder, device), length)


def read_model(
    source: Source, device: torch.device, backend: str, length: int | None, *, modules: bool = False
) -> Classifier | Embedder:
    """An encoder with no head is an embedder. If it names no pooling, it takes the mean."""
    if has_no_head(folder := Folder.open(source)):
        return read_embedder(folder, device, length, modules=modules)
    return read_classifier(folder, device, backend, length, modules=modules)
