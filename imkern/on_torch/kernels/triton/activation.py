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
    store,
    take_turn,
    tanh,
)
from imkern.on_torch.kernels.triton.launch import dropout_args, launch
from imkern.runtime.contract import Dropout

_BLOCK = 1024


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
def activated(z: Value, NAME: tl.constexpr, Operand: Pointer) -> Value:
    """One of the contract's `ACTIVATIONS`."""
    if NAME == "gelu":
        m = derivatives(z, Operand)[0]
    elif NAME == "gelu_tanh":
        m = 0.5 * z * (1 + tanh((z + 0.044715 * z * z * z) * 0.7978845608028654))
    elif NAME == "relu":
        m = tl.where(z < 0, 0.0, z)  # which keeps a NaN
    elif NAME == "silu":
        m = divide(z, 1 + exp(-z, Operand))
    else:
        m = tanh(z)
    return m


@triton.jit(do_not_specialize=["rows"])
def _activate(
    Z: Pointer, Out: Pointer, rows: tl.int64, NAME: tl.constexpr, GATED: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Out is [rows, WIDTH]. If GATED, a row of Z holds z and then the gate."""
    take_turn()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, first = at < rows * WIDTH, at + at // WIDTH * WIDTH if GATED else at
    m = activated(load(Z, first, inside), NAME, Z)
    store(Out, at, inside, m * load(Z, first + WIDTH, inside) if GATED else m)


@triton.jit(do_not_specialize=["rows"])
def _gelu(
    Z: Pointer, DM: Pointer, TZ: Pointer, TDM: Pointer, Out: Pointer, rows: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """GELU; with dm, its VJP; with tangents too, the VJP's tangent.

    All are [rows, WIDTH]. The size is a product here so that loads stay wide for any `rows`.
    """
    take_turn()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < rows * WIDTH
    out, slope, curvature = derivatives(load(Z, at, inside), Z)
    if TZ is not None:
        out = slope * load(TDM, at, inside) + curvature * load(TZ, at, inside) * load(
            DM, at, inside
        )
    elif DM is not None:
        out = slope * load(DM, at, inside)
    store(Out, at, inside, out)


@triton.jit(do_not_specialize=["rows", "site", "threshold"])
def _geglu(
    Z: Pointer, DM: Pointer, TZ: Pointer, TDM: Pointer, Out: Pointer, rows: tl.int64, Seed: Pointer,
    site: tl.int32, threshold: tl.int32, boost: tl.float64, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """m = dropout(gelu(z) gate); with tz, its JVP; with dm, its VJP; with both, the VJP's tangent.

    m is [rows, WIDTH], and a row of Z holds z and then the gate.
    """
    take_turn()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, row = at < rows * WIDTH, at // WIDTH
    first = at + row * WIDTH
    second = first + WIDTH
    gate = load(Z, second, inside)
    value, slope, curvature = derivatives(load(Z, first, inside), Z)
    mask = dropout_mask(Seed, site, threshold, boost, row, at % WIDTH, gate)
    if TZ is not None:
        tz, tgate = load(TZ, first, inside), load(TZ, second, inside)
    if DM is None:
        m = value * gate if TZ is None else slope * tz * gate + value * tgate
        store(Out, at, inside, mask * m)
    else:
        dm = mask * load(DM, at, inside)
        if TZ is None:
            dz, dgate = slope * gate * dm, value * dm
        else:
            tdm = mask * load(TDM, at, inside)
            dz = slope * (tgate * dm + gate * tdm) + curvature * tz * gate * dm
            dgate = slope * tz * dm + value * tdm
        store(Out, first, inside, dz)
        store(Out, second, inside, dgate)


def activate(z: Tensor, name: str, gated: bool) -> Tensor:
    out = outputs.gated(z) if gated else torch.empty_like(z)
    grid = (-(-out.numel() // _BLOCK),)
    launch(
        _activate, grid, z, out, len(z), NAME=name, GATED=gated, WIDTH=out.shape[1], BLOCK=_BLOCK
    )
    return out


def _run(z: Tensor, dm: Tensor | None, tz: Tensor | None, tdm: Tensor | None) -> Tensor:
    out, grid = torch.empty_like(z), (-(-z.numel() // _BLOCK),)
    launch(_gelu, grid, z, dm, tz, tdm, out, z.shape[0], WIDTH=z.shape[1], BLOCK=_BLOCK)
    return out


def gelu(z: Tensor) -> Tensor:
    return _run(z, None, None, None)


def gelu_vjp(z: Tensor, dm: Tensor) -> Tensor:
    return _run(z, dm, None, None)


def gelu_vjp_tangent(z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor) -> Tensor:
    return _run(z, dm, tz, tdm)


def _run_gated(
    z: Tensor, dm: Tensor | None, tz: Tensor | None, tdm: Tensor | None, dropout: Dropout | None
) -> Tensor:
    out, (rows, width) = outputs.gated(z) if dm is None else torch.empty_like(z), z.shape
    block = _BLOCK // 2  # of m, so that a program reads as much of z as `_gelu` does
    arguments = (z, dm, tz, tdm, out, rows, *dropout_args(dropout))
    launch(
        _geglu, (-(-z.numel() // _BLOCK),), *arguments, WIDTH=width // 2, BLOCK=block, num_warps=2
    )
    return out


def geglu(z: Tensor, dropout: Dropout | None) -> Tensor:
    return _run_gated(z, None, None, None, dropout)


def geglu_vjp(z: Tensor, dm: Tensor, dropout: Dropout | None) -> Tensor:
    return _run_gated(z, dm, None, None, dropout)


def geglu_jvp(z: Tensor, tz: Tensor, dropout: Dropout | None) -> Tensor:
    return _run_gated(z, None, tz, None, dropout)


def geglu_vjp_tangent(
    z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor, dropout: Dropout | None
) -> Tensor:
    return _run_gated(z, dm, tz, tdm, dropout)
