"""Descent on ‖r‖², h ← h - η g, and the backward pass that walks through its steps."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from imkern.runtime import contract
from imkern.runtime.solvers.solver import EVERYTHING, ITERATES, NOTHING, Iterative, take

if TYPE_CHECKING:
    from torch import Tensor

    from imkern.runtime.contract import DualPrecision, Residual
    from imkern.runtime.solvers.equation import Equation


class Step(NamedTuple):
    """What the backward pass needs of one."""

    values: Any
    cotangents: Any
    sizing: tuple[Tensor, ...]  # whatever decided η

    def tensors(self) -> list[Tensor]:
        return [*self.values, *self.cotangents, *self.sizing]


class Descent(Iterative):
    @abstractmethod
    def _update(
        self, equation: Equation, h: DualPrecision, residual: Residual, dh: Tensor
    ) -> tuple[DualPrecision, tuple[Tensor, ...]]:
        """h - η g, and the step's `sizing`. dh is the layer's VJP of r."""

    @abstractmethod
    def _update_vjp(
        self, equation: Equation, sizing: tuple[Tensor, ...], c: DualPrecision
    ) -> tuple[DualPrecision, Tensor | None]:
        """v and k, where None is 0."""

    def _step(self, equation: Equation, h: DualPrecision) -> tuple[DualPrecision, Step]:
        residual, dh, at, d = equation.block.residual_vjp(h, equation.x, equation.field)
        h, sizing = self._update(equation, h, residual, dh)
        return h, Step(at, d, sizing)

    def _step_backward(
        self, equation: Equation, step: Step, c: DualPrecision
    ) -> tuple[DualPrecision, Tensor]:
        """Returns the cotangent of the step's input, and u."""
        block, field, (at, d, sizing) = equation.block, equation.field, step
        v, k = self._update_vjp(equation, sizing, c)
        u, tdh, t, td = block.residual_vjp_tangent(at, d, v, k, field, 2 * field.scale)
        # 2 q, by the product rule on each (cotangent, input) pair.
        block.accumulate(td, at, 2 * field.scale, bias=True)
        block.accumulate(d, t, 2 * field.scale, bias=False)
        # c - 2 (u - p) has the form of a step of size 1.
        return equation.kernels.fixed_step(c, u, tdh, field, 1.0), u

    def steps(self, equation: Equation, h: DualPrecision) -> Iterator[DualPrecision]:
        yield h
        for _ in range(self.config.steps):
            h = self._step(equation, h)[0]
            yield h

    def solve(self, equation: Equation, save: str) -> tuple[Tensor, list[Tensor]]:
        if save == NOTHING or not self.differentiates_steps:
            return super().solve(equation, save)
        h, at = equation.start(keep=save == EVERYTHING)
        saved = list(at) if save == EVERYTHING else []
        del at
        for _ in range(self.config.steps):
            before, (h, step) = h, self._step(equation, h)
            saved += step.tensors() if save == EVERYTHING else [before.state]
            del step  # or two steps' activations would be alive at once
        return h.state, saved

    def backward(self, equation: Equation, dh: Tensor, saved: list[Tensor], save: str) -> Tensor:
        if not self.differentiates_steps:
            return super().backward(equation, dh, saved, save)
        c, dx = equation.block.dual(dh), dh.new_zeros(dh.shape)
        for number in reversed(range(self.config.steps)):
            c, u = self._step_backward(equation, self._recall(equation, saved, save, number), c)
            dx.add_(u, alpha=2)
        return dx.add_(super().backward(equation, c.state, saved, save))

    def _recall(self, equation: Equation, saved: list[Tensor], save: str, number: int) -> Step:
        block = equation.block
        if save == ITERATES:
            return self._step(equation, block.dual(saved[number]))[1]
        steps = saved[len(block.values._fields) :]
        size = len(steps) // self.config.steps
        own = iter(steps[number * size : (number + 1) * size])
        return Step(take(block.values, own), take(block.cotangents, own), tuple(own))

    def saved_like(self, equation: Equation, save: str) -> list[Tensor]:
        start = super().saved_like(equation, save)
        if save == NOTHING or not self.differentiates_steps:
            return start
        if save == ITERATES:
            return [equation.x] * self.config.steps
        step = self._step(equation, equation.block.dual(equation.x))[1]
        return start + step.tensors() * self.config.steps

    def step_passes(self) -> Counter[str]:
        return Counter(apply=self.config.steps, transpose=self.config.steps)

    def passes(self, save: str) -> Counter[str]:
        passes = super().passes(save)
        if save != NOTHING and self.differentiates_steps:
            passes += self.step_passes() + Counter(accumulate=2 * self.config.steps)
            passes += self.step_passes() if save == ITERATES else Counter()
        return passes


class Gradient(Descent):
    """η = lr."""

    name = "gradient"

    def _update(
        self, equation: Equation, h: DualPrecision, residual: Residual, dh: Tensor
    ) -> tuple[DualPrecision, tuple[Tensor, ...]]:
        return equation.kernels.fixed_step(h, residual.r, dh, equation.field, self.lr), ()

    def _update_vjp(
        self, equation: Equation, sizing: tuple[Tensor, ...], c: DualPrecision
    ) -> tuple[DualPrecision, Tensor | None]:
        return equation.block.dual(self.lr * c.state), None


class Polyak(Descent):
    """η = min(lr, ‖r‖² / ‖g‖²), for each sequence."""

    name = "polyak"

    def _update(
        self, equation: Equation, h: DualPrecision, residual: Residual, dh: Tensor
    ) -> tuple[DualPrecision, tuple[Tensor, ...]]:
        field, lr = equation.field, self.lr
        return equation.kernels.polyak_step(h, residual, dh, field, lr, equation.sequences)

    def _update_vjp(
        self, equation: Equation, sizing: tuple[Tensor, ...], c: DualPrecision
    ) -> tuple[DualPrecision, Tensor | None]:
        step = contract.Polyak(*sizing)
        return equation.kernels.polyak_step_vjp(step, c, self.lr, equation.sequences)
