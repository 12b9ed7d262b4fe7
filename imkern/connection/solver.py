"""The inner loop and its backward pass. docs/mathematics.md derives both."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from imkern.connection import tape
from imkern.connection.layer import Cotangents, Layer, Values
from imkern.connection.plan import Plan
from imkern.kernels import outputs
from imkern.kernels.contract import DualPrecision, Normed, Polyak, Residual, Split


class Point(NamedTuple):
    """What the backward pass needs of one application of the layer."""

    values: Values
    last: Normed


class Step(NamedTuple):
    """What the backward pass needs of h ← h - η g."""

    values: Values
    last: Normed
    r: Tensor
    cotangents: Cotangents
    polyak: Polyak | None


def _last(iterates: Iterator[DualPrecision]) -> DualPrecision:
    return deque(iterates, maxlen=1)[0]


class Solver:
    """Solves h = x + f(h) for one layer and one input x."""

    def __init__(self, layer: Layer, x: Tensor, plan: Plan) -> None:
        self._layer, self._x, self._plan = layer, x, plan
        self._kernels, self._field = layer.kernels, plan.field
        self._norm, self._sequences = layer.output_norm.norm, layer.heads.sequences

    def solve(self) -> tuple[Tensor, list[Tensor]]:
        """Returns h, and the tensors that `backward` needs, as `plan.save` asks."""
        plan = self._plan
        h, start = self._start()
        saved = list(tape.flatten(start)) if plan.save == "everything" else []
        del start
        if plan.solver == "anderson":
            h = _last(self._accelerate(self._x, h, self._apply))
            return h.state, [h.state.clone()] if plan.implicit and plan.save != "nothing" else saved
        for _ in range(plan.steps):
            before, (h, step) = h, self._step(h)
            if plan.unrolled_steps and plan.save != "nothing":
                saved += tape.flatten(step) if plan.save == "everything" else [before.state]
            del step  # or two steps' activations would be alive at once
        return h.state, saved

    def backward(self, dh: Tensor, saved: list[Tensor]) -> Tensor:
        """Returns the gradient of x, and accumulates those of the weights."""
        if self._plan.implicit:
            return self._implicit_backward(saved[0], dh)
        c, dx = self._layer.dual(dh), dh.new_zeros(dh.shape)
        backwards = reversed(saved)
        for _ in range(self._plan.unrolled_steps):
            c, u = self._step_backward(self._recall_step(backwards), c)
            dx.add_(u, alpha=2)
        start = self._recall_start(backwards)
        return dx.add_(self._plus_field(c.state, self._pull(start, c.state, accumulate=True)))

    def iterates(self) -> Iterator[Tensor]:
        """The start, and h after each step."""
        h = self._start()[0]
        if self._plan.solver == "anderson":
            yield from (h.state for h in self._accelerate(self._x, h, self._apply))
            return
        yield h.state
        for _ in range(self._plan.steps):
            h = self._step(h)[0]
            yield h.state

    def residual(self, h: Tensor) -> Tensor:
        return self._residual(self._layer.dual(h))[1].r

    def linearise(self, h: Tensor) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """The products with J and with Jᵀ, at h."""
        layer = self._layer
        values, _, last, _ = self._residual(layer.dual(h))

        def forwards(v: Tensor) -> Tensor:
            ts = layer.jvp(values, layer.dual(v))[0]
            ty = self._kernels.add_norm_jvp(last, ts, self._norm)[0].state
            return self._plus_field(v, ty) - v

        return forwards, lambda c: self._plus_field(c, self._pull(Point(values, last), c)) - c

    def _apply(self, h: DualPrecision) -> Tensor:
        return self._kernels.add_norm(self._layer.forward(h)[0], self._norm)[0].state

    def _pull(self, at: Point, c: Tensor, *, accumulate: bool = False) -> Tensor:
        """The layer's VJP of c. It may add (∂f/∂θ)ᵀ c to the weights' gradients."""
        layer = self._layer
        ds = self._kernels.add_norm_vjp(at.last, c, self._norm, layer.operand)
        dh, cotangents = layer.vjp(at.values, ds)
        if accumulate:
            layer.accumulate(c, cotangents, at.last, at.values, self._field.scale, bias=True)
        return dh

    def _plus_field(self, c: Tensor, dh: Tensor) -> Tensor:
        """c + Jᵀ c, given the layer's VJP of c; or c + J c, given its JVP."""
        return c.add(dh.sub_(c, alpha=self._field.shift), alpha=self._field.scale)

    def _accelerate(
        self, x: Tensor, h: DualPrecision, layer: Callable[[DualPrecision], Tensor]
    ) -> Iterator[DualPrecision]:
        """h, then Anderson's steps on h = x + f(h), where f is the field of `layer`."""
        yield h
        history = outputs.history(x, self._sequences)
        for number in range(self._plan.steps):
            h, all_stopped = self._kernels.anderson_step(
                h, x, layer(h), self._field, history, number, self._plan.tol, self._sequences
            )
            if all_stopped:
                return
            yield h

    def _implicit_backward(self, h: Tensor, c: Tensor) -> Tensor:
        """Solves w = c + Jᵀ w. That is the forward equation, with the VJP for a layer."""
        values, _, last, _ = self._residual(self._layer.dual(h))
        at = Point(values, last)
        start = self._layer.dual(self._plus_field(c, self._pull(at, c)))
        w = _last(self._accelerate(c, start, lambda w: self._pull(at, w.state))).state
        self._pull(at, w, accumulate=True)
        return w

    def _residual(self, h: DualPrecision) -> tuple[Values, Residual, Normed, Split]:
        s, values = self._layer.forward(h)
        return values, *self._kernels.residual(s, h.state, self._x, self._norm, self._field)

    def _start(self) -> tuple[DualPrecision, Point]:
        values, residual, last, _ = self._residual(self._layer.dual(self._x))
        return self._layer.dual(self._x - residual.r), Point(values, last)  # at x, r = -f(x)

    def _step(self, h: DualPrecision) -> tuple[DualPrecision, Step]:
        values, residual, last, ds = self._residual(h)
        dh, cotangents = self._layer.vjp(values, ds)
        polyak, lr = None, self._plan.lr
        if self._plan.solver == "polyak":
            h, polyak = self._kernels.polyak_step(h, residual, dh, self._field, lr, self._sequences)
        else:
            h = self._kernels.fixed_step(h, residual.r, dh, self._field, lr)
        return h, Step(values, last, residual.r, cotangents, polyak)

    def _step_backward(self, step: Step, c: DualPrecision) -> tuple[DualPrecision, Tensor]:
        """Returns the cotangent of the step's input, and u."""
        layer, kernels, field, lr = self._layer, self._kernels, self._field, self._plan.lr
        values, last, r, cotangents, polyak = step
        if polyak is None:
            v, k = layer.dual(lr * c.state), None
        else:
            v, k = kernels.polyak_step_vjp(polyak, c, lr, self._sequences)
        ts, tangents = layer.jvp(values, v)
        u, tlast, tds = kernels.residual_tangent(last, r, ts, v.state, k, self._norm, field)
        tdh, tcotangents = layer.vjp_tangent(values, cotangents, tangents, tds)
        # 2 q, by the product rule on each (cotangent, input) pair.
        layer.accumulate(u, tcotangents, last, values, 2 * field.scale, bias=True)
        layer.accumulate(r, cotangents, tlast, tangents, 2 * field.scale, bias=False)
        # c - 2 (u - p) has the form of a step of size 1.
        return kernels.fixed_step(c, u, tdh, field, 1.0), u

    def _recall_start(self, backwards: Iterator[Tensor]) -> Point:
        if self._plan.save == "everything":
            return tape.rebuild(Point, backwards)
        return self._start()[1]

    def _recall_step(self, backwards: Iterator[Tensor]) -> Step:
        if self._plan.save == "everything":
            return tape.rebuild(Step, backwards, optional=self._plan.solver == "polyak")
        return self._step(self._layer.dual(next(backwards)))[1]
