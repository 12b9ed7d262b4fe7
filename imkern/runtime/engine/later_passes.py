"""The rewrite that takes a solver's later passes from 16 bits to 8.

A step moves h by little, so a later pass multiplies only the change of each product's input:

    W x + b = (W x₀ + b) + W (x - x₀)

x₀ is the input in the last pass that has all 16 bits. Rounding then errs by a share of the change,
and not of x. Transposes give only a step's direction, so they take 8 bits as they are.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from imkern.runtime.arrays import DType
from imkern.runtime.engine.operations import Buffer, Kernel, Matrix, Operation
from imkern.runtime.engine.plan import Plan


def with_solvers_in_int16(plan: Plan) -> Plan:
    """Full passes that err less than bf16 leave room for the later passes' error."""
    matrices = [step["matrix"] for step in plan.operations if "matrix" in step.values]
    uses = Counter(map(id, matrices))
    finer = {id(own): replace(own, dtype=DType.INT16) for own in matrices if uses[id(own)] > 1}
    return plan.with_operations(
        operation.changed(matrix=matrix)
        if (matrix := finer.get(id(operation.values.get("matrix"))))
        else operation
        for operation in plan.operations
    )


def with_later_passes_in_int8(plan: Plan) -> Plan:
    """A descent keeps two full passes, and Anderson's method four, since its first steps are long.

    With one fewer, RoBERTa erred more than with every pass in bf16. A solver that stops at a
    tolerance keeps all its bits, or it might stop elsewhere.
    """
    andersons = [step for step in plan.operations if step.kernel is Kernel.ANDERSON_STEP]
    if any(step["tol"] for step in andersons):
        return plan

    def narrow(matrix: Matrix) -> Matrix:
        return replace(matrix, dtype=DType.INT8)

    writes = Counter(buffer for operation in plan.operations for buffer in {*operation.writes})
    new = {
        operation: [operation.changed(matrix=narrow(operation["matrix"]))]
        for operation in plan.operations
        if operation.kernel is Kernel.TRANSPOSE
    }
    for last_full, *later in _passes(plan, 4 if andersons else 2):
        x, (z, m) = last_full["x"], _results(last_full)
        z = z or replace(m, name=f"{m.name}z")
        # What is changed in place later needs a copy.
        copies = {own: replace(own, name=f"{own.name}k") for own in (x, z) if writes[own] > 1}
        new[last_full] = [last_full.changed(z=z) if m else last_full]
        new[last_full] += [
            Operation(Kernel.CAST, x=own, dtype=own.dtype, y=copy) for own, copy in copies.items()
        ]
        start = {"origin": copies.get(x, x), "skip": copies.get(z, z)}
        for product in later:
            matrix, (z, m) = narrow(product["matrix"]), _results(product)
            new[product] = [
                Operation(Kernel.APPLY_CHANGE, matrix=matrix, x=product["x"], z=z, m=m, **start)
            ]
    return plan.with_operations(part for old in plan.operations for part in new.get(old, [old]))


def _passes(plan: Plan, full: int) -> Iterator[list[Operation]]:
    """For each product of each solver: its last full pass, and the later ones.

    The layers of an ALBERT have equal matrices, but the planner gives each its own objects. A
    product that adds a skip has no result of its own to start from.
    """
    uses = defaultdict(list)
    for operation in plan.operations:
        if operation.kernel in (Kernel.APPLY, Kernel.APPLY_GELU) and not operation.operands.get(
            "skip"
        ):
            uses[id(operation["matrix"])].append(operation)
    return (passes[full - 1 :] for passes in uses.values() if len(passes) > full)


def _results(product: Operation) -> tuple[Buffer, Buffer]:
    """W x + b, and its GELU. Either may be None."""
    return product.values.get("y") or product["z"], product.values.get("m")  # type: ignore[return-value]
