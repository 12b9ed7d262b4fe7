"""Rewriting a plan for the CPU's packed weights, whose products read rows of 32-bit words."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from imkern.runtime.arrays import DType
from imkern.runtime.compiled.processor import (
    WINOGRAD_WIDTH,
    best,
    for_attention,
    library,
    native_instructions,
)
from imkern.runtime.compiled.snapshots import LINE
from imkern.runtime.contract import Attended
from imkern.runtime.engine.operations import Buffer, Kernel, Operation
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.spec import Weight, mapped

PRECISION_OF = {
    DType.FLOAT32: "fp32",
    DType.BFLOAT16: "bf16",
    DType.INT16: "int16",
    DType.INT8: "int8",
}
_NATIVE_BF16 = "amx_bf16", "avx512_bf16"


class _Unpacked(Weight):
    """A table of positions as attention's VJP reads it. Its forward pass reads a packed one."""


def _unpacked(table: Weight) -> Weight:
    return _Unpacked(table.number, table.shape, table.dtype, table.device)


def _instructions(operation: Operation) -> str:
    if operation.kernel is Kernel.ATTENTION:
        tables = (relative := operation["heads"].relative) and (relative.keys or relative.queries)
        return for_attention(PRECISION_OF[operation["heads"].dtype], bool(tables))
    matrix = operation["matrix"]
    return best(PRECISION_OF[matrix.dtype], min(matrix.shape) >= WINOGRAD_WIDTH)


def _is_finer_than_bf16(operation: Operation) -> bool:
    return _instructions(operation).endswith(("fp32", "int16"))


def packed(plan: Plan) -> Plan:
    """Products and attention name their instructions, and a product's rows are converted."""
    narrow = dict(_narrowed(plan))

    def lowered(operation: Operation) -> Iterator[Operation]:
        values = mapped(operation.values, Buffer, lambda buffer: narrow.get(buffer, buffer))
        if "matrix" in values:
            yield from _product(_instructions(operation), **values)
        elif operation.kernel is Kernel.ATTENTION:  # whose VJP makes its own softmax
            values["out"] = values["out"]._replace(lse=None)
            yield Operation(Kernel.ATTENTION, _instructions(operation), **values)
        elif operation.kernel is Kernel.ATTENTION_VJP:
            # It gives only a step's direction, so bf16 will do under int16 too.
            rounding = values["heads"].dtype is not DType.FLOAT32 and native_instructions("bf16")
            values["out"] = Attended._make((None, None))
            values["heads"] = mapped(values["heads"], Weight, _unpacked)
            yield Operation(Kernel.ATTENTION_VJP, rounding or "", **values)
        else:
            yield operation

    return plan.with_operations(new for old in plan.operations for new in lowered(old))


def _product(instructions: str, **given: Any) -> Iterator[Operation]:
    matrix, origin = given["matrix"], given.get("origin")
    if "dy" in given:
        matrix = matrix.for_transposes()
        given = {"x": given["dy"], "bias": False, "skip": given["into"], "y": given["dx"]}
    approximate = "m" in given and not given["z"] and matrix.dtype is not DType.FLOAT32
    if "m" in given:
        exact = None if approximate else given["m"]
        added = {"bias": not origin, "skip": given.get("skip")}
        given = {"x": given["x"], "y": given["z"] or given["m"], "activated": exact} | added
    x, dtype = given["x"], matrix.dtype
    if instructions != "fp32" and not (x.words and instructions in _NATIVE_BF16):
        kernel = getattr(library().packed, instructions)
        layout = kernel.scaled, kernel.converted_width(x.width), kernel.group
        given["x"] = Buffer(f"{x.name}c", x.rows, x.width, dtype, 1, *layout)
        yield Operation(
            Kernel.CONVERT, instructions, x=x, origin=origin, reader=matrix, y=given["x"]
        )
    given |= {"matrix": matrix, "approximate_gelu": approximate}
    yield Operation(Kernel.PRODUCT, instructions, **given)


def _narrowed(plan: Plan) -> Iterator[tuple[Buffer, Buffer]]:
    """The results that are written in bf16, since their only reader would round them anyway."""
    readers = defaultdict(list)
    for operation in plan.operations:
        for buffer in operation.reads:
            readers[buffer].append(operation)
    apply, gelu, attention = Kernel.APPLY, Kernel.APPLY_GELU, Kernel.ATTENTION
    pairs = (attention, apply), (gelu, apply), (apply, attention)
    for writer in plan.operations:
        buffer, *others = writer.writes
        if others or len(readers[buffer]) != 1 or buffer.width % (2 * LINE):
            continue
        reader = readers[buffer][0]
        if (writer.kernel, reader.kernel) not in pairs or buffer is reader.operands.get("skip"):
            continue
        instructions = _instructions(reader)
        if _is_finer_than_bf16(reader) or (writer.kernel is gelu and _is_finer_than_bf16(writer)):
            continue
        attentions = [own for own in (writer, reader) if own.kernel is attention]
        if any(own["out"].context.width // own["heads"].number % LINE for own in attentions):
            continue
        as_it_is = reader.kernel is apply and instructions in _NATIVE_BF16
        group = getattr(library().packed, instructions).group if as_it_is else 1
        lines = buffer.width // (2 * LINE) | 1  # odd, so that rows meet every set of a cache
        yield buffer, replace(buffer, dtype=DType.BFLOAT16, words=lines * LINE, group=group)
