"""Activations. GELU is m = z Φ(z), where Φ is the normal distribution and φ its density."""

import math

import torch
from torch import Tensor

from imkern.on_torch.kernels.torch.dropout import drop
from imkern.runtime.contract import Dropout, state_dtype


def _density(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def gelu(z: Tensor) -> Tensor:
    return torch.nn.functional.gelu(z)


def gelu_vjp(z: Tensor, dm: Tensor) -> Tensor:
    """dz = (Φ + z φ) dm."""
    dz: Tensor = torch.ops.aten.gelu_backward(dm, z)
    return dz


def gelu_vjp_tangent(z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor) -> Tensor:
    """tdz = (Φ + z φ) tdm + (2 - z²) φ tz dm."""
    operand = z.dtype
    z, tdm = z.to(state_dtype(operand)), tdm.to(state_dtype(operand))
    return (gelu_vjp(z, tdm) + (2 - z * z) * _density(z) * tz * dm).to(operand)


def _halves(z: Tensor) -> tuple[Tensor, ...]:
    return z.to(state_dtype(z.dtype)).chunk(2, dim=1)


def geglu(z: Tensor, dropout: Dropout | None) -> Tensor:
    a, gate = _halves(z)
    return drop(gelu(a) * gate, dropout).to(z.dtype)


def geglu_vjp(z: Tensor, dm: Tensor, dropout: Dropout | None) -> Tensor:
    a, gate = _halves(z)
    dm = drop(dm.to(a.dtype), dropout)
    return torch.cat([gelu_vjp(a, gate * dm), gelu(a) * dm], dim=1).to(z.dtype)


def geglu_jvp(z: Tensor, tz: Tensor, dropout: Dropout | None) -> Tensor:
    (a, gate), (ta, tgate) = _halves(z), _halves(tz)
    return drop(gelu_vjp(a, ta) * gate + gelu(a) * tgate, dropout).to(z.dtype)


def geglu_vjp_tangent(
    z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor, dropout: Dropout | None
) -> Tensor:
    (a, gate), (ta, tgate) = _halves(z), _halves(tz)
    dm, tdm = drop(dm.to(a.dtype), dropout), drop(tdm.to(a.dtype), dropout)
    tda = gelu_vjp_tangent(a, gate * dm, ta, tgate * dm + gate * tdm)
    return torch.cat([tda, gelu_vjp(a, ta) * dm + gelu(a) * tdm], dim=1).to(z.dtype)


def activate(z: Tensor, name: str, gated: bool) -> Tensor:
    a, gate = _halves(z) if gated else (z, None)
    if name == "gelu_tanh":
        m = torch.nn.functional.gelu(a, approximate="tanh")
    else:
        m = getattr(torch.nn.functional, name)(a)
    return m if gate is None else (m * gate).to(z.dtype)
