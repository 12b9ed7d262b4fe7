"""A plan: a list of operations on typed buffers. It can be printed, counted and rewritten."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

from imkern.runtime.caching import cached_property
from imkern.runtime.engine.operations import (
    TOKENS,
    Buffer,
    Kernel,
    Matrix,
    Operation,
    PlanError,
    typed,
)
from imkern.runtime.engine.spec import Weight

BAND = "band"


@dataclass(frozen=True)
class Plan:
    """One that reads a buffer before anything has written it cannot be made."""

    inputs: dict[str, Buffer]  # the first is "offsets", which stands for the call's sequences
    operations: tuple[Operation, ...]
    outputs: tuple[Buffer, ...]
    rival: "Plan | None" = None  # has the same inputs, and runs where a card finds it faster

    def __post_init__(self) -> None:
        written = set(self.inputs.values())
        for operation in self.operations:
            if not written.issuperset(operation.reads):
                raise PlanError(f"{operation} reads a buffer that nothing has written.")
            written.update(operation.writes)
        if not written.issuperset(self.outputs):
            raise PlanError(f"Nothing writes one of the outputs, {self.outputs}.")

    def with_operations(self, operations: Iterable[Operation]) -> Self:
        return replace(self, operations=tuple(operations))

    @cached_property
    def rivals(self) -> tuple["Plan", ...]:
        """The two between which a card chooses, or none."""
        return (replace(self, rival=None), self.rival) if self.rival else ()

    @cached_property
    def lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and last operation that uses each buffer, but for the inputs and outputs."""
        spans: dict[Buffer, tuple[int, int]] = {}
        for number, operation in enumerate(self.operations):
            for buffer in operation.reads + operation.writes:
                spans[buffer] = spans.get(buffer, (number,))[0], number
        outside = {*self.inputs.values(), *self.outputs}
        return {buffer: span for buffer, span in spans.items() if buffer not in outside}

    def dies_at(self, buffer: Buffer, number: int) -> bool:
        return buffer in self.lifetimes and self.lifetimes[buffer][1] == number

    @cached_property
    def position_tables(self) -> dict[Weight, Operation]:
        """Relative attention's position keys and queries, each with an operation that reads it."""
        return {
            table: operation
            for operation in self.operations
            if operation.kernel is Kernel.ATTENTION and (relative := operation["heads"].relative)
            for table in (relative.keys, relative.queries)
            if table
        }

    @cached_property
    def products(self) -> dict[Matrix, list[int]]:
        """The operations that multiply by each matrix."""
        found = defaultdict(list)
        for number, operation in enumerate(self.operations):
            if "matrix" in operation.operands:
                found[operation["matrix"]].append(number)
        return dict(found)

    @cached_property
    def exits(self) -> dict[int, int]:
        """For each of Anderson's steps, the operation that follows its loop.

        The steps change h in place, so once every text has converged a run may go on from there.
        """
        numbered = enumerate(self.operations)
        steps = {n: step["after"] for n, step in numbered if step.kernel is Kernel.ANDERSON_STEP}
        after = {h: number + 1 for number, h in steps.items()}
        return {number: after[h] for number, h in steps.items()}

    def __str__(self) -> str:
        inputs = (f"{typed(buffer)} = {name}" for name, buffer in self.inputs.items())
        outputs = ", ".join(map(repr, self.outputs))
        rival = ["or, at the sizes where it is faster:", str(self.rival)] if self.rival else []
        return "\n".join([*inputs, *map(str, self.operations), f"return {outputs}", *rival])


def _runs(plan: Plan, with_products: bool) -> list[range]:
    """The runs of operations on tokens alone, in which no rows meet."""

    def belongs(numbered: tuple[int, Operation]) -> bool:
        _, operation = numbered
        on_tokens = all(buffer.rows == TOKENS for buffer in operation.reads + operation.writes)
        allowed = with_products or "matrix" not in operation.operands
        return on_tokens and allowed and not operation.kernel.mixes_rows

    runs = ([*run] for kept, run in groupby(enumerate(plan.operations), belongs) if kept)
    return [range(run[0][0], run[-1][0] + 1) for run in runs]


def chains(plan: Plan) -> list[range]:
    """The runs of operations that any band of tokens can go through without the others."""
    return _runs(plan, with_products=True)


def fusions(plan: Plan) -> list[range]:
    """The runs within chains that read no packed weight, and so can go a few rows at a time.

    A norm's rows are then still in L1 when they are converted for the next product.
    """
    return [run for run in _runs(plan, with_products=False) if len(run) > 1]


def places(plan: Plan, alignment: int) -> dict[Buffer, tuple[str, int]]:
    """Each buffer's stretch of memory, and where in it the buffer starts, in words for each row.

    The stretches are for tokens, for texts, and for buffers that live within one chain. A buffer
    that has died leaves its room. Rows go through a chain or a fusion at their own pace, so a
    buffer that threads share keeps its room for all of that.
    """
    chain_of, fusion_of = (
        {n: run for run in runs(plan) for n in run} for runs in (chains, fusions)
    )
    spans = []
    for buffer, (first, last) in plan.lifetimes.items():
        within = first in chain_of and last in chain_of[first]
        run_of = fusion_of if within else chain_of
        begun, ended = run_of.get(first, [first])[0], run_of.get(last, [last])[-1]
        spans.append((BAND if within else buffer.rows, begun, ended))
    found: dict[Buffer, tuple[str, int]] = {}
    taken: dict[str, list[tuple[int, int, int]]] = defaultdict(list)  # start, end, last use
    for buffer, (stretch, first, last) in zip(plan.lifetimes, spans, strict=True):
        alive = taken[stretch] = sorted(room for room in taken[stretch] if room[2] >= first)
        start, size = 0, -(-buffer.copies * (buffer.words or buffer.width) // alignment) * alignment
        for other_start, other_end, _ in alive:
            if other_start - start >= size:
                break
            start = other_end
        found[buffer] = stretch, start
        alive.append((start, start + size, last))
    return found
