"""The operations of a plan: what each reads and writes, and whether rows meet in it.

An operation that breaks its declaration cannot be made, so a wrong rewrite fails at once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple, Self

from imkern.runtime.arrays import DType
from imkern.runtime.contract import (
    Attended,
    Branches,
    DeferredNorm,
    DualPrecision,
    Field,
    Heads,
    History,
    Norm,
    Normed,
    Polyak,
    Residual,
    Rotary,
)
from imkern.runtime.engine.spec import Weight, leaves

TOKENS, TEXTS = "tokens", "texts"


class PlanError(RuntimeError):
    """A schedule or a rewrite made a plan that cannot run. It is never the user's fault."""


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    rows: str  # TOKENS or TEXTS: it has a row for each of a call's
    width: int
    dtype: DType
    copies: int = 1  # of that matrix, as in Anderson's history
    scaled: bool = False  # whether each row is rotated, and carries its `Scaling`: see rotation.h
    words: int = 0  # of 32 bits that a row takes, if it is laid out as `WordRows` in words.h
    group: int = 1  # likewise

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True)
class Matrix:
    """The weight of a product, which joins these blocks of rows."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight | None, ...]
    dtype: DType  # in which it multiplies. Two products may take one weight in two precisions
    norm: tuple[Weight, ...] = ()  # the weight and any bias of the norm whose output it takes
    transposed: bool = False

    def for_transposes(self) -> Matrix:
        return replace(self, biases=(), norm=(), transposed=True)

    @property
    def shape(self) -> tuple[int, int]:
        """Its outputs and its inputs."""
        shape = sum(weight.shape[0] for weight in self.weights), self.weights[0].shape[1]
        return shape[::-1] if self.transposed else shape

    def __repr__(self) -> str:
        return f"{'+'.join(map(repr, self.weights))}{'ᵀ' * self.transposed} in {self.dtype!r}"


# A buffer's precision. KEPT is for derivatives, and is the operands' if the target is narrow.
STATE, OPERAND, KEPT, LIKE_INPUT, INDEX = "state", "operand", "kept", "like input", "index"
OUTPUTS, INPUTS = "outputs", "inputs"


class Slot(NamedTuple):
    """A place for a buffer. One of the OPERAND kind takes any floats."""

    kind: str
    # A multiple of the operation's width, 0 for one number, a size of its matrix, or None for any.
    width: int | str | None = 1
    rows: str | None = None  # by default, the same as the operation's other buffers
    optional: bool = False  # a result is then left out if nothing reads it
    twin: bool = False  # a result that repeats the last full one, and is that if their dtypes agree
    deferred: int = 0  # how many nested `DeferredNorm`s a GPU's kernel computes in its place
    packed: bool = False  # whether it may be laid out in words, and scaled


# They stand in the contract's named tuples too, whose fields are typed as tensors.
_slot: Callable[..., Any] = Slot
_X, _STATE, _ANY = _slot(OPERAND), _slot(STATE), _slot(OPERAND, None)
_MAYBE, _PER_ROW, _TWIN = _slot(OPERAND, optional=True), _slot(STATE, 0), _slot(OPERAND, twin=True)
_QKV, _LAYER = _slot(OPERAND, 3), _slot(OPERAND, deferred=2)
_INDEX, _SEQUENCES = _slot(INDEX, 0, TOKENS), _slot(INDEX, 0, TEXTS)
_DUAL, _COTANGENTS = DualPrecision(_STATE, _TWIN), Branches(_slot(KEPT), _TWIN)
_SPARE_DUAL = DualPrecision(_STATE._replace(optional=True), _TWIN._replace(optional=True))
_SUM, _RESIDUAL = Branches(_slot(OPERAND, deferred=1), _MAYBE), Residual(_slot(KEPT), _PER_ROW)
_NORMED = Normed(_slot(KEPT, optional=True), _slot(STATE, 0, optional=True))
_ATTENDED = Attended(_slot(OPERAND, packed=True, optional=True), _slot(STATE, None, optional=True))
_HISTORY = History(_slot(KEPT), _STATE, _slot(STATE, None, TEXTS))
_ROTARY = Rotary(_slot(STATE, None), _slot(STATE, None))
_IN, _OUT = _slot(OPERAND, INPUTS), _slot(LIKE_INPUT, OUTPUTS)
_SPARE_OUT, _DX = _OUT._replace(optional=True), _slot(LIKE_INPUT, INPUTS)
_PRODUCT = {"matrix": Matrix, "x": _IN._replace(packed=True)}
_TRANSPOSE = {"matrix": Matrix, "dy": _OUT._replace(packed=True)}
_PACKED, _FOR_READER = _X._replace(packed=True), {"origin": _MAYBE, "reader": Matrix}
_INTO = {"into": _IN._replace(optional=True)}
_EMBED = {"start": _slot(STATE, optional=True), "lookups": tuple}
_TURN = {"h": _STATE, "x": _X}
_STEP = {"dh": _X, "field": Field, "lr": float}

ROW_BY_ROW, MIXES_ROWS = False, True


class Kernel(Enum):
    """Whether a row's results depend on other rows, then the operands, and then the results.

    The names and the operands' order are those of `kernels.contract`, or of a back end's function.
    """

    def __new__(cls, *declaration: object) -> Self:
        kernel = object.__new__(cls)
        kernel._value_ = len(cls.__members__)
        return kernel

    def __init__(
        self, mixes_rows: bool, operands: Mapping[str, object], results: Mapping[str, object]
    ) -> None:
        self.mixes_rows, self.operands, self.results = mixes_rows, operands, results
        self.function = self.name.lower()

    def __str__(self) -> str:
        return self.function

    # Around the layers.
    CAST = ROW_BY_ROW, {"x": _X, "dtype": DType}, {"y": _X}
    EMBED = ROW_BY_ROW, _EMBED, {"y": _STATE}
    ANGLES = (
        ROW_BY_ROW,
        {"positions": _INDEX, "frequencies": Weight, "factor": float, "dtype": DType},
        {"rotary": _ROTARY},
    )
    LAYER_NORM = ROW_BY_ROW, {"x": _STATE, "skip": _MAYBE, "norm": Norm}, {"y": _STATE}
    NORMALIZE = ROW_BY_ROW, {"x": _STATE}, {"y": _STATE}
    NEIGHBOURS = (
        MIXES_ROWS,
        {"x": _STATE, "sequences": _SEQUENCES, "places": _INDEX, "radius": int},
        {"y": _slot(STATE, None)},
    )
    POOL = (
        MIXES_ROWS,
        {"x": _STATE, "sequences": _SEQUENCES}
        | {"skipped": _SEQUENCES._replace(optional=True), "modes": tuple},
        {"y": _slot(STATE, None, TEXTS)},
    )
    FIRST_ROWS = MIXES_ROWS, {"x": _X, "sequences": _SEQUENCES}, {"y": _slot(LIKE_INPUT, 1, TEXTS)}

    # A layer's forward pass.
    APPLY = ROW_BY_ROW, _PRODUCT | {"bias": bool, "skip": _SPARE_OUT}, {"y": _OUT}
    APPLY_GELU = ROW_BY_ROW, _PRODUCT, {"z": _SPARE_OUT, "m": _OUT}
    ROTATE = ROW_BY_ROW, {"into": _QKV, "rotary": _ROTARY, "sign": int}, {"qkv": _QKV}
    ATTENTION = MIXES_ROWS, {"qkv": _QKV._replace(packed=True), "heads": Heads}, {"out": _ATTENDED}
    ACTIVATE = ROW_BY_ROW, {"z": _X, "name": str, "gated": bool}, {"m": _ANY}
    ADD_NORM = (
        ROW_BY_ROW,
        {"s": _SUM, "norm": Norm},
        {"y": _SPARE_DUAL, "normed": _NORMED},
    )
    PRE_NORM = (
        ROW_BY_ROW,
        {"skip": _X, "branch": _MAYBE, "norm": Norm, "operand": DType},
        {"y": Branches(_X, _X), "normed": _NORMED},
    )

    # Its VJP, and the turn to that.
    TRANSPOSE = ROW_BY_ROW, _TRANSPOSE | _INTO, {"dx": _DX}
    ATTENTION_VJP = (
        MIXES_ROWS,
        {"qkv": _QKV, "out": _ATTENDED, "dcontext": _X, "heads": Heads},
        {"dqkv": _QKV},
    )
    GELU_VJP = ROW_BY_ROW, {"z": _X, "dm": _X}, {"dz": _X}
    ACTIVATE_VJP = ROW_BY_ROW, {"z": _X, "dm": _ANY, "name": str, "gated": bool}, {"dz": _X}
    ADD_NORM_VJP = (
        ROW_BY_ROW,
        {"normed": _NORMED, "dy": _X, "norm": Norm, "operand": DType},
        {"ds": _COTANGENTS},
    )
    PRE_NORM_VJP = (
        ROW_BY_ROW,
        {"normed": _NORMED, "dy": Branches(_X, _X), "norm": Norm},
        {"ds": _COTANGENTS},
    )
    RESIDUAL = (
        ROW_BY_ROW,
        {"s": _SUM} | _TURN | {"norm": Norm, "field": Field},
        {"residual": _RESIDUAL, "normed": _NORMED, "ds": _COTANGENTS},
    )
    BARE_RESIDUAL = (
        ROW_BY_ROW,
        {"y": _X} | _TURN | {"field": Field, "operand": DType},
        {"residual": _RESIDUAL, "r": _TWIN},
    )

    # The solvers' steps.
    EXPLICIT_STEP = (
        ROW_BY_ROW,
        {"y": _LAYER, "x": _X, "field": Field, "operand": DType},
        {"after": _DUAL},
    )
    HISTORY = MIXES_ROWS, {"like": _X, "sequences": _SEQUENCES}, {"history": _HISTORY}
    ANDERSON_STEP = (
        MIXES_ROWS,
        {"h": _DUAL, "x": _X, "y": _LAYER, "field": Field, "into": _HISTORY}
        | {"number": int, "tol": float, "sequences": _SEQUENCES},
        {"after": _DUAL},
    )
    FIXED_STEP = ROW_BY_ROW, {"h": _DUAL, "r": _X} | _STEP, {"after": _DUAL}
    POLYAK_STEP = (
        MIXES_ROWS,
        {"h": _DUAL, "residual": _RESIDUAL} | _STEP | {"sequences": _SEQUENCES},
        {"after": _DUAL, "step": Polyak(_STATE, _PER_ROW, _PER_ROW)},
    )

    # What `fusion` makes for a GPU. `shares` of ‖g‖² has a column for each tile of the product.
    EMBED_NORM = ROW_BY_ROW, _EMBED | {"norm": Norm, "dtype": DType}, {"y": _X}
    APPLY_ACTIVATED = ROW_BY_ROW, _PRODUCT | {"activation": str}, {"m": _OUT}
    TRANSPOSE_GELU_VJP = ROW_BY_ROW, _TRANSPOSE | {"z": _IN}, {"dz": _DX}
    # These two pass on GELU's slope at z, which is W x plus the skip or else the bias.
    APPLY_GELU_SLOPE = ROW_BY_ROW, _PRODUCT | {"skip": _SPARE_OUT}, {"slope": _OUT, "m": _OUT}
    TRANSPOSE_TIMES = ROW_BY_ROW, _TRANSPOSE | {"factor": _IN}, {"dz": _DX}
    SLOPE = ROW_BY_ROW, {"r": _X, "dh": _X, "field": Field}, {"g": _X, "shares": _PER_ROW}
    TRANSPOSE_SLOPE = (
        ROW_BY_ROW,
        _TRANSPOSE | _INTO | {"r": _IN, "field": Field},
        {"g": _DX, "shares": _PER_ROW},
    )
    UPDATE = (
        MIXES_ROWS,
        {"h": _STATE, "g": _X, "squares": _PER_ROW._replace(optional=True), "shares": _PER_ROW}
        | {"lr": float, "sequences": _SEQUENCES._replace(optional=True)},
        {"after": _DUAL},
    )

    # What `later_passes` makes: z = skip + W (x - origin), and m is its GELU.
    APPLY_CHANGE = (
        ROW_BY_ROW,
        _PRODUCT | {"origin": _IN._replace(optional=True), "skip": _OUT},
        {"z": _SPARE_OUT, "m": _SPARE_OUT},
    )

    # What `quantizing` makes: x, or the norm y, less any `origin`, in int8 for the `reader`.
    QUANTIZE = ROW_BY_ROW, {"x": _X} | _FOR_READER, {"quantized": _PACKED}
    NORM_QUANTIZE = (
        ROW_BY_ROW,
        {"s": _SUM, "norm": Norm} | _FOR_READER,
        {"normed": _NORMED, "total": _MAYBE, "y": _MAYBE, "quantized": _PACKED},
    )

    # What `packing` makes for the CPU. y gets the approximate GELU, or `activated` the exact one.
    # The rows that are converted are x less any `origin`.
    CONVERT = ROW_BY_ROW, {"x": _PACKED} | _FOR_READER, {"y": _PACKED}
    PRODUCT = (
        ROW_BY_ROW,
        _PRODUCT | {"bias": bool, "skip": _SPARE_OUT, "approximate_gelu": bool},
        {"y": _OUT._replace(packed=True), "activated": _SPARE_OUT},
    )


def by_slot(declared: Any, given: Any, change: Callable[[Slot, Any], object]) -> Any:
    """`given`, which must have the declared form, with what stands in each slot changed."""
    if isinstance(declared, Slot):
        return change(declared, given)
    is_tuple = isinstance(declared, tuple)
    if not isinstance(given, type(declared) if is_tuple else declared):
        raise PlanError(f"{given!r} stands where an operation takes {declared}.")
    if not is_tuple:
        return given
    return declared._make(by_slot(*pair, change) for pair in zip(declared, given, strict=True))


class Operation:
    """A kernel with its operands and results, by their names. One that is left out is None.

    A result that is an operand too is changed in place. On the CPU, `instructions` are those with
    which it multiplies.
    """

    def __init__(self, kernel: Kernel, instructions: str = "", /, **values: object) -> None:
        self.kernel, self.instructions = kernel, instructions
        self.operands: dict[str, Any] = {name: values.pop(name, None) for name in kernel.operands}
        self.results: dict[str, Any] = {name: values.pop(name, None) for name in kernel.results}
        self.values = self.operands | self.results
        self.reads, self.writes = leaves(self.operands, Buffer), leaves(self.results, Buffer)
        if values:
            raise PlanError(f"{kernel} takes no {', '.join(values)}.")
        self._sizes: dict[str, object] = {}
        for name, declared in (*kernel.operands.items(), *kernel.results.items()):
            by_slot(declared, self[name], self._verify)
        if kernel is Kernel.PRODUCT and self["x"].dtype is not self["matrix"].dtype:
            raise PlanError(f"The two sides of {self} differ in their precision.")

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def changed(self, **values: object) -> Operation:
        return Operation(self.kernel, self.instructions, **self.values | values)

    def _verify(self, slot: Slot, given: object) -> None:
        if isinstance(given, DeferredNorm) and slot.deferred:
            self._verify(slot._replace(deferred=slot.deferred - 1), given.skip)
            self._verify(_X, given.branch)
        elif given is None and slot.optional:
            return
        elif not (isinstance(given, Buffer) and self._fits(slot, given)):
            raise PlanError(f"{given!r} does not fit {slot} in {self}.")

    def _fits(self, slot: Slot, buffer: Buffer) -> bool:
        dtype, width, agreed = buffer.dtype, buffer.width, self._sizes.setdefault
        if buffer.words or buffer.scaled:
            typed = slot.packed and (buffer.scaled or dtype.is_float)
        elif slot.kind in (INDEX, STATE):
            typed = dtype is (DType.INT64 if slot.kind == INDEX else dtype.state)
        else:
            typed = dtype.is_float
        if isinstance(slot.width, str):
            matrix = self["matrix"]
            turned = matrix.transposed and "dy" in self.operands  # as a transpose in int8 stores it
            sized = width == matrix.shape[(slot.width == INPUTS) != turned]
        elif slot.width:
            sized = agreed("width", width / slot.width) == width / slot.width
        else:
            sized = slot.width is None or width == 1
        return typed and bool(sized) and buffer.rows == (slot.rows or agreed("rows", buffer.rows))

    def __str__(self) -> str:
        shown = ((name, _shown(value)) for name, value in self.operands.items())
        operands = ", ".join(f"{name}={text}" for name, text in shown if text)
        name = f"{self.kernel} {self.instructions}".rstrip()
        return f"{', '.join(map(typed, dict.fromkeys(self.writes)))} = {name}({operands})"


def typed(buffer: Buffer) -> str:
    rows = buffer.rows if buffer.copies == 1 else f"{buffer.copies} {buffer.rows}"
    return f"{buffer}: {'scaled ' * buffer.scaled}{buffer.dtype!r}[{rows}, {buffer.width}]"


def _shown(value: object) -> str:
    """Its buffers, weights and names. Numbers are left out."""
    if not isinstance(value, tuple):
        return repr(value) if isinstance(value, Buffer | Weight | Matrix | str) else ""
    parts = [text for text in map(_shown, value) if text]
    joined = f"({', '.join(parts)})" if len(parts) > 1 else "".join(parts)
    return f"add_norm{joined}" if isinstance(value, DeferredNorm) else joined
