"""The derivative of Anderson's steps as they are taken.

Training uses that of the exact solution. A repair needs the model's own: after a few steps the two
differ, more so as the edit grows, and the solve would stall.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from imkern.connection.plan import Plan
from imkern.kernels.contract import Sequences, state_dtype
from imkern.reference.anderson import accelerate
from imkern.solvers.config import IMConfig

_MOST_STEPS = 15  # with more, or with a tolerance, the loop is taken to converge


def unrolled(
    connect: Callable[..., Tensor],
    x: Tensor,
    weights: Sequence[Tensor],
    offsets: Tensor,
    seed: Tensor | None,
    max_length: int,
    plan: Plan,
) -> Tensor:
    """`connect` runs each pass of the layer, and autograd differentiates the mixing."""
    if plan.save == "nothing" or not plan.implicit or plan.tol or plan.steps > _MOST_STEPS:
        return connect(x, weights, offsets, seed, max_length, plan)
    sequences, explicit = Sequences(offsets, len(x), max_length), plan._replace(steps=0)

    def field(padded: Tensor) -> Tensor:
        h = sequences.pack(padded)
        return sequences.pad(connect(h, weights, offsets, seed, max_length, explicit) - h)

    config = IMConfig(solver="anderson", steps=plan.steps, step_size=plan.step_size, phi=plan.phi)
    padded, padding = sequences.pad(x.to(state_dtype(x.dtype))), sequences.padding()[..., None]
    h = accelerate(field, padded, padded + field(padded), padding, config)
    return sequences.pack(h).to(x.dtype)
