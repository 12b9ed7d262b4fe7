"""The `cpu` back end: the C++ kernels of csrc/cpu.

Operands are stored in the state's precision. With 16-bit weights only the products round.
"""

import torch
from torch import Tensor

from imkern.errors import UnavailableError
from imkern.on_torch.kernels import outputs
from imkern.on_torch.kernels.cpu.products import product as product
from imkern.on_torch.kernels.cpu.products import repeated_product as repeated_product
from imkern.on_torch.kernels.outputs import history
from imkern.on_torch.kernels.rows import NativeRows
from imkern.runtime.compiled.processor import library, native_instructions
from imkern.runtime.container import follow_quota
from imkern.runtime.contract import (
    Attended,
    Dropout,
    DualPrecision,
    Field,
    Heads,
    History,
    Sequences,
    state_dtype,
)

follow_quota(torch)
_rows = NativeRows(lambda device: library())
gelu, gelu_vjp, gelu_vjp_tangent = _rows.gelu, _rows.gelu_vjp, _rows.gelu_vjp_tangent
add_norm, add_norm_vjp, add_norm_jvp = _rows.add_norm, _rows.add_norm_vjp, _rows.add_norm_jvp
add_norm_vjp_tangent = _rows.add_norm_vjp_tangent
rotate = _rows.rotate
pre_norm, pre_norm_vjp, pre_norm_jvp = _rows.pre_norm, _rows.pre_norm_vjp, _rows.pre_norm_jvp
pre_norm_vjp_tangent = _rows.pre_norm_vjp_tangent
bare_residual, bare_residual_tangent = _rows.bare_residual, _rows.bare_residual_tangent
explicit_step = _rows.explicit_step
residual, residual_tangent = _rows.residual, _rows.residual_tangent
fixed_step, polyak_step, polyak_step_vjp = (
    _rows.fixed_step,
    _rows.polyak_step,
    _rows.polyak_step_vjp,
)
segment_outer, segment_dots = _rows.segment_outer, _rows.segment_dots
segment_scale, segment_gram = _rows.segment_scale, _rows.segment_gram


def check(device: torch.device) -> None:
    if device.type != "cpu":
        raise UnavailableError("it needs a model on the CPU.")
    library()


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return state_dtype(dtype)


def column_sums(into: Tensor, dy: Tensor, x: Tensor | None, scale: float) -> None:
    library().column_sums(into, dy, x, scale)


def activate(z: Tensor, name: str, gated: bool, dropout: Dropout | None = None) -> Tensor:
    library().activate(z, name, gated, dropout, m := outputs.activated(z, gated))
    return m


def activate_vjp(
    z: Tensor, dm: Tensor, name: str, gated: bool, dropout: Dropout | None = None
) -> Tensor:
    library().activate_vjp(z, dm, name, gated, dropout, dz := torch.empty_like(z))
    return dz


def activate_jvp(
    z: Tensor, tz: Tensor, name: str, gated: bool, dropout: Dropout | None = None
) -> Tensor:
    library().activate_jvp(z, tz, name, gated, dropout, tm := outputs.activated(z, gated))
    return tm


def activate_vjp_tangent(
    z: Tensor,
    dm: Tensor,
    tz: Tensor,
    tdm: Tensor,
    name: str,
    gated: bool,
    dropout: Dropout | None = None,
) -> Tensor:
    library().activate_vjp_tangent(z, dm, tz, tdm, name, gated, dropout, tdz := torch.empty_like(z))
    return tdz


def _rounding(heads: Heads) -> str | None:
    return native_instructions("bf16") if heads.dtype == torch.bfloat16 else None


def attention(qkv: Tensor, heads: Heads) -> Attended:
    library().attention(qkv, heads, _rounding(heads), out := outputs.attended(qkv, heads))
    return out


def attention_vjp(qkv: Tensor, out: Attended, dcontext: Tensor, heads: Heads) -> Tensor:
    library().attention_vjp(qkv, dcontext, heads, _rounding(heads), dqkv := torch.empty_like(qkv))
    return dqkv


def attention_jvp(qkv: Tensor, out: Attended, tqkv: Tensor, heads: Heads) -> Attended:
    library().attention_jvp(
        qkv, tqkv, heads, _rounding(heads), tout := outputs.attended(qkv, heads)
    )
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
    library().attention_vjp_tangent(qkv, dcontext, tqkv, tdcontext, heads, _rounding(heads), tdqkv)
    return tdqkv


def first_rows(x: Tensor, sequences: Sequences) -> Tensor:
    library().first_rows(x, sequences, out := x.new_empty(sequences.count, x.shape[1]))
    return out


def anderson_step(
    h: DualPrecision,
    x: Tensor,
    y: Tensor,
    field: Field,
    into: History,
    number: int,
    tol: float,
    sequences: Sequences,
) -> tuple[DualPrecision, bool]:
    after, slots = (
        torch.empty_like(x),
        (into.r.flatten(0, 1), into.z.flatten(0, 1), into.gram.flatten(1)),
    )
    stopped = library().anderson_step(h.state, x, y, field, *slots, number, tol, sequences, after)
    return DualPrecision(after, after), stopped
