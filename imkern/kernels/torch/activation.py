"""GELU, m = z Φ(z), where Φ is the normal distribution and φ its density."""

import math

import torch
from torch import Tensor

from imkern.kernels.contract import state_dtype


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
