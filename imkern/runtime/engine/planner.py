"""A back end that computes nothing: schedules run on it, and it writes down what they ask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from imkern.runtime.arrays import DType
from imkern.runtime.contract import MEMORY, Attended, Branches, DualPrecision, Heads, History
from imkern.runtime.engine.operations import (
    INPUTS,
    KEPT,
    LIKE_INPUT,
    STATE,
    TEXTS,
    TOKENS,
    Buffer,
    Kernel,
    Matrix,
    Operation,
    Slot,
)
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.spec import leaves, mapped


class Target(NamedTuple):
    """What a plan depends on beside the model."""

    products: DType  # in which the layers multiply
    operand: DType  # in which the back end stores their operands
    # As on a GPU, to move fewer bytes: a layer's input and what derivatives read are operands too.
    narrow: bool = False


@dataclass(frozen=True)
class Value:
    """A buffer, with the two methods of a tensor that schedules call."""

    buffer: Buffer
    planner: "Planner"

    def to(self, dtype: DType) -> Any:
        p = self.planner
        return self if dtype is self.buffer.dtype else p.cast(self, dtype, y=p.like(self, dtype))

    def new_empty(self, size: int) -> None:
        """Schedules put it where a layer lacks a part, and no kernel reads it."""


class Planner:
    """Has a method for each `Kernel`, which takes a `Value` for each tensor and gives the results.

    Those are new, as the kernel declares them, unless they are given by name.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.operand, self.state = target, target.operand, target.operand.state
        self._kinds = {STATE: self.state, KEPT: self.operand if target.narrow else self.state}
        self._numbers = count()
        self._inputs: dict[str, Buffer] = {}
        self._operations: list[Operation] = []

    def plan(self, outputs: list[Value]) -> Plan:
        return Plan(self._inputs, (*self._operations,), tuple(value.buffer for value in outputs))

    def new(self, rows: str, width: int, dtype: DType | None = None, copies: int = 1) -> Any:
        return Value(
            Buffer(str(next(self._numbers)), rows, width, dtype or self.state, copies), self
        )

    def like(self, x: Value, dtype: DType | None = None, width: int | None = None) -> Any:
        return self.new(x.buffer.rows, x.buffer.width if width is None else width, dtype)

    def input(self, name: str, rows: str, width: int = 1, dtype: DType = DType.INT64) -> Any:
        value = self.new(rows, width, dtype)
        self._inputs[name] = value.buffer
        return value

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self.note, Kernel[name.upper()])

    def note(self, kernel: Kernel, /, *given: object, **results: object) -> Any:
        operands = dict(zip(kernel.operands, given, strict=True))
        if absent := [name for name in kernel.results if name not in results]:
            new = self._allocator(kernel, operands)
            results |= {name: mapped(kernel.results[name], Slot, new) for name in absent}
        values = mapped(operands | results, Value, lambda value: value.buffer)
        self._operations.append(Operation(kernel, **values))
        first, *others = (results[name] for name in kernel.results)
        return (first, *others) if others else first

    def _allocator(self, kernel: Kernel, operands: dict[str, Any]) -> Callable[[Slot], Value]:
        like, slot = leaves(operands, Value)[0].buffer, leaves(kernel.operands, Slot)[0]
        operand, full = operands.get("operand", self.operand), list[Value]()
        if isinstance(h := operands.get("h"), DualPrecision):  # a step keeps h's precisions
            operand = leaves(h.operand, Value)[0].buffer.dtype
        kinds = self._kinds | {LIKE_INPUT: like.dtype}

        def new(result: Slot) -> Value:
            dtype = kinds.get(result.kind, operand)
            if result.twin and full[-1].buffer.dtype is dtype:
                return full[-1]
            if isinstance(result.width, str):
                width = operands["matrix"].shape[result.width == INPUTS]
            else:
                width = like.width * result.width // slot.width or 1  # type: ignore[operator]
            value: Value = self.new(result.rows or like.rows, width, dtype)
            full.extend([value] if result.width else [])
            return value

        return new

    def attention(self, qkv: Value, heads: Heads) -> Any:
        context = self.like(qkv, self.operand, qkv.buffer.width // 3)
        out = Attended(context, self.like(qkv, width=heads.number))
        return self.note(Kernel.ATTENTION, qkv, heads, out=out)

    def rotate(self, into: Value, *rest: object) -> Any:
        return self.note(Kernel.ROTATE, into, *rest, qkv=into)

    def activate_vjp(self, z: Value, dm: Value, name: str, gated: bool, dropout: None) -> Any:
        return self.note(Kernel.ACTIVATE_VJP, z, dm, name, gated)

    def activate(self, z: Value, name: str, gated: bool, dropout: None = None) -> Any:
        m = self.like(z, z.buffer.dtype, z.buffer.width // (1 + gated))
        return self.note(Kernel.ACTIVATE, z, name, gated, m=m)

    def pre_norm(self, skip: Any, branch: Value | None, *rest: object) -> Any:
        y = Branches(skip if branch is None else self.like(skip), self.like(skip, self.operand))
        return self.note(Kernel.PRE_NORM, skip, branch, *rest, y=y)

    def history(self, like: Value, sequences: Value) -> History:
        """Its operation comes with the first step, so that it breaks no chain of its own."""
        r, z = (self.new(TOKENS, like.buffer.width, self._kinds[k], MEMORY) for k in (KEPT, STATE))
        return History(r, z, self.new(TEXTS, MEMORY**2))

    def anderson_step(self, h: DualPrecision, *rest: object) -> tuple[DualPrecision, bool]:
        """All steps are planned. `Plan.exits` says where a run goes on if it stops early."""
        x, _, _, history, number, _, sequences = rest
        if number == 0:
            self.note(Kernel.HISTORY, x, sequences, history=history)
        return self.note(Kernel.ANDERSON_STEP, h, *rest, after=h), False


class PlannedProduct(NamedTuple):
    """The contract's `Product`, for inference."""

    planner: Planner
    matrix: Matrix

    def apply(self, x: Value, *, bias: bool, skip: Value | None = None) -> Any:
        y = self.planner.like(x, (skip or x).buffer.dtype, self.matrix.shape[0])
        return self.planner.apply(self.matrix, x, bias, skip, y=y)

    def apply_gelu(self, x: Value, *, keep: bool) -> Any:
        return self.planner.apply_gelu(self.matrix, x)

    def transpose(self, dy: Value, into: Value | None = None) -> Any:
        return self.planner.transpose(self.matrix, dy, into, **({"dx": into} if into else {}))
