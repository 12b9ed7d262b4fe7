"""Everything about one call of a connection that is not a tensor."""

from typing import NamedTuple

import torch

from imkern.kernels.contract import Field


class Plan(NamedTuple):
    """Flat, because its fields are the trailing arguments of the `torch.library` ops."""

    # The solver: see IMConfig.
    steps: int
    solver: str
    lr: float
    step_size: float
    phi: str
    backward: str
    tol: float  # 0 for none
    # The layer.
    heads: int
    attention_eps: float
    output_eps: float
    probability_dropout: float
    attention_dropout: float
    output_dropout: float
    # How to run it.
    backend: str
    dtype: torch.dtype  # of the matrix products
    save: str  # for the backward pass: "nothing", "iterates" or "everything"

    @property
    def field(self) -> Field:
        return Field(self.step_size, 1.0 if self.phi == "increment" else 0.0)

    @property
    def unrolled_steps(self) -> int:
        """How many steps the backward pass walks through."""
        return self.steps if self.backward == "unrolled" and self.solver != "anderson" else 0

    @property
    def implicit(self) -> bool:
        """Whether the backward pass solves the adjoint equation instead."""
        return self.solver == "anderson" and self.backward == "unrolled" and self.steps > 0
