"""A GPU's default precision: 16 bits, if a model's answers in them stay near those in fp32."""

from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor

from imkern.arrays import DType, as_dtype
from imkern.data.rows import built_in_rows
from imkern.errors import warn_slower
from imkern.hf.families import UnfusableError
from imkern.predict.classifier import Classifier
from imkern.predict.embedder import Embedder
from imkern.predict.text_model import Tokens

TOLERANCE = 0.02  # of the outputs' relative RMS error
_LONGEST = 512  # tokens in the one long text, whose scores the reference stores
Read = TypeVar("Read", bound=Classifier | Embedder)


def candidates(device: torch.device) -> tuple[str, ...]:
    """bf16 comes first, since no text makes it overflow. Tensor cores take it from sm_80 on."""
    if device.type != "cuda":
        return ()
    return ("bf16", "fp16") if torch.cuda.get_device_capability(device) >= (8, 0) else ("fp16",)


def _batches(model: Classifier | Embedder) -> list[list[Tokens]]:
    """Sentences, and all of them as one long text."""
    texts = [row["text"] for row in built_in_rows()]
    *short, (ids, types) = model.encode([(text,) for text in (*texts, " ".join(texts))])[0]
    return [short, [Tokens(ids[:_LONGEST], types and types[:_LONGEST])]]


@torch.no_grad()
def _outputs(model: Classifier | Embedder, batches: list[list[Tokens]]) -> Tensor:
    found = (
        model.embed(one, [0] * len(one)) if isinstance(model, Embedder) else model.forward(one)
        for one in batches
    )
    return torch.cat([one.cpu().double().flatten() for one in found])


def in_16_bits(model: Read, backend: str, graphs: bool) -> Read | None:
    """A snapshot that passed the check. None if none did, or this is no fp32 model on a GPU."""
    precisions = candidates(model.model.device)
    if not precisions or as_dtype(model.model.dtype) is not DType.FLOAT32:
        return None
    with suppress(UnfusableError):  # which `frozen` then reports
        batches, errors = _batches(model), []
        truth = _outputs(model.snapshot("fp32", "torch"), batches)
        for precision in precisions:
            fast = model.snapshot(precision, backend, graphs)
            if (error := (_outputs(fast, batches) - truth).norm() / truth.norm()) <= TOLERANCE:
                return fast  # type: ignore[return-value]
            errors.append(f"{error:.1%} in {precision}")
            del fast
        warn_slower(
            f"The model's outputs move by {' and '.join(errors)}, which is more than "
            f"{TOLERANCE:.0%}, so it runs in fp32"
        )
    return None
