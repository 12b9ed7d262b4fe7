"""Running a plan from Python, one operation at a time, on any back end."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from imkern.on_torch.kernels import torch as formulas
from imkern.on_torch.kernels.int8 import Int8Product, Quantized, empty_quantized
from imkern.runtime import backends
from imkern.runtime.arrays import Array, DType, array_types, as_dtype, as_tensor
from imkern.runtime.blocks.weights import with_zeros
from imkern.runtime.contract import Choose, Kernels, Sequences
from imkern.runtime.engine.forward import plan_of
from imkern.runtime.engine.fusion import for_gpu, with_stored_slopes
from imkern.runtime.engine.later_passes import with_later_passes_in_int8
from imkern.runtime.engine.operations import TEXTS, Buffer, Kernel, Matrix, Operation
from imkern.runtime.engine.plan import Plan
from imkern.runtime.engine.planner import Target
from imkern.runtime.engine.quantizing import with_quantized_rows, with_quantizing_norms
from imkern.runtime.engine.request import Inputs
from imkern.runtime.engine.spec import ModelSpec, Projection, Weight, leaves, mapped


def lowered(plan: Plan, target: Target, tuned: bool = False) -> Plan:
    """The planner's plan, in the operations that the target's kernels have.

    Unless it is `tuned`, its products are the library's, after which a slope costs one more store.
    """
    if not target.narrow:
        return with_quantized_rows(plan)
    plan = with_quantizing_norms(with_quantized_rows(for_gpu(plan)))
    return with_stored_slopes(plan) if tuned else plan


@lru_cache(maxsize=16)
def _plan_of(outline: ModelSpec, target: Target, later_passes: bool, tuned: bool) -> Plan:
    plan = plan_of(outline, target)
    rival = with_later_passes_in_int8(plan) if later_passes else plan
    differs = rival.operations != plan.operations
    lower = partial(lowered, target=target, tuned=tuned)
    return replace(lower(plan), rival=lower(rival) if differs else None)


def tensor_of(array: Array | Projection, device: torch.device) -> Tensor:
    """It is detached, or a cast of a Parameter would free its memory."""
    if not isinstance(array, Projection):
        return as_tensor(array).detach().to(device)
    state = as_dtype(array.table.dtype).state.in_torch
    moved: Any = mapped(array, array_types(), lambda own: tensor_of(own, device).to(state))
    table, norm, dense = moved
    with backends.without_autocast(device):
        table = formulas.layer_norm(table, None, norm) if norm else table
        return torch.nn.functional.linear(table, dense.weight, dense.bias).T.contiguous()


class Interpreter:
    """Runs plans on one model's tensors. It prepares each product and weight on first use.

    Unless `prepare` was called, it drops each product after a run's last use of it.
    """

    def __init__(
        self,
        tensors: Sequence[Array | Projection],
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        choose: Choose | None = None,
        *,
        in_int8: bool = False,
        later_passes: bool = False,
        with_cuda: bool = False,
    ) -> None:
        """
        Args:
            tensors: The model's, by their numbers in its outline.
            kernels: The back end.
            dtype: Of the layers' products or, with `in_int8`, of their other operands.
            device: Where it runs.
            choose: Picks among an operation's candidates. Without it, each takes its first.
            in_int8: Whether the layers' products round their rows and weights to 8 bits.
            later_passes: Offers `choose` a rival plan, with a solver's later passes in 8 bits.
            with_cuda: Offers `choose` the CUDA C++ kernels beside Triton's.
        """
        self._tensors, self._kernels, self._device = tensors, kernels, device
        self._fused = backends.for_inference(kernels, choose, with_cuda, in_int8)
        operand = as_dtype(kernels.operand_dtype(dtype))
        products = DType.INT8 if in_int8 else as_dtype(dtype)
        self.target = Target(products, operand, narrow=self._fused is not None)
        self._later_passes, self._tuned = later_passes, choose is not None
        self.pads = kernels is formulas  # and stores attention's scores
        self._prepared: dict[Weight | Matrix, Any] = {}

    def plan(self, outline: ModelSpec) -> Plan:
        return _plan_of(outline, self.target, self._later_passes, self._tuned)  # type: ignore[arg-type]  # an outline has no arrays

    def prepare(self, plan: Plan, *, copy: bool) -> None:
        """Prepares all that the plan reads. It copies matrices, and with `copy` the rest."""
        self._tensors = [a.detach() if isinstance(a, Tensor) else a for a in self._tensors]
        for own in filter(None, (plan, plan.rival)):
            for operation in own.operations:
                for weight in leaves(operation.operands, Weight):
                    self._constant(weight, own, operation, copy)
                for matrix in leaves(operation.operands, Matrix):
                    self._constant(matrix, own, operation, copy=True)
        self._tensors = ()

    def _constant(
        self, given: Weight | Matrix, plan: Plan, reader: Operation, copy: bool = False
    ) -> Any:
        def tensor(weight: Weight, dtype: DType) -> Tensor:
            held = self._tensors[weight.number]
            held = held if isinstance(held, Tensor) else tensor_of(held, self._device)
            return held.to(self._device, dtype.in_torch, copy=copy).contiguous()

        if given in self._prepared:
            return self._prepared[given]
        if isinstance(given, Weight):
            as_it_is = "lookups" in reader.operands or not given.dtype.is_float
            dtype = given.dtype if as_it_is else self.target.operand.state
            if self._fused and given in plan.position_tables:
                dtype = self.target.operand  # or each pass would round it again
            return self._prepared.setdefault(given, tensor(given, dtype))
        dtype = given.dtype if given.dtype.is_float else DType.FLOAT32
        weights = [tensor(weight, dtype) for weight in given.weights]
        biases = [tensor(bias, dtype) if bias else None for bias in given.biases]
        joinable = with_zeros(weights, biases)
        if given.dtype is DType.INT8:
            joined, norm = torch.cat(weights), [tensor(part, dtype) for part in given.norm]
            rounded = Int8Product(
                joined.T if given.transposed else joined,
                torch.cat(joinable) if joinable else None,
                norm,
                self.target.operand.in_torch,
            )
            fused = self._fused and self._fused.int8_product(rounded)
            return self._prepared.setdefault(given, fused or rounded)
        repeated = len(plan.products[given]) > 1
        product = backends.product_of(self._fused or self._kernels, repeated=repeated)
        return self._prepared.setdefault(given, product(weights, joinable, dtype.in_torch))

    def __call__(self, plan: Plan, inputs: Inputs) -> tuple[Tensor, ...]:
        return self.bound(plan, inputs)()

    def bound(self, plan: Plan, inputs: Inputs) -> Callable[[], tuple[Tensor, ...]]:
        """`run`, with these inputs on the device."""
        offsets = inputs["offsets"]
        given = {name: torch.as_tensor(own, device=self._device) for name, own in inputs.items()}
        longest = int((offsets[1:] - offsets[:-1]).max(initial=1))
        return partial(self.run, plan, given, int(offsets[-1]), longest)

    @torch.no_grad()
    def run(
        self, plan: Plan, inputs: Mapping[str, Tensor], tokens: int, longest: int
    ) -> tuple[Tensor, ...]:
        """Runs the plan on inputs on the device. It never waits, so a graph can capture it."""
        if plan.rival:
            run = partial(self.run, inputs=inputs, tokens=tokens, longest=longest)
            plan = self._fused.faster_plan(plan, run, tokens)
        given = plan.inputs.items()
        values: dict[Buffer, Any] = {b: inputs[name].to(b.dtype.in_torch) for name, b in given}
        values[plan.inputs["offsets"]] = Sequences(inputs["offsets"], tokens, longest)
        dying = defaultdict(list)
        for buffer, (_, last) in plan.lifetimes.items():
            dying[last].append(buffer)
        finished = {uses[-1]: matrix for matrix, uses in plan.products.items() if self._tensors}
        resume = 0
        with backends.without_autocast(self._device):
            for number, operation in enumerate(plan.operations):
                if number >= resume:
                    results = self._results(plan, operation, values)
                    if number in plan.exits:
                        results, converged = results
                        resume = plan.exits[number] if converged else 0
                    planned = (*operation.results.values(),)
                    _store(planned if len(planned) > 1 else planned[0], results, values)
                for buffer in dying[number]:
                    values.pop(buffer, None)
                if number in finished:
                    self._prepared.pop(finished[number], None)
        return tuple(values[buffer] for buffer in plan.outputs)

    def _results(self, plan: Plan, operation: Operation, values: dict[Buffer, Any]) -> Any:
        def resolved(value: Buffer | Weight | Matrix | DType) -> object:
            if isinstance(value, Buffer):
                return values[value]
            if isinstance(value, DType):
                return value.in_torch
            return self._constant(value, plan, operation)

        kernel, name = operation.kernel, operation.kernel.function
        operands = mapped(operation.operands, (Buffer, Weight, Matrix, DType), resolved)
        if kernel is Kernel.CAST:
            return operands["x"].to(operands["dtype"], copy=True)
        if kernel is Kernel.QUANTIZE and not self._fused:
            return operands.pop("reader").quantize(**operands)
        if kernel is Kernel.APPLY_GELU:
            operands["keep"] = operation["z"] is not None
        elif kernel is Kernel.APPLY_CHANGE:
            del operands["origin"]  # which its rows have had taken off
            operands |= {"keep": operation["z"] is not None, "gelu": operation["m"] is not None}
        elif kernel is Kernel.ATTENTION and self._fused:
            operands["keep"] = operation["out"].lse is not None
        if "matrix" in operands:
            return getattr(operands.pop("matrix"), name)(**operands)
        if fill := getattr(self._fused, f"{name}_into", None):
            for buffer in operation.writes:
                if buffer not in values:
                    values[buffer] = self._empty(buffer, values[plan.inputs["offsets"]])
            fill(*operands.values(), *mapped(operation.results, Buffer, resolved).values())
            return None
        # The `cpu` back end has what lies around the layers only within its programs.
        own = getattr(self._fused, name, None) or getattr(self._kernels, name, None)
        return (own or getattr(formulas, name))(*operands.values())

    def _empty(self, buffer: Buffer, sequences: Sequences) -> Tensor | Quantized:
        """One number for each row is a vector, as in the contract."""
        rows = sequences.count if buffer.rows == TEXTS else sequences.tokens
        if buffer.scaled:
            return empty_quantized(rows, buffer.width, self._device)
        shape = [buffer.copies] * (buffer.copies > 1) + [rows] + [buffer.width] * (buffer.width > 1)
        return torch.empty(shape, dtype=buffer.dtype.in_torch, device=self._device)


def _store(planned: Any, results: Any, values: dict[Buffer, Any]) -> None:
    if isinstance(planned, Buffer) and results is not None:
        values[planned] = results
    elif planned is not None and results is not None:
        for part, result in zip(planned, results, strict=True):
            _store(part, result, values)
