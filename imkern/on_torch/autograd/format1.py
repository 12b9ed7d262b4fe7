"""`imkern::connection`, the op that exported programs of format 1 call, in terms of today's."""

from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.autograd import ops
from imkern.on_torch.autograd.layer import Layer
from imkern.runtime.blocks import PostNorm
from imkern.runtime.blocks.block import LayerSettings, Packing
from imkern.runtime.contract import Sequences
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import IMConfig

_SOLVER = ("steps", "solver", "lr", "step_size", "phi", "backward", "tol")

torch.library.define(
    "imkern::connection",
    "(Tensor x, Tensor[] weights, Tensor offsets, Tensor? seed, SymInt max_length, int steps, "
    "str solver, float lr, float step_size, str phi, str backward, float tol, int heads, "
    "float attention_eps, float output_eps, float probability_dropout, float attention_dropout, "
    "float output_dropout, str backend, ScalarType dtype, str save) -> (Tensor, Tensor[])",
)


@torch.library.impl("imkern::connection", "CompositeImplicitAutograd")
def _connection(
    x: Tensor, weights: list[Tensor], offsets: Tensor, seed: Tensor | None, length: int, *rest: Any
) -> Any:
    fields = dict(zip(_SOLVER, rest, strict=False))
    fields |= {"layers": None, "tol": fields["tol"] or None}
    solver = solver_for(IMConfig.restored(fields, "imkern::connection"))
    heads, *eps, probabilities, attention, output, backend, dtype, save = rest[len(_SOLVER) :]
    settings = LayerSettings(heads, tuple(eps), (attention, output, probabilities))
    layer = Layer(PostNorm, settings, weights, solver, backend, dtype)
    packing = Packing(Sequences(offsets, x.shape[0], length))
    return ops.forward(*ops.arguments(layer, x, packing, seed, save))
