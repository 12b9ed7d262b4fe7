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
# Of w in GELU's tanh form: √(8 / π) (z + 0.044715 z³).
_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(1.5957691216057308 * 0.044715)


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
    elif NAME == "relu":
        value = tl.where(z < 0, 0.0, z)  # which keeps a NaN
        slope, curvature = (z > 0).to(z.dtype), tl.zeros_like(z)
    elif NAME == "tanh":
        value = tanh(z)
        slope = 1 - value * value
        curvature = -2 * value * slope
    else:  # z sigmoid(w). As a tanh, GELU's form would cancel in its tails
        if NAME == "silu":
            w, w_slope, w_curvature = z, 1.0, 0.0
        else:
            w = z * (z * z * _CUBIC + _LINEAR)
            w_slope, w_curvature = z * z * 3 * _CUBIC + _LINEAR, z * 6 * _CUBIC
        one, denominator = number(1.0, z), 1 + exp(-w, Operand)
        on, off = divide(one, denominator), divide(one, 1 + exp(w, Operand))
        value, slope = divide(z, denominator), on + z * on * off * w_slope
        curvature = on * off * (2 * w_slope + z * ((off - on) * w_slope * w_slope + w_curvature))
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
