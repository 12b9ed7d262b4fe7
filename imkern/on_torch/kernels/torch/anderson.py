"""Anderson acceleration: the mix of earlier iterates whose residual is least."""

import torch
from torch import Tensor

from imkern.on_torch.kernels.torch.step import minus_field
from imkern.runtime.contract import (
    MEMORY,
    RIDGE,
    SMALLEST_SQUARE,
    DualPrecision,
    Field,
    History,
    Sequences,
)


def _weights(gram: Tensor) -> Tensor:
    """Minimises aᵀ (G + RIDGE diag G) a over weights a that sum to 1, for each sequence.

    The elimination is written out, since linalg.solve has no ONNX form.
    """
    count = gram.shape[1]
    eye = torch.eye(count, dtype=gram.dtype, device=gram.device)
    inverse_norm = ((gram * eye).sum(2) + SMALLEST_SQUARE).rsqrt()
    scaled = gram * inverse_norm[:, :, None] * inverse_norm[:, None]
    system = torch.cat([scaled * (1 - eye) + (1 + RIDGE) * eye, inverse_norm[:, :, None]], dim=2)
    for pivot in range(count):
        row = system[:, pivot, None] / system[:, pivot, pivot, None, None]
        system = system - (system[:, :, pivot, None] - eye[:, pivot, None]) * row
    weights = system[:, :, count] * inverse_norm
    return weights / weights.sum(1, keepdim=True)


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
    slot, count = number % MEMORY, min(number + 1, MEMORY)
    into.r[slot] = r = minus_field(h.state - x, y, h.state, field)
    into.z[slot] = h.state - r / (1 + field.scale * field.shift)
    dots = sequences.pad((into.r[:count] * r).sum(2).T).sum(1)
    into.gram[:, slot, :count] = into.gram[:, :count, slot] = dots
    weights = _weights(into.gram[:, :count, :count])[sequences.owner]
    stopped = dots[:, slot] <= tol**2 * sequences.pad(h.state.square().sum(1)).sum(1)
    mixed = (weights.T[:, :, None] * into.z[:count]).sum(0)
    after = torch.where(stopped[sequences.owner, None], h.state, mixed)
    known = x.is_cpu and not torch.compiler.is_compiling()
    return DualPrecision(after, after.to(h.operand.dtype)), known and bool(stopped.all())
