"""Descent on the squared residual of the implicit Euler equation."""

from collections.abc import Callable

import torch
from torch import Tensor

from imkern.on_torch.reference.anderson import Function
from imkern.runtime.contract import STEEPNESS_FLOOR
from imkern.runtime.solvers.config import IMConfig


def _squared_norm(t: Tensor) -> Tensor:
    return t.square().sum(tuple(range(1, t.dim())), keepdim=True)


def _descend(
    f: Function,
    x: Tensor,
    h: Tensor,
    padding: Tensor,
    steps: int,
    size: Callable[[Tensor, Tensor], Tensor | float],
) -> Tensor:
    unrolled = torch.is_grad_enabled()
    for _ in range(steps):
        with torch.inference_mode(False), torch.enable_grad():
            point = h if unrolled and h.requires_grad else h.detach().clone().requires_grad_()
            objective = _squared_norm((point - x - f(point)).masked_fill(padding.clone(), 0))
            (g,) = torch.autograd.grad(objective.sum(), point, create_graph=unrolled)
        h = h - size(objective, g) * g
    return h


def gradient(f: Function, x: Tensor, h: Tensor, padding: Tensor, config: IMConfig) -> Tensor:
    return _descend(f, x, h, padding, config.steps, lambda objective, g: float(config.lr))


def polyak(f: Function, x: Tensor, h: Tensor, padding: Tensor, config: IMConfig) -> Tensor:
    def size(objective: Tensor, g: Tensor) -> Tensor:
        return (objective / _squared_norm(g).clamp(min=STEEPNESS_FLOOR)).clamp(max=float(config.lr))

    return _descend(f, x, h, padding, config.steps, size)
