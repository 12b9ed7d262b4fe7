"""Activations. GELU is m = z Φ(z), where Φ is the normal distribution and φ its density."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels import outputs
from imkern.on_torch.kernels.triton.device import (
    Pointer,
    Value,
    approximate_tanh,
    divide,
    dropout_mask,
    exp,
    load,
    number,
    store,
    take_turn,
    tanh,
)
from imkern.on_torch.kernels.triton.launch import dropout_args, launch
from imkern.runtime.contract import Dropout

_BLOCK = 1024  # elements of z for each program
_ROOT, _CUBIC = tl.constexpr(0.7978845608028654), tl.constexpr(0.044715)  # of GELU's tanh form


@triton.jit
def derivatives(z: Value, Operand: Pointer) -> tuple[Value, ...]:
    """z Φ, its slope Φ + z φ, and its curvature (2 - z²) φ."""
    if Operand.dtype.element_ty == tl.bfloat16:  # a minimax fit, within 3.1e-5 of Φ and of z Φ
        t = tl.minimum(z * z, 36.0)
        cdf = 0.5 + 0.5 * approximate_tanh(z * (0.79762759 + t * (0.036925551 - 0.00034117583 * t)))
    else:
        cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
    density = exp(-0.5 * z * z, Operand) * 0.3989422804014327
    return z * cdf, cdf + z * density, (2 - z * z) * density


@triton.jit
def _derivatives_of(z: Value, NAME: tl.constexpr, Operand: Pointer) -> tuple[Value, ...]:
    """One of the contract's `ACTIVATIONS`, its slope and its curvature."""
    if NAME == "gelu":
        value, slope, curvature = derivatives(z, Operand)
    elif NAME == "gelu_tanh":  # z (1 + tanh u) / 2
        t = tanh((z + _CUBIC * z * z * z) * _ROOT)
        rise, bend = (1 + 3 * _CUBIC * z * z) * _ROOT, z * (6 * _CUBIC * _ROOT)  # of u
        value = 0.5 * z * (1 + t)
        slope = 0.5 * (1 + t + (1 - t * t) * z * rise)
        curvature = (1 - t * t) * (rise + z * (0.5 * bend - t * rise * rise))
    elif NAME == "relu":
        value = tl.where(z < 0, 0.0, z)  # which keeps a NaN
        slope, curvature = (z > 0).to(z.dtype), tl.zeros_like(z)
    elif NAME == "silu":
        denominator = 1 + exp(-z, Operand)
        value, sigmoid = divide(z, denominator), divide(number(1.0, z), denominator)
        slope = sigmoid * (1 + z * (1 - sigmoid))
        curvature = sigmoid * (1 - sigmoid) * (2 + z * (1 - 2 * sigmoid))
    else:
        value = tanh(z)
        slope = 1 - value * value
        curvature = -2 * value * slope
    return value, slope, curvature


@triton.jit
def activated(z: Value, NAME: tl.constexpr, Operand: Pointer) -> Value:
    return _derivatives_of(z, NAME, Operand)[0]


@triton.jit(do_not_specialize=["rows", "site", "threshold"])
def _activate(
    Z: Pointer, DM: Pointer, TZ: Pointer, TDM: Pointer, Out: Pointer, rows: tl.int64, Seed: Pointer,
    site: tl.int32, threshold: tl.int32, boost: tl.float64, NAME: tl.constexpr,
    GATED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """m = dropout(f(z) gate); with tz, its JVP; with dm, its VJP; with both, the VJP's tangent.

    m is [rows, WIDTH]. If GATED, a row of Z holds z and then the gate, which is 1 otherwise.
    The size is a product here so that loads stay wide for any `rows`.
    """
    take_turn()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, row = at < rows * WIDTH, at // WIDTH
    first = at + row * WIDTH if GATED else at
    value, slope, curvature = _derivatives_of(load(Z, first, inside), NAME, Z)
    mask = dropout_mask(Seed, site, threshold, boost, row, at % WIDTH, value)
    if GATED:
        gate = load(Z, first + WIDTH, inside)
    if TZ is not None:
        tz = load(TZ, first, inside)
        if GATED:
            tgate = load(TZ, first + WIDTH, inside)
    if DM is None:
        m = value if TZ is None else slope * tz
        if GATED:
            m = m * gate if TZ is None else m * gate + value * tgate
        store(Out, at, inside, mask * m)
    elif TZ is None:
        dm = mask * load(DM, at, inside)
        if GATED:
            store(Out, first + WIDTH, inside, value * dm)
            dm *= gate
        store(Out, first, inside, slope * dm)
    else:
        dm, tdm = mask * load(DM, at, inside), mask * load(TDM, at, inside)
        if GATED:
            store(Out, first + WIDTH, inside, slope * tz * dm + value * tdm)
            dm, tdm = gate * dm, tgate * dm + gate * tdm
        store(Out, first, inside, slope * tdm + curvature * tz * dm)


def _launch(
    z: Tensor,
    dm: Tensor | None,
    tz: Tensor | None,
    tdm: Tensor | None,
    name: str,
    gated: bool,
    dropout: Dropout | None,
) -> Tensor:
    out = outputs.gated(z) if gated and dm is None else torch.empty_like(z)
    parts = 2 if gated else 1
    launch(
        _activate,
        (-(-z.numel() // _BLOCK),),
        *(z, dm, tz, tdm, out, len(z), *dropout_args(dropout)),
        NAME=name,
        GATED=gated,
        WIDTH=z.shape[1] // parts,
        BLOCK=_BLOCK // parts,
        num_warps=4 // parts,
    )
    return out


def activate(z: Tensor, name: str, gated: bool, dropout: Dropout | None = None) -> Tensor:
    return _launch(z, None, None, None, name, gated, dropout)


def activate_vjp(
    z: Tensor, dm: Tensor, name: str, gated: bool, dropout: Dropout | None = None
) -> Tensor:
    return _launch(z, dm, None, None, name, gated, dropout)


def activate_jvp(
    z: Tensor, tz: Tensor, name: str, gated: bool, dropout: Dropout | None = None
) -> Tensor:
    return _launch(z, None, tz, None, name, gated, dropout)


def activate_vjp_tangent(
    z: Tensor,
    dm: Tensor,
    tz: Tensor,
    tdm: Tensor,
    name: str,
    gated: bool,
    dropout: Dropout | None = None,
) -> Tensor:
    return _launch(z, dm, tz, tdm, name, gated, dropout)


def gelu(z: Tensor) -> Tensor:
    return activate(z, "gelu", False)


def gelu_vjp(z: Tensor, dm: Tensor) -> Tensor:
    return activate_vjp(z, dm, "gelu", False)


def gelu_vjp_tangent(z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor) -> Tensor:
    return activate_vjp_tangent(z, dm, tz, tdm, "gelu", False)
