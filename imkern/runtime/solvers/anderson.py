"""Anderson acceleration, and its gradient by the implicit function theorem."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from imkern.runtime.solvers.solver import NOTHING, Iterative, last

if TYPE_CHECKING:
    from torch import Tensor

    from imkern.runtime.contract import DualPrecision
    from imkern.runtime.solvers.equation import Equation


class Anderson(Iterative):
    name = "anderson"

    @property
    def stops_early(self) -> bool:
        return self.config.tol is not None

    def _accelerate(
        self,
        equation: Equation,
        x: Tensor,
        h: DualPrecision,
        layer: Callable[[DualPrecision], Tensor],
    ) -> Iterator[DualPrecision]:
        """h, then the steps on h = x + f(h), where f is the field of `layer`."""
        yield h
        kernels, field, sequences = equation.kernels, equation.field, equation.sequences
        history, tol = kernels.history(x, sequences), self.config.tol or 0.0
        for number in range(self.config.steps):
            h, all_stopped = kernels.anderson_step(
                h, x, layer(h), field, history, number, tol, sequences
            )
            if all_stopped:
                return
            yield h

    def steps(self, equation: Equation, h: DualPrecision) -> Iterator[DualPrecision]:
        forward = equation.block.forward
        return self._accelerate(equation, equation.x, h, lambda h: forward(h, keep=False)[0])

    def solve(self, equation: Equation, save: str) -> tuple[Tensor, list[Tensor]]:
        if save == NOTHING or not self.differentiates_steps:
            return super().solve(equation, save)
        h = super().solve(equation, NOTHING)[0]
        return h, [h]

    def backward(self, equation: Equation, dh: Tensor, saved: list[Tensor], save: str) -> Tensor:
        """Solves w = dh + Jᵀ w at the final h: the forward equation, with the VJP for a layer."""
        if not self.differentiates_steps:
            return super().backward(equation, dh, saved, save)
        at = equation.block.forward(equation.block.dual(saved[0]), keep=True)[1]
        start = equation.explicit_step(equation.pull(at, dh), dh)
        w = last(self._accelerate(equation, dh, start, lambda w: equation.pull(at, w.state)))
        equation.pull(at, w, accumulate=True)
        return w

    def saved_like(self, equation: Equation, save: str) -> list[Tensor]:
        if save == NOTHING or not self.differentiates_steps:
            return super().saved_like(equation, save)
        return [equation.x]

    def step_passes(self) -> Counter[str]:
        return Counter(apply=self.config.steps)

    def passes(self, save: str) -> Counter[str]:
        if save == NOTHING or not self.differentiates_steps:
            return super().passes(save)
        adjoint = Counter(apply=1, transpose=2 + self.config.steps, accumulate=1)
        return super().passes(NOTHING) + adjoint
