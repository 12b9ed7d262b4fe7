"""Loading a folder as transformers' modules, for the commands that need those."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from imkern.errors import ImkernError
from imkern.files import reading
from imkern.folders.folder import Folder, Source
from imkern.hf import record
from imkern.hf.folders import is_im_model, is_tagger, other_head, read_config
from imkern.hf.saving import from_pretrained, named
from imkern.hf.spelling import load_tokenizer
from imkern.kernels import backends
from imkern.solvers.config import IMConfig


@contextmanager
def _loading(folder: Folder) -> Iterator[None]:
    with reading(folder, "a model"):
        try:
            yield
        except SafetensorError as error:
            raise ImkernError(f"The weights of {folder} are damaged: {error}") from error


def _placed(model: Any, device: torch.device) -> Any:
    # Copied, since weights mapped from the file would be paged in during the first call.
    for weight in model.parameters():
        weight.data = weight.data.to(device, copy=True)
    return model.to(device)


def load_encoder(
    source: Source, dtype: torch.dtype, device: torch.device
) -> tuple[PreTrainedModel, Any, IMConfig | None]:
    """The stock encoder without its head, its tokenizer, and any IM settings saved with it."""
    config, settings = read_config(folder := Folder.open(source))
    tokenizer = load_tokenizer(str(folder.path), config)
    with _loading(folder):
        model = AutoModel.from_pretrained(
            folder.path, config=config, dtype=dtype, use_safetensors=True
        )
    return _placed(named(model, folder), device), tokenizer, settings


def _other_head(model: PreTrainedModel) -> str | None:
    """Another head's weights may fit a classifier, which then loads and answers nonsense."""
    for adapter in getattr(model, "peft_config", {}).values():  # it may bring a head of its own
        if (task := getattr(adapter.task_type, "value", adapter.task_type)) is not None:
            return None if task == "SEQ_CLS" else f"a {task} adapter"
    return other_head(model.config.architectures or (), is_tagger([type(model).__name__]))


def load_classifier(
    source: Source, device: torch.device, backend: str = "auto"
) -> tuple[PreTrainedModel, Any]:
    """A trained classifier or tagger of any family, in its saved dtype, and its tokenizer."""
    backends.check_name(backend)
    folder = Folder.open(source)
    with _loading(folder):
        if is_im_model(folder):
            model, missing = from_pretrained(folder, backend), []
            model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
        else:
            saved = PreTrainedConfig.get_config_dict(folder.path)[0].get("architectures") or ()
            auto: Any = AutoModelForSequenceClassification
            auto = AutoModelForTokenClassification if is_tagger(saved) else auto
            model, report = auto.from_pretrained(
                str(folder.path),
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            missing = sorted([*report["missing_keys"], *(k for k, *_ in report["mismatched_keys"])])
    if head := _other_head(model):
        raise ImkernError(
            f"{folder} was saved with the head of {head}, and imkern needs one that classifies "
            "texts or tokens. Choose such a model, or run `imkern train` first."
        )
    heads = "ForSequenceClassification", "ForTokenClassification"
    if missing or not type(model).__name__.endswith(heads):
        lacking = f"weights for {', '.join(missing[:4])}" if missing else "classification head"
        raise ImkernError(
            f"{folder} is not a trained classifier: it has no {lacking}. Run `imkern train` first."
        )
    return _placed(named(model, folder), device), load_tokenizer(
        str(folder.path), record.stock_config(model.config)
    )
