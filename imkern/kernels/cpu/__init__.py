"""The `cpu` back end: the C++ kernels of csrc/cpu.

Operands are stored in the state's precision. With 16-bit weights only the products round.
"""

import torch
from torch import Tensor

from imkern.kernels import outputs
from imkern.kernels.contract import (
    Attended,
    Field,
    Heads,
    History,
    Norm,
    Normed,
    Polyak,
    Residual,
    Sequences,
    Split,
    Stream,
    UnavailableError,
    state_dtype,
)
from imkern.kernels.cpu.library import library
from imkern.kernels.cpu.products import product as product


def check(device: torch.device) -> None:
    if device.type != "cpu":
        raise UnavailableError("it needs a model on the CPU.")
    library()


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return state_dtype(dtype)


def column_sums(into: Tensor, dy: Tensor, x: Tensor | None, scale: float) -> None:
    library().column_sums(into, dy, x, scale)


def attention(qkv: Tensor, heads: Heads) -> Attended:
    library().attention(qkv, heads, out := outputs.attended(qkv, heads))
    return out


def attention_vjp(qkv: Tensor, out: Attended, dcontext: Tensor, heads: Heads) -> Tensor:
    library().attention_vjp(qkv, dcontext, heads, dqkv := torch.empty_like(qkv))
    return dqkv


def attention_jvp(qkv: Tensor, out: Attended, tqkv: Tensor, heads: Heads) -> Attended:
    library().attention_jvp(qkv, tqkv, heads, tout := outputs.attended(qkv, heads))
    return tout


def attention_vjp_tangent(
    qkv: Tensor,
    out: Attended,
    dcontext: Tensor,
    tqkv: Tensor,
    tout: Attended,
    tdcontext: Tensor,
    heads: Heads,
) -> Tensor:
    tdqkv = torch.empty_like(qkv)
    library().attention_vjp_tangent(qkv, dcontext, tqkv, tdcontext, heads, tdqkv)
    return tdqkv


def gelu(z: Tensor) -> Tensor:
    library().gelu(z, m := torch.empty_like(z))
    return m


def gelu_vjp(z: Tensor, dm: Tensor) -> Tensor:
    library().gelu_vjp(z, dm, dz := torch.empty_like(z))
    return dz


def gelu_vjp_tangent(z: Tensor, dm: Tensor, tz: Tensor, tdm: Tensor) -> Tensor:
    library().gelu_vjp_tangent(z, dm, tz, tdm, tdz := torch.empty_like(z))
    return tdz


def add_norm(s: Split, norm: Norm) -> tuple[Stream, Normed]:
    y, normed = torch.empty_like(s.skip), outputs.normed(s.skip)
    library().add_norm(s, norm, y, normed)
    return Stream(y, y), normed


def add_norm_vjp(normed: Normed, dy: Tensor, norm: Norm, operand: torch.dtype) -> Split:
    library().add_norm_vjp(normed, dy, norm, ds := outputs.split(dy, operand))
    return ds


def add_norm_jvp(normed: Normed, ts: Split, norm: Norm) -> tuple[Stream, Normed]:
    ty, tnormed = torch.empty_like(ts.skip), outputs.normed(ts.skip)
    library().add_norm_jvp(normed, ts, norm, ty, tnormed)
    return Stream(ty, ty), tnormed


def add_norm_vjp_tangent(
    normed: Normed, dy: Tensor, tnormed: Normed, tdy: Tensor, norm: Norm, operand: torch.dtype
) -> Split:
    tds = outputs.split(dy, operand)
    library().add_norm_vjp_tangent(normed, dy, tnormed, tdy, norm, tds)
    return tds


def residual(
    s: Split, h: Tensor, x: Tensor, norm: Norm, field: Field
) -> tuple[Residual, Normed, Split]:
    results = outputs.residual(h), outputs.normed(h), outputs.split(h, h.dtype)
    library().residual(s, h, x, norm, field, *results)
    return results


def residual_tangent(
    normed: Normed, r: Tensor, ts: Split, v: Tensor, k: Tensor | None, norm: Norm, field: Field
) -> tuple[Tensor, Normed, Split]:
    results = torch.empty_like(r), outputs.normed(r), outputs.split(r, r.dtype)
    library().residual_tangent(normed, r, ts, v, k, norm, field, *results)
    return results


def fixed_step(h: Stream, r: Tensor, dh: Tensor, field: Field, lr: float) -> Stream:
    library().fixed_step(h.state, r, dh, field, lr, after := torch.empty_like(r))
    return Stream(after, after)


def polyak_step(
    h: Stream, residual: Residual, dh: Tensor, field: Field, lr: float, sequences: Sequences
) -> tuple[Stream, Polyak]:
    after, step = torch.empty_like(dh), outputs.polyak(dh)
    library().polyak_step(h.state, residual, dh, field, lr, sequences, after, step)
    return Stream(after, after), step


def polyak_step_vjp(
    step: Polyak, c: Stream, lr: float, sequences: Sequences
) -> tuple[Stream, Tensor]:
    v, k = torch.empty_like(c.state), outputs.per_row(c.state)
    library().polyak_step_vjp(step, c.state, lr, sequences, v, k)
    return Stream(v, v), k


def anderson_step(
    h: Stream,
    x: Tensor,
    y: Tensor,
    field: Field,
    into: History,
    number: int,
    tol: float,
    sequences: Sequences,
) -> tuple[Stream, bool]:
    after, history = (
        torch.empty_like(x),
        (into.r.flatten(0, 1), into.z.flatten(0, 1), into.gram.flatten(1)),
    )
    stopped = library().anderson_step(h.state, x, y, field, *history, number, tol, sequences, after)
    return Stream(after, after), stopped
