"""Differentiating through the steps that an implicit solver really takes.

Training uses the derivative of the exact fixed point. A few steps do not reach that point, so the
model's true derivative differs, and more so as the edit grows. A repair would stall on the former.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from imkern.on_torch.autograd import ops
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.reference.connection import DEFINITIONS
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import state_dtype
from imkern.runtime.solvers.solver import STOCK

_MOST_STEPS = 15  # a loop with more steps, or with a tolerance, is assumed to converge


def unrolled(
    run: Callable[[Layer, Tensor], Tensor], layer: Layer, x: Tensor, packing: Packing
) -> Tensor:
    """`run` makes each pass of the layer, and autograd differentiates the steps between them."""
    config = layer.solver.config
    if config is None or layer.solver.stops_early or not 0 < config.steps <= _MOST_STEPS:
        return run(layer, x)
    steps, implicit = DEFINITIONS[config.solver]
    if not implicit:
        return run(layer, x)
    sequences, stock = packing.sequences, replace(layer, solver=STOCK)
    scale, shift = layer.solver.field

    def field(padded: Tensor) -> Tensor:
        h = sequences.pack(padded)
        return sequences.pad(scale * (run(stock, h) - shift * h))

    padded, padding = sequences.pad(x.to(state_dtype(x.dtype))), sequences.padding()[..., None]
    return sequences.pack(steps(field, padded, padded + field(padded), padding, config)).to(x.dtype)


def run_unrolled(layer: Layer, x: Tensor, packing: Packing, *, recompute: bool) -> Tensor:
    """As `ops.run`, but it unrolls the steps whenever a gradient is wanted."""

    def run(layer: Layer, x: Tensor) -> Tensor:
        return ops.run(layer, x, packing, recompute=recompute)

    inputs = (x, *(t for t in layer.tensors if t is not None))
    wanted = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return unrolled(run, layer, x, packing) if wanted else run(layer, x)
