"""The rewrites that join a plan's operations or drop their results. No back end does that."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from imkern.runtime.contract import Branches, DeferredNorm
from imkern.runtime.engine.operations import Buffer, Kernel, Operation, Slot, by_slot
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.spec import mapped


def without_unread(plan: Plan) -> Plan:
    """Returns the plan without the inputs and the optional results that nothing reads."""
    read = {*plan.outputs, *(buffer for operation in plan.operations for buffer in operation.reads)}

    def needed(slot: Slot, buffer: Buffer) -> Buffer | None:
        return None if slot.optional and buffer not in read else buffer

    def lighter(operation: Operation) -> Operation:
        if read.issuperset(operation.writes):
            return operation
        results = operation.kernel.results.items()
        return operation.changed(**{n: by_slot(slot, operation[n], needed) for n, slot in results})

    inputs = {name: b for name, b in plan.inputs.items() if b in read or name == "offsets"}
    kept = (operation for operation in map(lighter, plan.operations) if operation.writes)
    return replace(plan, inputs=inputs, operations=tuple(kept))


def for_cpu(plan: Plan) -> Plan:
    return _in_place(_with_skips_in_products(plan))


def _with_skips_in_products(plan: Plan) -> Plan:
    """A product fetches the skip under its arithmetic, where the norm after it would wait."""
    operations = list(plan.operations)
    for number, (product, norm) in enumerate(pairwise(plan.operations)):
        if (product.kernel, norm.kernel) != (Kernel.APPLY, Kernel.ADD_NORM) or product["skip"]:
            continue
        skip, branch = norm["s"]
        if branch is product["y"] and plan.dies_at(branch, number + 1):
            operations[number] = product.changed(skip=skip)
            operations[number + 1] = norm.changed(s=Branches(branch, None))  # type: ignore[arg-type]
    return plan.with_operations(operations)


def _in_place(plan: Plan) -> Plan:
    """Returns the plan in which a sum or its norm overwrites a term that nothing reads again.

    So one buffer carries the skip path through a layer, and less memory passes through the cache.
    """
    names: dict[Buffer, Buffer] = {}
    for number, operation in enumerate(plan.operations):
        if operation.kernel is Kernel.APPLY and operation["skip"] is not operation["x"]:
            old, new = operation["skip"], operation["y"]
        elif operation.kernel is Kernel.ADD_NORM:
            old, new = operation["s"].skip, operation["y"].state
        else:
            continue
        if plan.dies_at(old, number) and new in plan.lifetimes:
            names[new] = names.get(old, old)
    return plan.with_operations(
        operation.changed(**mapped(operation.values, Buffer, lambda own: names.get(own, own)))
        for operation in plan.operations
    )


def for_gpu(plan: Plan) -> Plan:
    """There each operation costs a launch, and each stored value a trip to memory."""
    plan = plan.with_operations(part for whole in plan.operations for part in _in_two(whole))
    return with_pairs_joined(without_unread(_with_deferred_norms(plan)), _joined, only_reader=True)


def with_stored_slopes(plan: Plan) -> Plan:
    """Where only its VJP reads GELU's input, the product stores GELU's slope there instead.

    Its epilogue has Φ(z) already, and the VJP's epilogue is left with one multiplication.
    """
    vjp = Kernel.TRANSPOSE_GELU_VJP
    slopes = {operation["z"] for operation in plan.operations if operation.kernel is vjp}
    for operation in plan.operations:
        if operation.kernel is not vjp:
            slopes -= {*operation.reads}
        if operation.kernel not in (Kernel.APPLY_GELU, Kernel.APPLY_CHANGE):
            slopes -= {*operation.writes}

    def rewritten(old: Operation) -> Operation:
        if (z := old.values.get("z")) not in slopes:
            return old
        if old.kernel is vjp:
            kept = {name: old[name] for name in ("matrix", "dy", "dz")}
            return Operation(Kernel.TRANSPOSE_TIMES, **kept, factor=z)
        kept = {name: old.values.get(name) for name in ("matrix", "x", "skip", "m")}
        return Operation(Kernel.APPLY_GELU_SLOPE, **kept, slope=z)

    return plan.with_operations(map(rewritten, plan.operations))


def with_pairs_joined(
    plan: Plan, join: Callable[[Operation, Operation], Operation | None], *, only_reader: bool
) -> Plan:
    """Returns the plan with one operation for each two in a row for which `join` gives one.

    With `only_reader`, it is asked only where the second alone reads all that the first writes.
    """
    operations: list[Operation] = []
    for number, operation in enumerate(plan.operations):
        links = {*operations[-1].writes} if operations else set()
        alone = all(link in operation.reads and plan.dies_at(link, number) for link in links)
        joined = join(operations[-1], operation) if links and (alone or not only_reader) else None
        operations[len(operations) - bool(joined) :] = [joined or operation]
    return plan.with_operations(operations)


def _in_two(step: Operation) -> Iterator[Operation]:
    """A descent's step as its slope, which the product before it can give, and its update."""
    if step.kernel not in (Kernel.FIXED_STEP, Kernel.POLYAK_STEP):
        yield step
        return
    r, squares = step["residual"] if step.kernel is Kernel.POLYAK_STEP else (step["r"], None)
    g, shares = replace(r, name=f"{r.name}g"), Buffer(f"{r.name}s", r.rows, 1, r.dtype.state)
    yield Operation(Kernel.SLOPE, r=r, dh=step["dh"], field=step["field"], g=g, shares=shares)
    kept = {name: step.values.get(name) for name in ("lr", "sequences", "after")}
    yield Operation(Kernel.UPDATE, h=step["h"].state, g=g, squares=squares, shares=shares, **kept)


