"""A model in the form in which other runtimes trace it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Served = Callable[..., list[Tensor]]  # from inputs by name to outputs


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self._names, inputs, strict=True)))[0]


def example(names: Sequence[str]) -> tuple[Tensor, ...]:
    """Inputs to trace with. They have padding, so that the trace reads the mask."""
    padded = torch.tensor([[1, 1, 1], [1, 1, 0]])
    return tuple(padded * (name != "token_type_ids") for name in names)
