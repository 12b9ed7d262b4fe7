"""The batches that are timed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from imkern.errors import ImkernError
from imkern.runtime.data.rows import Text
from imkern.runtime.display import counted

MAX_TOKENS = 2**20  # in one batch


@dataclass(frozen=True)
class Workload:
    training: bool
    batch_size: int
    length: int | None  # None for texts as they are, padded to the longest


@dataclass(frozen=True)
class Case:
    workload: Workload
    batch: dict[str, Tensor]
    truncated: int = 0

    @property
    def tokens(self) -> int:
        return int(self.batch["attention_mask"].sum())

    @property
    def name(self) -> str:
        size, length = self.batch["attention_mask"].shape
        mode = "Training step" if self.workload.training else "Inference"
        if self.workload.length is not None:
            return f"{mode}, {size} x {length} tokens"
        cut = f", {self.truncated} truncated" if self.truncated else ""
        texts = counted(size, "texts")
        return f"{mode}, {texts} ({self.tokens} tokens, padded to {size} x {length}{cut})"


def standard_workloads(*, full: bool) -> list[Workload]:
    """The full sizes take ten minutes or more on two cores."""
    long, texts = (8, 32) if full else (1, 8)
    return [
        Workload(False, 1, 16),
        Workload(False, long, 128),
        Workload(False, texts, None),
        Workload(True, texts, None),
    ]


def make_case(
    workload: Workload, tokenizer: Any, texts: Sequence[Text], limit: int, device: torch.device
) -> Case:
    """Takes the texts in order, and starts again from the first if there are too few."""
    size, length = workload.batch_size, workload.length
    if length is not None and not 3 <= length <= limit:
        raise ImkernError(f"A length of {length} is outside this model's range of 3 to {limit}.")
    if size * (length or 1) > MAX_TOKENS:
        raise ImkernError(
            f"A batch of {size} is past the benchmark's limit of {MAX_TOKENS} tokens."
        )
    if tokenizer.pad_token is None:
        raise ImkernError("The model's tokenizer has no pad_token, so it cannot make a batch.")
    stream = cycle(texts)
    if length is None:
        rows = [text if len(text) > 1 else text[0] for text in islice(stream, size)]
        truncated = sum(len(ids) > limit for ids in tokenizer(rows, verbose=False).input_ids)
    else:  # a text has at least one token, so this many overfill a row
        rows = [" ".join(" ".join(t) for t in islice(stream, length)) for _ in range(size)]
        truncated = 0
    batch = tokenizer(
        rows, padding=True, truncation=True, max_length=length or limit, return_tensors="pt"
    )
    return Case(workload, {name: value.to(device) for name, value in batch.items()}, truncated)
