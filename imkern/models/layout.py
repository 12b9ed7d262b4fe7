"""Where the real tokens of a padded batch are."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]  # batch, length
    offsets: Tensor  # where each sequence starts among the packed tokens, then their number
    index: Tensor | None  # of the real tokens in the flattened batch; None if all are real

    @classmethod
    def full(cls, batch: int, length: int, device: torch.device) -> Self:
        return cls((batch, length), torch.arange(batch + 1, device=device) * length, None)

    @classmethod
    def of(cls, real: Tensor) -> Self:
        """From a [batch, length] mask. On a GPU, this waits for the device."""
        real = real.bool()
        offsets = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        return cls((real.shape[0], real.shape[1]), offsets, real.flatten().nonzero()[:, 0])

    def pack(self, padded: Tensor) -> Tensor:
        if padded.shape[:2] != self.shape:
            raise ValueError(
                f"attention_mask has the shape {self.shape}, but the tokens have "
                f"{tuple(padded.shape[:2])}. They must be equal."
            )
        rows = padded.flatten(0, 1)
        return rows if self.index is None else rows.index_select(0, self.index.to(rows.device))

    def unpack(self, rows: Tensor) -> Tensor:
        if self.index is not None:
            zeros = rows.new_zeros(self.shape[0] * self.shape[1], rows.shape[1])
            rows = zeros.index_copy(0, self.index.to(rows.device), rows)
        return rows.view(*self.shape, rows.shape[1])


def layout_for_layer(hidden: Tensor, mask: object) -> Layout:
    """From the mask that a layer is handed, whose form depends on the attention setting."""
    if mask is None:
        return Layout.full(hidden.shape[0], hidden.shape[1], hidden.device)
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        given = f"{mask.dim()} dimensions" if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"IM layers cannot read this attention mask ({given}). "
            "Pass the model a [batch, length] attention_mask."
        )
    if mask.dim() == 2:
        return Layout.of(mask)
    seen = mask == 0 if mask.is_floating_point() else mask.bool()
    biased = mask.is_floating_point() and bool((~seen & (mask > -1e4)).any())
    if biased or not bool((seen == seen[:, :1, :1]).all()):
        raise ValueError(
            "This attention mask does more than mark padding: it holds a bias, or differs between "
            "queries or heads, as a causal mask or packed documents do. IM layers need one "
            "sequence in each row, and a [batch, length] attention_mask."
        )
    return Layout.of(seen[:, 0, 0].expand(hidden.shape[0], -1))