def _with_deferred_norms(plan: Plan) -> Plan:
    """A kernel that can computes a norm's state again from its terms, so that none stores it."""
    norms: dict[Buffer, DeferredNorm] = {}

    def depth(value: object) -> int:
        return 1 + depth(value.skip) if isinstance(value, DeferredNorm) else 0

    def deferred(slot: Slot, buffer: Buffer) -> Buffer | DeferredNorm:
        return norms[buffer] if 0 < depth(norms.get(buffer)) <= slot.deferred else buffer

    def rewritten(old: Operation) -> Operation:
        operands = old.kernel.operands.items()
        new = old.changed(**{name: by_slot(slot, old[name], deferred) for name, slot in operands})
        if new.kernel is Kernel.ADD_NORM:
            norms[new["y"].state] = DeferredNorm(new["s"].skip, new["s"].branch, new["norm"])
        return new

    return plan.with_operations(map(rewritten, plan.operations))


def _joined(first: Operation, second: Operation) -> Operation | None:
    """One operation for two, of which the second alone reads what the first writes."""
    both = first.operands | second.values

    def joint(kernel: Kernel, **others: Any) -> Operation:
        taken = {name: both.get(name) for name in (*kernel.operands, *kernel.results)}
        return Operation(kernel, **taken | others)

    match first.kernel, second.kernel:
        case Kernel.APPLY, Kernel.ACTIVATE if first["bias"] and not first["skip"]:
            return (
                None if second["gated"] else joint(Kernel.APPLY_ACTIVATED, activation=both["name"])
            )
        case Kernel.EMBED, Kernel.LAYER_NORM if not second["skip"]:
            return joint(Kernel.EMBED_NORM, dtype=second["y"].dtype)
        case Kernel.EMBED_NORM, Kernel.CAST if first["dtype"] is first["dtype"].state:
            return joint(Kernel.EMBED_NORM)
        case Kernel.ADD_NORM, Kernel.CAST if second["dtype"] is first["s"].branch.dtype:
            return first.changed(y=first["y"]._replace(state=None, operand=second["y"]))
        case Kernel.TRANSPOSE, Kernel.GELU_VJP if not first["into"]:
            return joint(Kernel.TRANSPOSE_GELU_VJP)
        case Kernel.TRANSPOSE, Kernel.SLOPE:
            return joint(Kernel.TRANSPOSE_SLOPE)
    return None
