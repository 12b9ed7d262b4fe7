"""A layer as plain operations on a padded batch: the form that ONNX can hold."""

from dataclasses import dataclass

import torch
from torch import Tensor

from imkern.on_torch.autograd.layer import Layer
from imkern.runtime import backends
from imkern.runtime.blocks.block import Packing
from imkern.runtime.caching import cached_property
from imkern.runtime.contract import Kernels, Sequences
from imkern.runtime.solvers.equation import Equation
from imkern.runtime.solvers.solver import NOTHING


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
        return torch.where(real, rows.reshape(self.real.shape + rows.shape[1:]), rows.new_zeros(()))

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1)

    def padding(self) -> Tensor:
        return ~self.real


def padded_equation(
    layer: Layer, x: Tensor, real: Tensor | None, packing: Packing, kernels: Kernels
) -> Equation:
    """x is [batch, length, hidden], and `real` [batch, length] or None for all.

    `packing` has a row for every position, padding included. `kernels` are the `torch` back end's.
    """
    batch, length, _ = x.shape
    real = x.new_ones(batch, length, dtype=torch.bool) if real is None else real
    sequences = _PaddedSequences(packing.sequences.offsets, batch * length, length, real)
    packing = packing._replace(sequences=sequences)
    return layer.equation(sequences.pack(x), packing, None, layer.bind(kernels))


@torch.no_grad()
def run_padded(layer: Layer, x: Tensor, real: Tensor | None, packing: Packing) -> Tensor:
    """Inference only, with every step spelt out."""
    equation = padded_equation(layer, x, real, packing, backends.module("torch"))
    return equation.sequences.pad(layer.solver.solve(equation, NOTHING)[0]).to(x.dtype)
