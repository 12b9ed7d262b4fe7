"""A plan: a list of operations on typed buffers. It can be printed, counted and rewritten."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from imkern.arrays import DType
from imkern.caching import cached_property
from imkern.engine.spec import Weight, leaves, mapped

TOKENS, TEXTS, BAND = "tokens", "texts", "band"


@dataclass(frozen=True)
class Buffer:
    number: int
    rows: str  # TOKENS or TEXTS: it has a row for each of a call's
    width: int
    dtype: DType
    copies: int = 1  # of that matrix, as in Anderson's history

    def __repr__(self) -> str:
        return f"%{self.number}"


@dataclass(frozen=True)
class Matrix:
    """The weight of a product, which joins these blocks of rows."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight | None, ...]
    dtype: DType  # in which it multiplies
    in_layer: bool  # only those follow a frozen model's precision

    def __repr__(self) -> str:
        return "+".join(map(repr, self.weights))


class Operation(NamedTuple):
    """`inputs` and `results` are those of the kernel, with a `Buffer` or a `Weight` for a tensor.

    A result is None if nothing reads it. One that is among the inputs too is changed in place.
    """

    kernel: str
    inputs: tuple[Any, ...]
    results: Any


@dataclass(frozen=True)
class Plan:
    inputs: dict[str, Buffer]  # the first is "offsets", which stands for the call's sequences
    operations: tuple[Operation, ...]
    outputs: tuple[Buffer, ...]

    @cached_property
    def lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and last operation that uses each buffer, but for the inputs and outputs."""
        spans: dict[Buffer, tuple[int, int]] = {}
        for number, operation in enumerate(self.operations):
            for buffer in leaves(operation, Buffer):
                spans[buffer] = spans.get(buffer, (number,))[0], number
        outside = {*self.inputs.values(), *self.outputs}
        return {buffer: span for buffer, span in spans.items() if buffer not in outside}

    @cached_property
    def position_tables(self) -> dict[Weight, int]:
        """Relative attention's position keys and queries, each with its number of heads."""
        found = (one.inputs[1] for one in self.operations if one.kernel == "attention")
        return {
            table: heads.number
            for heads in found
            if heads.relative
            for table in (heads.relative.keys, heads.relative.queries)
            if table
        }

    @cached_property
    def products(self) -> dict[Matrix, list[int]]:
        """The operations that multiply by each matrix."""
        found = defaultdict(list)
        for number, operation in enumerate(self.operations):
            if isinstance(matrix := operation.inputs[0], Matrix):
                found[matrix].append(number)
        return dict(found)

    @cached_property
    def exits(self) -> dict[int, int]:
        """For each of Anderson's steps, the operation that follows its loop.

        The steps change h in place, so once every text has converged a run may go on from there.
        """
        steps = {
            n: op.results for n, op in enumerate(self.operations) if op.kernel == "anderson_step"
        }
        ends = {h: number + 1 for number, h in steps.items()}
        return {number: ends[h] for number, h in steps.items()}

    def __str__(self) -> str:
        def typed(b: Buffer) -> str:
            rows = b.rows if b.copies == 1 else f"{b.copies} {b.rows}"
            return f"{b}: {b.dtype.value}[{rows}, {b.width}]"

        lines = [f"{typed(buffer)} = {name}" for name, buffer in self.inputs.items()]
        for kernel, inputs, results in self.operations:
            written = ", ".join(map(typed, dict.fromkeys(leaves(results, Buffer))))
            read = ", ".join(map(repr, leaves(inputs, (Buffer, Weight, Matrix, str))))
            lines.append(f"{written} = {kernel}({read})")
        return "\n".join([*lines, f"return {', '.join(map(repr, self.outputs))}"])


# Where a kernel's results hold what only a derivative reads. The kernel can do without each.
FOR_DERIVATIVES = {"attention": 1, "add_norm": 1, "pre_norm": 1, "residual": 1, "apply_gelu": 0}


