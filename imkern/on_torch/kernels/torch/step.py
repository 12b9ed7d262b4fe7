"""The residual, and the solvers' update of h."""

import torch
from torch import Tensor

from imkern.runtime.contract import (
    STEEPNESS_FLOOR,
    DualPrecision,
    Field,
    Polyak,
    Residual,
    Sequences,
)


def minus_field(base: Tensor, y: Tensor, h: Tensor, field: Field) -> Tensor:
    """base - f(h), given y = Layer(h). f is linear in (y, h), so this serves J and Jᵀ too."""
    return torch.sub(base, torch.sub(y, h, alpha=field.shift), alpha=field.scale)


def bare_residual(
    y: Tensor, h: Tensor, x: Tensor, field: Field, operand: torch.dtype
) -> tuple[Residual, Tensor]:
    r = minus_field(h - x, y, h, field)
    return Residual(r, r.square().sum(1)), r.to(operand)


def bare_residual_tangent(
    ty: Tensor, r: Tensor, v: Tensor, k: Tensor | None, field: Field, operand: torch.dtype
) -> DualPrecision:
    u = minus_field(v if k is None else v + k[:, None] * r, ty, v, field)
    return DualPrecision(u, u.to(operand))


def explicit_step(y: Tensor, x: Tensor, field: Field, operand: torch.dtype) -> DualPrecision:
    h = torch.add(x, torch.sub(y, x, alpha=field.shift), alpha=field.scale)
    return DualPrecision(h, h.to(operand))


def _slope(r: Tensor, dh: Tensor, field: Field) -> Tensor:
    return 2 * minus_field(r, dh, r, field)


def _totals(shares: Tensor, sequences: Sequences) -> Tensor:
    """For each row, the sum of `shares` over its sequence."""
    return sequences.pad(shares).sum(1)[sequences.owner]  # in a fixed order, unlike index_add_


def _like(old: DualPrecision, state: Tensor) -> DualPrecision:
    return DualPrecision(state, state.to(old.operand.dtype))


def fixed_step(h: DualPrecision, r: Tensor, dh: Tensor, field: Field, lr: float) -> DualPrecision:
    return _like(h, h.state - lr * _slope(r, dh, field))


def polyak_step(
    h: DualPrecision, residual: Residual, dh: Tensor, field: Field, lr: float, sequences: Sequences
) -> tuple[DualPrecision, Polyak]:
    g = _slope(residual.r, dh, field)
    steepness = _totals(g.square().sum(1), sequences)
    size = _totals(residual.squares, sequences) / steepness.clamp_min(STEEPNESS_FLOOR)
    size = size.clamp_max(lr)
    return _like(h, h.state - size[:, None] * g), Polyak(g, size, steepness)


def polyak_step_vjp(
    step: Polyak, c: DualPrecision, lr: float, sequences: Sequences
) -> tuple[DualPrecision, Tensor]:
    g, size, steepness = step
    k = _totals((c.state * g).sum(1), sequences) / steepness.clamp_min(STEEPNESS_FLOOR)
    k = torch.where(size < lr, k, 0)
    # Below the floor, η no longer depends on g.
    through_g = torch.where(steepness < STEEPNESS_FLOOR, 0, k)
    return _like(c, size[:, None] * (c.state - 2 * through_g[:, None] * g)), k
