"""The connection around any function of a padded batch."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from imkern.kernels.contract import STEEPNESS_FLOOR
from imkern.reference.anderson import Function, accelerate, with_implicit_gradient
from imkern.solvers.config import IMConfig


def connection(layer: Function, x: Tensor, real: Tensor | None, config: IMConfig) -> Tensor:
    """The connection's output, with zeros on padding.

    Args:
        layer: May use dropout: every call is made to draw the same masks.
        x: [batch, ...]. Sums run over all dimensions but the first.
        real: True on real tokens, with the leading dimensions of `x`. None if all are real.
        config: The settings. Its `layers` play no part here.
    """
    real = x.new_ones((), dtype=torch.bool) if real is None else real.bool()
    padding = ~real.view(real.shape + (1,) * (x.dim() - real.dim()))
    exact = torch.is_grad_enabled() and config.backward == "unrolled" and config.steps > 0
    layer = _with_fixed_dropout(layer, x.device)

    def f(h: Tensor) -> Tensor:
        return config.step_size * (layer(h) - h if config.phi == "increment" else layer(h))

    if config.solver == "anderson":
        with torch.no_grad() if exact else nullcontext():
            start = x + f(x)
        with torch.no_grad():
            h = accelerate(f, x, start.detach(), padding, config)
        if exact:
            h = with_implicit_gradient(f, x, h, padding, config)
        else:
            h = h + (start - start.detach())
    else:
        # Fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH) if exact else nullcontext():
            h = _descend(f, x, padding, config, unrolled=exact)
    return h.masked_fill(padding, 0)


def _with_fixed_dropout(layer: Function, device: torch.device) -> Function:
    """Every call starts from the generator's present state."""
    on_cpu = device.type == "cpu"
    module: Any = torch if on_cpu else torch.get_device_module(device)
    where = () if on_cpu else (device,)
    state = module.get_rng_state(*where)

    def replay(h: Tensor) -> Tensor:
        module.set_rng_state(state, *where)
        return layer(h)

    return replay


def _descend(f: Function, x: Tensor, padding: Tensor, config: IMConfig, unrolled: bool) -> Tensor:
    def squared_norm(t: Tensor) -> Tensor:
        return t.square().sum(tuple(range(1, t.dim())), keepdim=True)

    h = x + f(x)
    for _ in range(config.steps):
        with torch.inference_mode(False), torch.enable_grad():
            point = h if unrolled and h.requires_grad else h.detach().clone().requires_grad_()
            objective = squared_norm((point - x - f(point)).masked_fill(padding.clone(), 0))
            (g,) = torch.autograd.grad(objective.sum(), point, create_graph=unrolled)
        with torch.set_grad_enabled(unrolled):
            size: Tensor | float = config.lr
            if config.solver == "polyak":
                size = (objective / squared_norm(g).clamp(min=STEEPNESS_FLOOR)).clamp(max=config.lr)
            move = size * g
        h = h - move
    return h
