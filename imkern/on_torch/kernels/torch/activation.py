"""Activations: m = dropout(f(z)), or with a gate beside z, m = dropout(f(z) gate)."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from imkern.on_torch.kernels.torch.dropout import drop
from imkern.runtime.contract import Dropout, state_dtype


def _value(z: Tensor, name: str) -> Tensor:
    if name == "gelu_tanh":
        return functional.gelu(z, approximate="tanh")
    m: Tensor = getattr(functional, name)(z)
    return m


def _derivatives(z: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """f's slope and its curvature."""
    if name == "gelu":  # z Φ(z), where Φ is the normal distribution and φ its density
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return torch.special.ndtr(z) + z * density, (2 - z * z) * density
    if name == "relu":
        return (z > 0).to(z.dtype), torch.zeros_like(z)
    if name == "tanh":
        slope = 1 - z.tanh().square()
        return slope, -2 * z.tanh() * slope
    # The other two are z sigmoid(w), with w = a z + b z³.
    a, b = (1.0, 0.0) if name == "silu" else (c := math.sqrt(8 / math.pi), 0.044715 * c)
    w, w_slope = z * (a + b * z * z), a + 3 * b * z * z
    on, off = w.sigmoid(), (-w).sigmoid()
    curvature = on * off * (2 * w_slope + z * ((off - on) * w_slope.square() + 6 * b * z))
    return on + z * on * off * w_slope, curvature


def _state(x: Tensor) -> Tensor:
    return x.to(state_dtype(x.dtype))


def activate(z: Tensor, name: str, gated: bool, dropout: Dropout | None = None) -> Tensor:
    if not gated:
        return drop(_value(_state(z), name), dropout).to(z.dtype)
    a, gate = _state(z).chunk(2, dim=1)
    return drop(_value(a, name) * gate, dropout).to(z.dtype)


def activate_vjp(
    z: Tensor, dm: Tensor, name: str, gated: bool, dropout: Dropout | None = None
) -> Tensor:
    dm = drop(_state(dm), dropout)
    if not gated:
        return (_derivatives(_state(z), name)[0] * dm).to(z.dtype)
    a, gate = _state(z).chunk(2, dim=1)
    da = _derivatives(a, name)[0] * gate * dm
    return torch.cat([da, _value(a, name) * dm], dim=1).to(z.dtype)


def activate_jvp(
    z: Tensor, tz: Tensor, name: str, gated: bool, dropout: Dropout | None = None
) -> Tensor:
    if not gated:  # the Jacobian is diagonal
        return activate_vjp(z, tz, name, gated, dropout)
    (a, gate), (ta, tgate) = _state(z).chunk(2, dim=1), _state(tz).chunk(2, dim=1)
    tm = _derivatives(a, name)[0] * ta * gate + _value(a, name) * tgate
    return drop(tm, dropout).to(z.dtype)


def activate_vjp_tangent(
    z: Tensor,
    dm: Tensor,
    tz: Tensor,
    tdm: Tensor,
    name: str,
    gated: bool,
    dropout: Dropout | None = None,
) -> Tensor:
    dm, tdm = drop(_state(dm), dropout), drop(_state(tdm), dropout)
    if not gated:
        slope, curvature = _derivatives(_state(z), name)
        return (slope * tdm + curvature * tz * dm).to(z.dtype)
    (a, gate), (ta, tgate) = _state(z).chunk(2, dim=1), _state(tz).chunk(2, dim=1)
    slope, curvature = _derivatives(a, name)
    tda = slope * (tgate * dm + gate * tdm) + curvature * ta * gate * dm
    return torch.cat([tda, slope * ta * dm + _value(a, name) * tdm], dim=1).to(z.dtype)


def gelu(z: Tensor) -> Tensor:
    return functional.gelu(z)


def gelu_vjp(z: Tensor, dm: Tensor) -> Tensor:
    dz: Tensor = torch.ops.aten.gelu_backward(dm, z)
    return dz


gelu_vjp_tangent = partial(activate_vjp_tangent, name="gelu", gated=False)
