"""The connection around any function of a padded batch."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from imkern.on_torch.reference.anderson import Function, accelerate, with_implicit_gradient
from imkern.on_torch.reference.descent import gradient, polyak
from imkern.runtime.solvers.config import IMConfig


class Definition(NamedTuple):
    """A solver by autograd."""

    # (f, x, h, padding, config): improves h. With gradients on, it has that of the steps as taken.
    steps: Callable[[Function, Tensor, Tensor, Tensor, IMConfig], Tensor]
    implicit: bool  # whether training uses the gradient of the exact solution instead


DEFINITIONS = {
    "gradient": Definition(gradient, implicit=False),
    "polyak": Definition(polyak, implicit=False),
    "anderson": Definition(accelerate, implicit=True),
}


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

    steps, implicit = DEFINITIONS[config.solver]
    if exact and not implicit:
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
            h = steps(f, x, x + f(x), padding, config)
    else:
        with torch.no_grad() if exact else nullcontext():
            start = x + f(x)
        with torch.no_grad():
            h = steps(f, x, start.detach(), padding, config)
        if exact:
            h = with_implicit_gradient(f, x, h, padding, config)
        elif start.requires_grad:
            h = h + (start - start.detach())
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
