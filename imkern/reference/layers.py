"""The reference connection around stock transformers layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from imkern.connection.config import IMConfig
from imkern.reference.connection import connection


def _with_fixed_dropout(
    layer: Callable[[Tensor], Tensor], device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Every call starts from the generator's present state, and so draws the same masks."""
    generator = (
        torch.cuda.default_generators[device.index]
        if device.type == "cuda"
        else torch.default_generator
    )
    state = generator.get_state()

    def replay(h: Tensor) -> Tensor:
        generator.set_state(state)
        return layer(h)

    return replay


def _forward(
    module: nn.Module, real: Tensor, config: IMConfig, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    def stock(h: Tensor) -> Tensor:
        y: Tensor = type(module).forward(module, h, *args, **kwargs)
        return y

    layer = _with_fixed_dropout(stock, x.device) if module.training else stock
    # Fused attention has no second derivative.
    twice = torch.is_grad_enabled() and config.backward == "unrolled" and config.steps
    with sdpa_kernel(SDPBackend.MATH) if twice else nullcontext():
        return connection(layer, x, real, config)


@contextmanager
def eager_connections(
    stack: Sequence[nn.Module], attention_mask: Tensor, config: IMConfig
) -> Iterator[None]:
    """Within the block, the chosen layers of `stack` are IM connections for this mask's batch."""
    chosen = list(stack) if config.layers is None else [stack[i] for i in config.layers]
    for module in chosen:
        module.forward = partial(_forward, module, attention_mask.bool(), config)
    try:
        yield
    finally:
        for module in chosen:
            del module.forward
