"""Reading a folder as a classifier or an embedder, straight from its files wherever it can be."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from imkern.files import reading
from imkern.folders.folder import ADAPTER_CONFIG, Folder, Source
from imkern.hf import record
from imkern.hf.checkpoint import read_checkpoint
from imkern.hf.families import UnfusableError
from imkern.hf.folders import (
    has_no_head,
    is_im_model,
    is_tagger,
    other_head,
    read_config,
)
from imkern.hf.sentence_folders import (
    EmbedderSettings,
    checked_modules,
    read_sentence_folder,
    saved_length,
)
from imkern.hf.spelling import load_tokenizer
from imkern.predict.classifier import Classifier
from imkern.predict.embedder import Embedder
from imkern.predict.shards import ALONE, Shard


def _checkpoint(folder: Folder, kind: str, device: torch.device) -> tuple[Any, Any]:
    checkpoint = read_checkpoint(folder, kind, device)
    return checkpoint, load_tokenizer(str(folder.path), record.stock_config(checkpoint.config))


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
            return Embedder(*_checkpoint(folder, "Model", device), settings, head, length)
    from sentence_transformers import SentenceTransformer

    from imkern.hf import patch
    from imkern.hf.saving import named

    checked_modules(folder)
    if is_im_model(folder):  # the library loads through the Auto classes
        patch.install(read_config(folder)[0].model_type)
    with reading(folder, "an embedder"):
        options = {"use_safetensors": True}
        whole: Any = SentenceTransformer(str(folder.path), device=str(device), model_kwargs=options)
    first, *after = whole.eval()
    modes = [modes] if isinstance(modes := after[0].pooling_mode, str) else modes
    saved = saved_length(vars(first)) or whole.max_seq_length
    settings = EmbedderSettings(
        saved, modes, whole.prompts, whole.default_prompt_name, whole.truncate_dim
    )
    return Embedder(
        named(first.auto_model, folder),
        whole.tokenizer,
        settings,
        torch.nn.Sequential(*after),
        length,
    )


def read_model(
    source: Source, device: torch.device, backend: str, length: int | None, *, modules: bool = False
) -> Classifier | Embedder:
    """An encoder with no head is an embedder. If it names no pooling, it takes the mean."""
    if has_no_head(folder := Folder.open(source)):
        return read_embedder(folder, device, length, modules=modules)
    return read_classifier(folder, device, backend, length, modules=modules)
