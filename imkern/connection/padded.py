"""A connection as plain operations on a padded batch: the form that ONNX can hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from imkern.connection.layer import Layer
from imkern.connection.plan import Plan
from imkern.connection.solver import Solver
from imkern.connection.weights import Parameter
from imkern.kernels import backends
from imkern.kernels.contract import Sequences, state_dtype


@dataclass(frozen=True)
class _PaddedSequences(Sequences):
    """Padding has rows too. They read as zeros whenever rows meet, so they affect no other."""

    real: Tensor

    @cached_property
    def owner(self) -> Tensor:
        return (
            torch.arange(self.count, device=self.real.device)[:, None]
            .expand_as(self.real)
            .flatten()
        )

    def pad(self, rows: Tensor) -> Tensor:
        real = self.real.reshape(self.real.shape + (1,) * (rows.dim() - 1))
        return torch.where(real, rows.reshape(self.real.shape + rows.shape[1:]), 0.0)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)

    def padding(self) -> Tensor:
        return ~self.real


@torch.no_grad()
def connect_padded(x: Tensor, weights: Sequence[Tensor], real: Tensor | None, plan: Plan) -> Tensor:
    """Inference only. x is [batch, length, hidden], and `real` [batch, length] or None for all."""
    batch, length, _ = x.shape
    real = x.new_ones(batch, length, dtype=torch.bool) if real is None else real
    offsets = torch.arange(batch + 1, device=x.device) * length
    sequences = _PaddedSequences(offsets, batch * length, length, real)
    parameters = [Parameter(weight, None) for weight in weights]
    layer = Layer(backends.module("torch"), parameters, sequences, None, plan)
    rows = sequences.pack(x).to(state_dtype(plan.dtype))
    h, _ = Solver(layer, rows, plan._replace(save="nothing")).solve()
    return sequences.pad(h).to(x.dtype)
