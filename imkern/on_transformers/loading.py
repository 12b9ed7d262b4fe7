"""Loading a folder as transformers' modules, for the commands that need those."""

from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedModel,
)

from imkern.errors import ImkernError
from imkern.on_transformers import patch, record
from imkern.on_transformers.folders import read_config
from imkern.on_transformers.pretrained import lacking, load_pretrained, loading, named
from imkern.on_transformers.saving import base_of, from_pretrained
from imkern.on_transformers.spelling import load_tokenizer
from imkern.runtime import backends
from imkern.runtime.folders.families import IM_PREFIX, SERVED
from imkern.runtime.folders.folder import ADAPTER_CONFIG, Folder, Source
from imkern.runtime.folders.kinds import is_im_model, is_tagger, other_head
from imkern.runtime.folders.sentences import EmbedderSettings, checked_modules, saved_length
from imkern.runtime.folders.weights import refuse_unread, refuse_untrained, weight_files
from imkern.runtime.solvers.config import IMConfig


def _placed(model: Any, device: backends.Device) -> Any:
    # Copied, since weights mapped from the file would be paged in during the first call.
    for weight in model.parameters():
        weight.data = weight.data.to(device, copy=True)
    return model.to(device)


def load_encoder(
    folder: Folder, dtype: torch.dtype, device: backends.Device
) -> tuple[PreTrainedModel, Any, IMConfig | None]:
    """The stock encoder without its head, its tokenizer, and any IM settings saved with it."""
    config, settings = read_config(folder)
    with loading(folder):
        model, _ = load_pretrained(AutoModel, folder, config=config, dtype=dtype)
    return _placed(model, device), load_tokenizer(folder), settings


def _refuse_head(folder: Folder, head: str | None) -> None:
    """Another head's weights may fit a classifier, which then loads and answers nonsense."""
    if head:
        raise ImkernError(
            f"{folder} was saved with the head of {head}, and imkern needs one that classifies "
            "texts or tokens. Choose such a model, or run `imkern train` first."
        )


def load_classifier(
    source: Source, device: backends.Device, backend: str = "auto"
) -> tuple[PreTrainedModel, Any]:
    """A trained classifier or tagger of any family, in its saved dtype, and its tokenizer."""
    backends.check_name(backend)
    adapter = (folder := Folder.open(source)).json(ADAPTER_CONFIG)
    with loading(folder):
        if adapter is not None or is_im_model(folder):
            fused = backend if is_im_model(folder) else "auto"
            model, report = from_pretrained(folder, fused, output_loading_info=True)
            model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
        else:
            config = read_config(folder)[0]
            auto: Any = AutoModelForSequenceClassification
            if is_tagger(config.architectures or ()):
                auto = AutoModelForTokenClassification
            model, report = load_pretrained(
                auto, folder, config=config, ignore_mismatched_sizes=True
            )
    kind = type(model).__name__
    if task := (adapter or {}).get("task_type"):  # it brings a head of its own
        _refuse_head(folder, None if task == "SEQ_CLS" else f"a {task} adapter")
    else:
        _refuse_head(folder, other_head(model.config.architectures or (), is_tagger([kind])))
    if lacking(report) or not kind.endswith(("SequenceClassification", "TokenClassification")):
        refuse_untrained(folder, lacking(report))
    if not task and model.config.model_type.removeprefix(IM_PREFIX) in SERVED:
        refuse_unread(folder, report["unexpected_keys"], model.base_model_prefix, None)
    tokenizer = load_tokenizer(folder, record.stock_config(model.config))
    return _placed(named(model, folder), device), tokenizer


def load_embedder(
    folder: Folder, device: backends.Device
) -> tuple[PreTrainedModel, Any, EmbedderSettings, nn.Sequential]:
    """By sentence-transformers: the encoder, its tokenizer, its settings and the later modules."""
    from sentence_transformers import SentenceTransformer

    modules = checked_modules(folder)
    encoder = folder.inside(modules[0]["path"] if modules else "")
    if (adapter := encoder.json(ADAPTER_CONFIG)) is not None:
        encoder = base_of(encoder, adapter, {})
    config, connections = read_config(encoder)
    weight_files(encoder)
    if connections or is_im_model(folder):  # the library loads through the Auto classes
        patch.install(config.model_type)
    with loading(folder, "an embedder"):
        options = {"use_safetensors": True}
        whole: Any = SentenceTransformer(str(folder.path), device=str(device), model_kwargs=options)
        first, *after = whole.eval()
        # The library keeps no report of its loading, so a copy is checked. It is only mapped.
        load_pretrained(type(first.auto_model), encoder, config=config)
    modes = [modes] if isinstance(modes := after[0].pooling_mode, str) else modes
    settings = EmbedderSettings(
        saved_length(vars(first)) or whole.max_seq_length,
        modes,
        whole.prompts,
        whole.default_prompt_name,
        whole.truncate_dim,
        first.do_lower_case,
    )
    return named(first.auto_model, folder), whole.tokenizer, settings, nn.Sequential(*after)
