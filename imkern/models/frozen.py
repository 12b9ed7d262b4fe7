"""A snapshot of a model, around a frozen encoder."""

import copy
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from imkern.kernels import backends
from imkern.kernels.cpu.packed import best
from imkern.models.copies import shared_copy
from imkern.models.packed import checked_input, read_encoder, reads_first_token_only, with_encoder
from imkern.runtime.frozen import FrozenEncoder


@torch.inference_mode(False)
@torch.no_grad()
def freeze(
    model: PreTrainedModel,
    precision: str | None = None,
    backend: str | None = None,
    limits: tuple[int, int] | None = None,
) -> PreTrainedModel:
    """A model of the same class, whose layers are one `FrozenEncoder`. Raises `UnfusableError`."""
    with torch.autocast(model.device.type, enabled=False):
        encoder = read_encoder(model := shared_copy(model), backend)
        encoder = replace(encoder, first_only=reads_first_token_only(model))
        frozen = FrozenEncoder(encoder, checked_input(model, encoder), precision, limits)
    return copy.deepcopy(with_encoder(model, frozen, encoder.first_only))


def instructions(precision: str, backend: str, device: torch.device) -> str:
    """What a frozen encoder multiplies with here, and so how it rounds."""
    resolved = backends.resolve(backend, device)
    return best(precision) if resolved == "cpu" else f"{resolved} on {device.type}"
