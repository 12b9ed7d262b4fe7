"""What a command loads for its MODEL argument."""

from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer, PreTrainedModel

from imkern.connection.config import IMConfig
from imkern.models.saving import read_config


def find_device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no {device}: torch sees {torch.cuda.device_count()} GPUs.")
    return device


def load_encoder(
    name: str, dtype: torch.dtype, device: torch.device
) -> tuple[PreTrainedModel, Any, IMConfig | None]:
    """The stock encoder without its head, its tokenizer, and any IM settings saved with it."""
    config, settings = read_config(name)
    tokenizer = AutoTokenizer.from_pretrained(name, config=config)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of no files
        raise ValueError(f"{name} has no tokenizer. Save one there with its save_pretrained.")
    model = AutoModel.from_pretrained(name, config=config, dtype=dtype, use_safetensors=True)
    # Copied, since weights mapped from the file would be paged in during the first call.
    for weight in model.parameters():
        weight.data = weight.data.to(device, copy=True)
    return model.to(device), tokenizer, settings


def max_length(model: PreTrainedModel) -> int:
    """RoBERTa's positions start after its padding index."""
    embeddings = model.base_model.get_submodule("embeddings")
    padding = getattr(embeddings.position_embeddings, "padding_idx", None)
    return int(model.config.max_position_embeddings - (0 if padding is None else padding + 1))
