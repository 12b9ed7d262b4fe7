"""Running a plan on the CPU from C++, on packed weights, with no Python between its operations."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Any

import numpy

from imkern.runtime.arrays import Array, DType, HostArray, as_numpy, cast
from imkern.runtime.compiled.processor import best, library, native_instructions
from imkern.runtime.compiled.snapshots import LINE, PackedWeight, copied, on_lines, pack, rooms
from imkern.runtime.container import threads
from imkern.runtime.engine.forward import plan_of
from imkern.runtime.engine.fusion import for_cpu
from imkern.runtime.engine.later_passes import with_later_passes_in_int8, with_solvers_in_int16
from imkern.runtime.engine.operations import TEXTS, TOKENS, Buffer, Matrix
from imkern.runtime.engine.packing import PRECISION_OF, packed
from imkern.runtime.engine.plan import Plan, chains, fusions, places
from imkern.runtime.engine.planner import Target
from imkern.runtime.engine.request import Inputs, Request
from imkern.runtime.engine.spec import (
    Embeddings,
    ModelSpec,
    Projection,
    Weight,
    leaves,
    mapped,
    outline,
)

PART_TOKENS = 1152
"""A larger request goes in parts of about this size, or of `THREAD_TOKENS` for each thread of
the team that takes one. That bounds the workspace, and is as fast."""
THREAD_TOKENS = 288
TEAM_TOKENS = 128
"""Each team reads all the weights for itself, so there is none for fewer tokens than this."""

# Each band reads all of a layer's weights again. That pays only where no matrix is larger than
# this, and where the arithmetic is slow enough to hide it, which AMX's is not.
_BAND_ROWS, _SMALL_MATRIX = 96, 2**20
_DTYPE_OF = {name: dtype for dtype, name in PRECISION_OF.items()}


@lru_cache(maxsize=16)
def _plan_of(outline: ModelSpec, products: DType) -> Plan:
    plan = plan_of(outline._replace(dtype=DType.FLOAT32), Target(products, DType.FLOAT32))
    # Beside AMX's bf16, converting the rows might cost more than 8 bits save.
    slow = products in (DType.BFLOAT16, DType.INT16) and "amx" not in best(PRECISION_OF[products])
    if slow and native_instructions("int8"):
        finer = with_solvers_in_int16(plan) if native_instructions("int16") else plan
        plan = with_later_passes_in_int8(finer)
    return packed(for_cpu(plan))


class Programs:
    """The weights of one model, packed once, and a program for each plan that it is given."""

    graphs: object = None

    def __init__(
        self, shapes: ModelSpec, arrays: Sequence[Array | Projection], precision: str, copy: bool
    ) -> None:
        """With `copy`, it shares no memory with the arrays. Packed weights never do."""
        self._products = _DTYPE_OF[precision]
        self._constants = dict(_constants(plan := self.plan(shapes), arrays, copy))
        self._programs: dict[int, tuple[Plan, Any]] = {}
        self._workspaces: list[HostArray] = []  # each thread that calls at the same time adds one
        largest = max(prod(matrix.shape) for matrix in plan.products)
        on_tiles = any("amx" in operation.instructions for operation in plan.operations)
        self._band_rows = _BAND_ROWS if largest <= _SMALL_MATRIX and not on_tiles else 0
        self._fused_rows = 16 if on_tiles else 8  # AMX's rows lie in groups of 16
        self._program(plan)

    def plan(self, outline: ModelSpec) -> Plan:
        return _plan_of(outline, self._products)  # type: ignore[arg-type]  # an outline has no arrays

    def _program(self, plan: Plan) -> Any:
        if id(plan) in self._programs:
            return self._programs[id(plan)][1]
        native, arrays = library(), [*plan.inputs.values(), *plan.outputs]
        starts = places(plan, LINE) | {own: (own.rows, n) for n, own in enumerate(arrays)}
        stops = [{run.start: run.stop for run in runs} for runs in (chains(plan), fusions(plan))]

        def lowered(value: Any) -> object:
            if not isinstance(value, Buffer):
                return self._constants.get(value)  # or a dtype, which the buffers have too
            (stretch, start), width = starts[value], value.width
            sizes = width, value.words or width, value.copies, start
            layout = value in arrays, value.scaled, value.group
            return native.Buffer(stretch, value.dtype.value, *sizes, *layout)

        next_words = self._next_words(plan)
        steps = [
            (
                f"{operation.kernel} {operation.instructions}".rstrip(),
                mapped(operation.values, (Buffer, Weight, Matrix, DType), lowered)
                | {"next": next_words.get(number)},
                plan.exits.get(number, number + 1),
                *(runs.get(number, 0) for runs in stops),
            )
            for number, operation in enumerate(plan.operations)
        ]
        rows = self._band_rows, self._fused_rows
        self._programs[id(plan)] = plan, native.Program(steps, [*map(lowered, arrays[1:])], *rows)
        return self._programs[id(plan)][1]

    def _next_words(self, plan: Plan) -> dict[int, HostArray]:
        """For each product, the words of the one after it, with a row for each block of outputs."""
        blocks: dict[int, HostArray] = {}
        for matrix, numbers in plan.products.items():
            weight = self._constants[matrix]
            assert isinstance(weight, PackedWeight)
            count = len(weight.scales) // library().packed.fp32.block_columns
            blocks |= dict.fromkeys(numbers, weight.words.reshape(count, -1))
        return {number: blocks[after] for number, after in pairwise(sorted(blocks))}

    def __call__(self, plan: Plan, inputs: Inputs, to_host: bool = True) -> tuple[HostArray, ...]:
        program, offsets, arrays = self._program(plan), inputs["offsets"], _arrays(plan, inputs)
        cuts, teams = parts_and_teams(offsets, count := threads())
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = numpy.empty(0)
        if len(workspace) < (size := program.workspace_size(offsets, cuts, teams, count)):
            workspace = numpy.empty(size, numpy.float32)
        program.run(offsets, cuts, teams, count, arrays, workspace)
        self._workspaces.append(workspace)
        return tuple(arrays[-len(plan.outputs) :])

    def profile(self, plan: Plan, inputs: Inputs) -> list[float]:
        """The seconds of each operation in one run, on one thread."""
        program, offsets = self._program(plan), inputs["offsets"]
        cuts, teams = parts_and_teams(offsets, 1)
        # It is filled, so that no operation pays for its pages.
        workspace = numpy.ones(program.workspace_size(offsets, cuts, teams, 1), numpy.float32)
        return [*program.profile(offsets, cuts, _arrays(plan, inputs), workspace)]


def _constants(
    plan: Plan, arrays: Sequence[Array | Projection], copy: bool
) -> Iterator[tuple[Weight | Matrix, HostArray | PackedWeight]]:
    """The weights that the plan reads, in the form that C++ reads."""

    def array(weight: Weight) -> HostArray:
        given = arrays[weight.number]
        return _projected(given) if isinstance(given, Projection) else as_numpy(given)

    for weight in dict.fromkeys(leaves(tuple(step.operands for step in plan.operations), Weight)):
        given, dtype = array(weight), DType.FLOAT32 if weight.dtype.is_float else weight.dtype
        if attention := plan.position_tables.get(weight):  # a packed weight for each head
            heads = numpy.split(given, attention["heads"].number)
            words = [pack([head.T], [], attention.instructions).words for head in heads]
            room = on_lines(len(heads) * len(words[0])).reshape(len(heads), -1)
            yield weight, numpy.stack(words, out=room)
        else:
            shares = not copy and given.flags.c_contiguous and given.flags.aligned
            yield weight, cast(given, dtype) if shares else copied(given, dtype)
    kinds = {
        matrix: plan.operations[uses[0]].instructions for matrix, uses in plan.products.items()
    }
    memory = rooms([(matrix.shape, instructions) for matrix, instructions in kinds.items()])
    for (matrix, instructions), room in zip(kinds.items(), memory, strict=True):
        blocks = [*map(array, matrix.weights)]
        biases = [array(bias) if bias else None for bias in matrix.biases]
        if matrix.transposed:
            blocks = [numpy.concatenate([cast(block, DType.FLOAT32) for block in blocks]).T]
        gains = (
            _gains([*map(array, matrix.norm)]) if matrix.norm and not matrix.dtype.is_float else 1.0
        )
        yield matrix, pack(blocks, biases, instructions, room, gains)


def _gains(parameters: Sequence[HostArray]) -> HostArray:
    """How far each channel of a norm's output stands out, to judge by its weight and bias.

    BERT's outliers are where those are large, and integers round better with them levelled.
    """
    sizes = numpy.linalg.norm([cast(part, DType.FLOAT32) for part in parameters], axis=0)
    middle = numpy.sort(sizes)[len(sizes) // 2]
    gains: HostArray = numpy.clip(sizes / (middle or 1.0), 1, 16)
    return gains


def _projected(projection: Projection) -> HostArray:
    """By a program of its own, so that a file and a live model give the same bits."""
    table, norm, dense = projection
    embeddings = Embeddings(table, steps=(norm, dense) if norm else (dense,))
    shapes, arrays = outline(ModelSpec(table.shape[1], DType.FLOAT32, embeddings, ()))
    run, rows = Programs(shapes, arrays, "fp32", copy=True), numpy.arange(len(table))
    plan = run.plan(shapes)
    return run(plan, Request(numpy.array([0, len(rows)]), rows).inputs(shapes, plan))[0].T


def _arrays(plan: Plan, inputs: Inputs) -> list[HostArray]:
    """The inputs after the offsets, and then room for the outputs."""
    if "vectors" in inputs:
        vectors = cast(as_numpy(inputs["vectors"]), DType.FLOAT32)
        inputs = inputs | {"vectors": vectors if vectors.flags.carray else vectors.copy()}
    rows = {TEXTS: len(inputs["offsets"]) - 1, TOKENS: inputs["offsets"][-1]}
    outputs = [numpy.empty((rows[own.rows], own.width), numpy.float32) for own in plan.outputs]
    return [*(inputs[name] for name in plan.inputs), *outputs][1:]


def parts_and_teams(offsets: HostArray, threads: int) -> tuple[list[int], int]:
    """The numbers of the texts at which a request is cut, and how many teams take the parts.

    A team takes whole texts through the whole model, and waits for no thread outside it.
    """
    texts, tokens = len(offsets) - 1, int(offsets[-1])
    if texts < 2 or tokens == 0:
        return [0, texts], 1
    longest = int((offsets[1:] - offsets[:-1]).max())
    with_room = 2 * THREAD_TOKENS * threads // longest  # each team has room for the longest text
    teams = max(min(threads, tokens // max(TEAM_TOKENS, longest), with_room), 1)
    size = min(PART_TOKENS, THREAD_TOKENS * threads // teams)
    parts = -(-tokens // (size * teams)) * teams
    middles = (offsets[1:] + offsets[:-1]) * parts
    cuts = middles.searchsorted(numpy.arange(2, 2 * parts, 2) * tokens)
    return sorted({0, *cuts.tolist(), texts}), teams
