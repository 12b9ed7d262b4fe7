"""A back end that computes nothing: schedules run on it, and it writes down what they ask."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from imkern.arrays import DType
from imkern.engine.plan import TEXTS, TOKENS, Buffer, Matrix, Operation, Plan
from imkern.engine.spec import mapped
from imkern.kernels.contract import (
    MEMORY,
    Attended,
    Branches,
    DualPrecision,
    History,
    Normed,
    Polyak,
    Residual,
)


@dataclass(frozen=True)
class Value:
    """A buffer, with the two methods of a tensor that schedules call."""

    buffer: Buffer
    planner: "Planner"

    def to(self, dtype: DType) -> "Value":
        return self if dtype == self.buffer.dtype else self.planner.cast(self, dtype)

    def new_empty(self, size: int) -> None:
        """Schedules put it where a layer lacks a part, and no kernel reads it."""


class Planner:
    """Has the methods of `kernels.contract` that inference calls, with a `Value` for each tensor.

    With `defers`, the back end may put off a norm or a product: see `kernels.triton.inference`.
    """

    def __init__(self, operand: DType, defers: bool) -> None:
        self.operand, self.state, self.defers = operand, operand.state, defers
        self._numbers = count()
        self._inputs: dict[str, Buffer] = {}
        self._operations: list[Operation] = []

    def plan(self, outputs: list[Value]) -> Plan:
        return Plan(self._inputs, tuple(self._operations), tuple(one.buffer for one in outputs))

    def new(self, rows: str, width: int, dtype: Any = None, copies: int = 1) -> Any:
        return Value(Buffer(next(self._numbers), rows, width, dtype or self.state, copies), self)

    def like(self, x: Value, dtype: Any = None, width: int | None = None) -> Any:
        return self.new(x.buffer.rows, x.buffer.width if width is None else width, dtype)

    def input(self, name: str, rows: str, width: int = 1, dtype: Any = DType.INT64) -> Any:
        value = self.new(rows, width, dtype)
        self._inputs[name] = value.buffer
        return value

    def note(self, kernel: str, *inputs: Any, gives: Any) -> Any:
        operation = Operation(kernel, inputs, gives)
        self._operations.append(mapped(operation, Value, lambda value: value.buffer))
        return gives

    def _dual(self, like: Value, operand: DType) -> DualPrecision:
        state = self.like(like)
        same = operand == self.state and not self.defers
        return DualPrecision(state, state if same else self.like(like, operand))

    def _branches(self, like: Value) -> Branches:
        return Branches(self.like(like), self.like(like, self.operand))

    def _normed(self, like: Value) -> Normed:
        return Normed(self.like(like), self.like(like, width=1))

    def _residual(self, like: Value) -> Residual:
        return Residual(self.like(like), self.like(like, width=1))

    def cast(self, x: Value, dtype: DType) -> Any:
        return self.note("cast", x, dtype, gives=self.like(x, dtype))

    def attention(self, qkv: Value, heads: Any) -> Any:
        context = self.like(qkv, self.operand, qkv.buffer.width // 3)
        out = Attended(context, self.like(qkv, width=heads.number))
        return self.note("attention", qkv, heads, gives=out)

    def first_rows(self, x: Value, sequences: Value) -> Any:
        out = self.new(TEXTS, x.buffer.width, x.buffer.dtype)
        return self.note("first_rows", x, sequences, gives=out)

    def rotate(self, into: Value, *rest: Any) -> Any:
        return self.note("rotate", into, *rest, gives=into)

    def geglu(self, z: Value, dropout: None) -> Any:
        return self.note("geglu", z, dropout, gives=self.like(z, self.operand, z.buffer.width // 2))

    def activate(self, z: Value, name: str, gated: bool) -> Any:
        m = self.like(z, z.buffer.dtype, z.buffer.width // (1 + gated))
        return self.note("activate", z, name, gated, gives=m)

    def add_norm(self, s: Any, norm: Any) -> Any:
        results = self._dual(s.skip, self.operand), self._normed(s.skip)
        return self.note("add_norm", s, norm, gives=results)

    def pre_norm(self, skip: Any, branch: Value | None, *rest: Any) -> Any:
        y = Branches(skip if branch is None else self.like(skip), self.like(skip, self.operand))
        return self.note("pre_norm", skip, branch, *rest, gives=(y, self._normed(skip)))

    def explicit_step(self, y: Value, x: Value, field: Any, operand: DType) -> Any:
        return self.note("explicit_step", y, x, field, operand, gives=self._dual(x, operand))

    def history(self, like: Value, sequences: Value) -> Any:
        r, z = (self.new(TOKENS, like.buffer.width, copies=MEMORY) for _ in range(2))
        return self.note(
            "history", like, sequences, gives=History(r, z, self.new(TEXTS, MEMORY**2))
        )

    def anderson_step(self, h: DualPrecision, *rest: Any) -> Any:
        """All steps are planned. `Plan.exits` says where a run goes on if it stops early."""
        return self.note("anderson_step", h, *rest, gives=h), False

    def attention_vjp(self, qkv: Value, *rest: Any) -> Any:
        return self.note("attention_vjp", qkv, *rest, gives=self.like(qkv, self.operand))

    def gelu_vjp(self, z: Value, dm: Value) -> Any:
        return self.note("gelu_vjp", z, dm, gives=self.like(z, self.operand))

    def geglu_vjp(self, z: Value, *rest: Any) -> Any:
        return self.note("geglu_vjp", z, *rest, gives=self.like(z, self.operand))

    def add_norm_vjp(self, normed: Any, *rest: Any) -> Any:
        return self.note("add_norm_vjp", normed, *rest, gives=self._branches(normed.unit))

    def pre_norm_vjp(self, normed: Any, *rest: Any) -> Any:
        return self.note("pre_norm_vjp", normed, *rest, gives=self._branches(normed.unit))

    def residual(self, s: Any, *rest: Any) -> Any:
        results = self._residual(s.skip), self._normed(s.skip), self._branches(s.skip)
        return self.note("residual", s, *rest, gives=results)

    def bare_residual(self, y: Value, *rest: Any) -> Any:
        r = self._dual(y, self.operand)
        results = Residual(r.state, self.like(y, width=1)), r.operand
        return self.note("bare_residual", y, *rest, gives=results)

    def fixed_step(self, h: Any, *rest: Any) -> Any:
        return self.note("fixed_step", h, *rest, gives=self._dual(h.state, h.operand.buffer.dtype))

    def polyak_step(self, h: Any, *rest: Any) -> Any:
        after = self._dual(h.state, h.operand.buffer.dtype)
        step = Polyak(self.like(h.state), self.like(h.state, width=1), self.like(h.state, width=1))
        return self.note("polyak_step", h, *rest, gives=(after, step))


class PlannedProduct:
    """The contract's `Product`, for inference."""

    def __init__(self, planner: Planner, matrix: Matrix) -> None:
        self._planner, self._matrix = planner, matrix
        self._outputs = sum(weight.shape[0] for weight in matrix.weights)
        self._inputs = matrix.weights[0].shape[-1]

    def apply(self, x: Value, *, bias: bool, skip: Value | None = None) -> Any:
        y = self._planner.like(x, (skip or x).buffer.dtype, self._outputs)
        return self._planner.note("apply", self._matrix, x, bias, skip, gives=y)

    def apply_gelu(self, x: Value, *, keep: bool) -> Any:
        z, m = (self._planner.like(x, x.buffer.dtype, self._outputs) for _ in range(2))
        return self._planner.note("apply_gelu", self._matrix, x, gives=(z, m))

    def transpose(self, dy: Value, into: Value | None = None) -> Any:
        dx = into or self._planner.like(dy, dy.buffer.dtype, self._inputs)
        return self._planner.note("transpose", self._matrix, dy, into, gives=dx)
