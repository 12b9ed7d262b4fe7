"""The reference connection around modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from imkern.errors import ImkernError
from imkern.on_torch.reference.connection import connection
from imkern.runtime.solvers.config import IMConfig


def call_connected(
    forward: Callable[..., Any],
    real: Tensor | None,
    config: IMConfig,
    /,
    x: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`forward(x, ...)` as a connection. If that returns a tuple, h takes its first place."""
    if torch.is_inference_mode_enabled():  # the inner loop's autograd cannot save such tensors
        with torch.inference_mode(False), torch.no_grad():
            args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
    others: tuple[Any, ...] | None = None

    def layer(h: Tensor) -> Tensor:
        nonlocal others
        y = forward(h, *args, **kwargs)
        if isinstance(y, tuple):
            y, others = y[0], y[1:]
        if not isinstance(y, Tensor) or y.shape != h.shape:
            given = tuple(y.shape) if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise ImkernError(
                f"An IM connection needs a module that keeps its input's shape, {tuple(h.shape)}. "
                f"This one returned {given}."
            )
        return y

    h = connection(layer, x, real, config)
    return h if others is None else (h, *others)


@contextmanager
def eager_connections(
    stack: Sequence[nn.Module], attention_mask: Tensor, config: IMConfig
) -> Iterator[None]:
    """Within the block, the chosen layers of `stack` are IM connections for this mask's batch."""
    chosen = [stack[i] for i in config.numbers(len(stack))]
    for module in chosen:
        module.forward = partial(call_connected, module.forward, attention_mask, config)
    try:
        yield
    finally:
        for module in chosen:
            del module.forward
