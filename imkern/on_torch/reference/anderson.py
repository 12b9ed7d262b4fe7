"""Anderson acceleration of the implicit Euler equation, and its implicit gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from imkern.runtime.contract import MEMORY, RIDGE, SMALLEST_SQUARE, state_dtype
from imkern.runtime.solvers.config import IMConfig

Function = Callable[[Tensor], Tensor]


def accelerate(f: Function, x: Tensor, h: Tensor, padding: Tensor, config: IMConfig) -> Tensor:
    """Improve `h` as a solution of h = x + f(h)."""
    beta = 1 / (1 + config.step_size) if config.phi == "increment" else 1
    wide, hs, rs = state_dtype(x.dtype), [], []
    for _ in range(config.steps):
        hs.append(h.masked_fill(padding, 0).flatten(1).to(wide))
        rs.append((h - x - f(h)).masked_fill(padding, 0).flatten(1).to(wide))
        hs, rs = hs[-MEMORY:], rs[-MEMORY:]
        r = torch.stack(rs, dim=1)
        with torch.autocast(x.device.type, enabled=False):
            gram = r @ r.mT
            scale = (gram.diagonal(dim1=1, dim2=2) + SMALLEST_SQUARE).rsqrt()
            system = gram * scale[:, :, None] * scale[:, None]
            system.diagonal(dim1=1, dim2=2).fill_(1 + RIDGE)
            weights = torch.linalg.solve_ex(system, scale).result * scale
        weights = weights / weights.sum(1, keepdim=True)
        mixed = (weights[..., None] * (torch.stack(hs, dim=1) - beta * r)).sum(1)
        stopped = rs[-1].norm(dim=1) <= (config.tol or 0) * hs[-1].norm(dim=1)
        h = torch.where(stopped[:, None], hs[-1], mixed).view(h.shape).to(h.dtype)
        if stopped.all():
            break
    return h


class _Implicit(torch.autograd.Function):
    """Has the value `solution`, and sends `adjoint` of its cotangent to `image`."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, solution: Tensor, adjoint: Function) -> Tensor:
        ctx.adjoint = adjoint
        return solution.clone()

    @staticmethod
    def backward(ctx: Any, c: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("The implicit gradient of 'anderson' can be differentiated once.")
        return ctx.adjoint(c), None, None


def with_implicit_gradient(
    f: Function, x: Tensor, h: Tensor, padding: Tensor, config: IMConfig
) -> Tensor:
    """`h`, with the gradient that it would have as an exact solution."""
    point = h.detach().requires_grad_()
    value = f(point)

    def transposed(w: Tensor) -> Tensor:
        return torch.autograd.grad(value, point, w.masked_fill(padding, 0), retain_graph=True)[0]

    def adjoint(c: Tensor) -> Tensor:
        return accelerate(transposed, c, c + transposed(c), padding, config).masked_fill(padding, 0)

    out: Tensor = _Implicit.apply(x + value, h, adjoint)
    return out