def without_unread(plan: Plan) -> Plan:
    """Returns the plan without the inputs and the values for derivatives that nothing reads."""
    read = {*plan.outputs, *leaves(tuple(op.inputs for op in plan.operations), Buffer)}

    def lighter(operation: Operation) -> Operation:
        if (place := FOR_DERIVATIVES.get(operation.kernel)) is None:
            return operation
        spare = set(leaves(operation.results[place], Buffer)) - read
        kept = mapped(operation.results, Buffer, lambda one: None if one in spare else one)
        return operation._replace(results=kept)

    inputs = {name: one for name, one in plan.inputs.items() if one in read or name == "offsets"}
    return replace(plan, inputs=inputs, operations=tuple(map(lighter, plan.operations)))


def with_skips_in_products(plan: Plan) -> Plan:
    """Returns the plan in which a product adds the skip that the norm after it would have added.

    A product fetches the skip under its arithmetic, where the norm would wait for it.
    """
    operations = list(plan.operations)
    for number, (product, norm) in enumerate(pairwise(plan.operations)):
        if (product.kernel, norm.kernel) != ("apply", "add_norm") or product.inputs[3]:
            continue
        (skip, branch), *rest = norm.inputs
        if branch == product.results and plan.lifetimes[branch][1] == number + 1:
            operations[number] = product._replace(inputs=(*product.inputs[:3], skip))
            operations[number + 1] = norm._replace(inputs=((branch, None), *rest))
    return replace(plan, operations=tuple(operations))


def in_place(plan: Plan) -> Plan:
    """Returns the plan in which a sum or its norm overwrites a term that nothing reads again.

    So one buffer carries the skip path through a layer, and less memory passes through the cache.
    """
    names: dict[Buffer, Buffer] = {}
    for number, (kernel, inputs, results) in enumerate(plan.operations):
        if kernel == "apply" and inputs[3] != inputs[1]:
            old, new = inputs[3], results
        elif kernel == "add_norm":
            old, new = inputs[0][0], results[0][0]
        else:
            continue
        if old in plan.lifetimes and new in plan.lifetimes and plan.lifetimes[old][1] == number:
            names[new] = names.get(old, old)
    return replace(plan, operations=mapped(plan.operations, Buffer, lambda b: names.get(b, b)))


# The kernels in which rows meet. In any other, a row's results depend on that row alone.
_MIXING = (
    *("attention", "attention_vjp", "neighbours", "first_rows", "pool"),
    *("history", "anderson_step", "polyak_step"),
)


def _runs(plan: Plan, breaks: tuple[str, ...]) -> list[range]:
    """The runs of operations on tokens alone, between those with these kernels."""

    def belongs(numbered: tuple[int, Operation]) -> bool:
        operation = numbered[1]
        on_tokens = all(one.rows == TOKENS for one in leaves(operation, Buffer))
        return on_tokens and operation.kernel.split()[0] not in breaks

    runs = ([*run] for kept, run in groupby(enumerate(plan.operations), belongs) if kept)
    return [range(run[0][0], run[-1][0] + 1) for run in runs]


def chains(plan: Plan) -> list[range]:
    """The runs of operations that any band of tokens can go through without the others."""
    return _runs(plan, _MIXING)


def fusions(plan: Plan) -> list[range]:
    """The runs within chains that read no packed weight, and so can go a few rows at a time.

    A norm's rows are then still in L1 when they are converted for the next product.
    """
    return [run for run in _runs(plan, (*_MIXING, "product")) if len(run) > 1]


def places(plan: Plan, alignment: int) -> dict[Buffer, tuple[str, int]]:
    """Each buffer's stretch of memory, and where in it the buffer starts, in elements for each row.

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
        alive = taken[stretch] = sorted(one for one in taken[stretch] if one[2] >= first)
        start, size = 0, -(-buffer.copies * buffer.width // alignment) * alignment
        for other_start, other_end, _ in alive:
            if other_start - start >= size:
                break
            start = other_end
        found[buffer] = stretch, start
        alive.append((start, start + size, last))
    return found
