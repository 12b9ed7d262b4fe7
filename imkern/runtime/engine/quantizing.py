"""Rewriting a plan for the interpreter's int8 products, which read rotated and rounded rows."""

from collections.abc import Iterator

from imkern.runtime.arrays import DType
from imkern.runtime.contract import Branches
from imkern.runtime.engine.fusion import with_pairs_joined, without_unread
from imkern.runtime.engine.operations import Buffer, Kernel, Operation
from imkern.runtime.engine.plan import Plan


def with_quantized_rows(plan: Plan) -> Plan:
    """An operation before each int8 product quantizes its rows."""
    return plan.with_operations(part for whole in plan.operations for part in _quantized(whole))


def _quantized(product: Operation) -> Iterator[Operation]:
    matrix = product.operands.get("matrix")
    if matrix is None or matrix.dtype is not DType.INT8:
        yield product
        return
    name, matrix = ("dy", matrix.for_transposes()) if "dy" in product.operands else ("x", matrix)
    x, origin = product[name], product.operands.get("origin")
    rows = Buffer(f"{x.name}q", x.rows, x.width, DType.INT8, scaled=True)
    yield Operation(Kernel.QUANTIZE, x=x, origin=origin, reader=matrix, quantized=rows)
    yield product.changed(matrix=matrix, **{name: rows}, **({"origin": None} if origin else {}))


def with_quantizing_norms(plan: Plan) -> Plan:
    """On a GPU, a norm quantizes its rows while it holds them, and may then store no others."""
    plan = with_pairs_joined(plan, _without_cast, only_reader=True)
    return without_unread(with_pairs_joined(plan, _with_norm, only_reader=False))


def _without_cast(cast: Operation, quantize: Operation) -> Operation | None:
    if (cast.kernel, quantize.kernel) != (Kernel.CAST, Kernel.QUANTIZE):
        return None
    is_state = cast["x"].dtype is DType.FLOAT32 and cast["y"] is quantize["x"]
    return quantize.changed(x=cast["x"]) if is_state else None


def _with_norm(norm: Operation, quantize: Operation) -> Operation | None:
    if norm.kernel is Kernel.ADD_NORM:
        s, total, y = norm["s"], None, norm["y"].state or norm["y"].operand
    elif norm.kernel is Kernel.PRE_NORM:
        s, (total, y) = Branches(norm["skip"], norm["branch"]), norm["y"]
    else:
        return None
    if quantize.kernel is not Kernel.QUANTIZE or quantize["x"] is not y:
        return None
    kept = {name: quantize[name] for name in ("origin", "reader", "quantized")}
    results = {"normed": norm["normed"], "total": s.branch and total, "y": y}
    return Operation(Kernel.NORM_QUANTIZE, s=s, norm=norm["norm"], **kept, **results)
