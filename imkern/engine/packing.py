"""Rewriting a plan for the CPU's packed weights, and packing them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy

from imkern.arrays import DType, HostArray, cast
from imkern.engine.plan import Buffer, Matrix, Operation, Plan, in_place, with_skips_in_products
from imkern.engine.spec import Weight, leaves, mapped
from imkern.kernels.processor import INSTRUCTIONS, best, for_attention, library
from imkern.kernels.snapshots import LINE, PackedWeight, copied, on_lines, pack

_NATIVE_BF16 = INSTRUCTIONS["bf16"][:-1]


class Bf16Rows(NamedTuple):
    """A buffer whose words hold two values each. `group` is that of `WordRows` in words.h."""

    words: Buffer
    columns: int
    group: int


class PackedModel:
    """The weights that a plan reads, in the form that C++ reads."""

    def __init__(
        self, array: Callable[[Weight], HostArray], plan: Plan, precision: str, copy: bool
    ) -> None:
        """With `copy`, it shares no memory with the arrays. Packed weights never do."""
        self.constants: dict[Weight, HostArray] = {}
        self._packed: dict[tuple[Matrix, bool], PackedWeight] = {}  # by whether it is transposed
        self._precision, self._attention = precision, for_attention(precision)
        for table, heads in plan.position_tables.items():
            self.constants[table] = self._by_head(array(table), heads)
        for weight in dict.fromkeys(leaves(plan.operations, Weight)):
            if weight not in self.constants:
                dtype, given = (
                    DType.FLOAT32 if weight.dtype.is_float else weight.dtype,
                    array(weight),
                )
                shares = not copy and given.flags.c_contiguous
                self.constants[weight] = cast(given, dtype) if shares else copied(given, dtype)
        for matrix, uses in plan.products.items():
            blocks, instructions = [*map(array, matrix.weights)], self._instructions(matrix)
            biases = [
                cast(array(bias), DType.FLOAT32) if bias else numpy.zeros(len(block), numpy.float32)
                for block, bias in zip(blocks, matrix.biases, strict=True)
            ]
            bias = numpy.concatenate(biases) if any(matrix.biases) else None
            self._packed[matrix, False] = pack(blocks, bias, instructions)
            if any(plan.operations[number].kernel == "transpose" for number in uses):
                whole = numpy.concatenate([cast(block, DType.FLOAT32) for block in blocks])
                self._packed[matrix, True] = pack([whole.T], None, instructions)

    def _by_head(self, table: HostArray, heads: int) -> HostArray:
        """[hidden, buckets] as a packed weight for each head, with an output for each bucket."""
        words = [pack([own.T], None, self._attention).words for own in numpy.split(table, heads)]
        return numpy.stack(words, out=on_lines(heads * len(words[0])).reshape(heads, -1))

    def _instructions(self, matrix: Matrix) -> str:
        return best(self._precision if matrix.in_layer else "fp32")

    def rewritten(self, plan: Plan) -> Plan:
        """Products and attention name their instructions, and a product's rows are converted."""
        plan = in_place(with_skips_in_products(plan))
        narrow, numbers = dict(self._narrowed(plan)), count(-1, -1)

        def packed(operation: Operation) -> Iterator[Operation]:
            kernel, inputs, out = mapped(operation, Buffer, lambda one: narrow.get(one, one))
            if kernel == "attention":  # whose VJP makes its own softmax, and needs no statistic
                yield Operation(f"attention {self._attention}", inputs, out.context)
            elif isinstance(inputs[0], Matrix):
                yield from product(inputs[0], kernel, inputs[1:], out)
            elif kernel != "history":  # which only allocates
                yield operation

        def product(matrix: Matrix, kernel: str, inputs: Any, out: Any) -> Iterator[Operation]:
            rows, (words, bias, *columns) = inputs[0], self._packed[matrix, kernel == "transpose"]
            instructions = self._instructions(matrix)
            terms = rows.columns if isinstance(rows, Bf16Rows) else rows.width
            skip, activated, rough = inputs[-1], None, False
            if kernel == "apply_gelu":
                skip, rough = None, self._precision != "fp32" and not out[0]
                out, activated = out[0] or out[1], None if rough else out[1]
            elif kernel == "apply" and not inputs[1]:
                bias = None
            if isinstance(rows, Bf16Rows) and instructions in _NATIVE_BF16:
                rows = rows.words
            elif instructions != "fp32":
                kind = leaves(rows, Buffer)[0].rows
                width = getattr(library().packed, instructions).converted_width(terms)
                rows = Buffer(next(numbers), kind, width, DType.FLOAT32)
                yield Operation(f"convert {instructions}", inputs[:1], rows)
            given = (words, bias, *columns), rows, terms, skip, rough
            yield Operation(f"product {instructions}", given, (out, activated))

        return replace(plan, operations=tuple(new for op in plan.operations for new in packed(op)))

    def _narrowed(self, plan: Plan) -> Iterator[tuple[Buffer, Bf16Rows]]:
        """The results that are written in bf16, since their only reader would round them anyway."""
        readers = defaultdict(list)
        for operation in plan.operations:
            for buffer in leaves(operation.inputs, Buffer):
                readers[buffer].append(operation)
        for operation in plan.operations if self._precision != "fp32" else ():
            buffer, *others = leaves(operation.results, Buffer)
            if others or len(readers[buffer]) != 1 or buffer.width % (2 * LINE):
                continue
            reader, group = readers[buffer][0], 1
            pair = operation.kernel, reader.kernel
            if pair in (("attention", "apply"), ("apply_gelu", "apply")):
                if (instructions := self._instructions(reader.inputs[0])) in _NATIVE_BF16:
                    group = getattr(library().packed, instructions).group
            elif pair != ("apply", "attention") or self._attention == "fp32":
                continue
            attentions = [one for one in (operation, reader) if one.kernel == "attention"]
            if any(one.results.context.width // one.inputs[1].number % LINE for one in attentions):
                continue
            lines = buffer.width // (2 * LINE) | 1  # odd, so that rows meet every set of a cache
            yield buffer, Bf16Rows(replace(buffer, width=lines * LINE), buffer.width, group)
