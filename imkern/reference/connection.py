"""Gradient descent on the implicit Euler residual, for any function of a padded batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from imkern.connection.config import IMConfig
from imkern.kernels.contract import STEEPNESS_FLOOR


def connection(
    layer: Callable[[Tensor], Tensor], x: Tensor, real: Tensor, config: IMConfig
) -> Tensor:
    """The connection's output, with zeros on padding.

    Args:
        layer: The same function on every call, so with its dropout masks fixed.
        x: [batch, length, hidden].
        real: [batch, length], true on real tokens.
        config: The settings. Its `layers` play no part here.
    """
    padding = ~real[..., None]
    unrolled = torch.is_grad_enabled() and config.backward == "unrolled"

    def f(h: Tensor) -> Tensor:
        return config.step_size * (layer(h) - h if config.phi == "increment" else layer(h))

    def squared_norm(t: Tensor) -> Tensor:
        return t.square().sum((1, 2), keepdim=True)

    h = x + f(x)
    for _ in range(config.steps):
        point = h if unrolled and h.requires_grad else h.detach().requires_grad_()
        with torch.enable_grad():
            objective = squared_norm((point - x - f(point)).masked_fill(padding, 0))
        (g,) = torch.autograd.grad(
            objective, point, torch.ones_like(objective), create_graph=unrolled
        )
        with torch.set_grad_enabled(unrolled):
            size: Tensor | float = config.lr
            if config.solver == "polyak":
                size = (objective / squared_norm(g).clamp(min=STEEPNESS_FLOOR)).clamp(max=config.lr)
            move = size * g
        h = h - move
    return h.masked_fill(padding, 0)
