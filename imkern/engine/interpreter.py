"""Running a plan from Python, one operation at a time, on any back end."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from imkern.arrays import Array, DType, array_types, as_dtype, as_tensor
from imkern.blocks.weights import with_zeros
from imkern.engine.forward import Target, plan_of
from imkern.engine.fusion import fused_plan_of
from imkern.engine.plan import FOR_DERIVATIVES, Buffer, Matrix, Operation, Plan
from imkern.engine.request import Inputs
from imkern.engine.spec import ModelSpec, Projection, Weight, leaves, mapped
from imkern.kernels import backends
from imkern.kernels.contract import Choose, Kernels, Sequences
from imkern.kernels.torch import ends

_ENDS = ("embed", "angles", "layer_norm", "normalize", "neighbours", "pool")


def tensor_of(array: Array | Projection, device: torch.device) -> Tensor:
    """It is detached, or a cast of a Parameter would free its memory."""
    if not isinstance(array, Projection):
        return as_tensor(array).detach().to(device)
    state = as_dtype(array.table.dtype).state.in_torch
    moved: Any = mapped(array, array_types(), lambda own: tensor_of(own, device).to(state))
    table, norm, dense = moved
    with backends.without_autocast(device):
        table = ends.layer_norm(table, None, norm) if norm else table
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
    ) -> None:
        self._tensors, self._kernels, self._device = tensors, kernels, device
        self._state = as_dtype(dtype).state
        # By whether they keep what a derivative reads.
        self._forms = [
            backends.for_inference(kernels, dtype, keep, choose) for keep in (False, True)
        ]
        self.target = Target(
            as_dtype(dtype), as_dtype(kernels.operand_dtype(dtype)), bool(self._forms[0])
        )
        self.pads = kernels is backends.module("torch")  # and stores attention's scores
        self._prepared: dict[Weight | Matrix, Any] = {}

    def plan(self, outline: ModelSpec) -> Plan:
        return (fused_plan_of if self._forms[0] else plan_of)(outline, self.target)

    def prepare(self, plan: Plan, *, copy: bool) -> None:
        """Prepares all that the plan reads. It copies matrices, and with `copy` the rest."""
        for operation in plan.operations:
            for one in *leaves(operation, Weight), *leaves(operation, Matrix):
                self._constant(one, plan, operation.kernel, copy or isinstance(one, Matrix))
        self._tensors = ()

    def _constant(self, one: Weight | Matrix, plan: Plan, kernel: str, copy: bool = False) -> Any:
        def tensor(weight: Weight, dtype: DType) -> Tensor:
            given = tensor_of(self._tensors[weight.number], self._device)
            return given.to(dtype.in_torch, copy=copy).contiguous()

        if one in self._prepared:
            return self._prepared[one]
        if isinstance(one, Weight):
            as_it_is = kernel == "embed" or not one.dtype.is_float
            dtype = one.dtype if as_it_is else self._state
            if self._forms[0] and one in plan.position_tables:
                dtype = self.target.operand  # or each pass would round it again
            return self._prepared.setdefault(one, tensor(one, dtype))
        weights = [tensor(weight, one.dtype) for weight in one.weights]
        biases = with_zeros(weights, [tensor(b, one.dtype) if b else None for b in one.biases])
        repeated = len(plan.products[one]) > 1
        product = backends.product_of(self._forms[0] or self._kernels, repeated=repeated)
        return self._prepared.setdefault(one, product(weights, biases, one.dtype.in_torch))

    def __call__(self, plan: Plan, inputs: Inputs) -> tuple[Tensor, ...]:
        return self.bound(plan, inputs)()

    def bound(self, plan: Plan, inputs: Inputs) -> Callable[[], tuple[Tensor, ...]]:
        """`run`, with these inputs on the device."""
        offsets = inputs["offsets"]
        given = {name: torch.as_tensor(one, device=self._device) for name, one in inputs.items()}
        longest = int((offsets[1:] - offsets[:-1]).max(initial=1))
        return partial(self.run, plan, given, int(offsets[-1]), longest)

    @torch.no_grad()
    def run(
        self, plan: Plan, inputs: Mapping[str, Tensor], tokens: int, longest: int
    ) -> tuple[Tensor, ...]:
        """Runs the plan on inputs on the device. It never waits, so a graph can capture it."""
        values: dict[Buffer, Any] = {
            b: inputs[name].to(b.dtype.in_torch) for name, b in plan.inputs.items()
        }
        values[plan.inputs["offsets"]] = Sequences(inputs["offsets"], tokens, longest)
        dying = defaultdict(list)
        for buffer, (_, last) in plan.lifetimes.items():
            dying[last].append(buffer)
        finished = {uses[-1]: one for one, uses in plan.products.items() if self._tensors}
        resume = 0
        with backends.without_autocast(self._device):
            for number, operation in enumerate(plan.operations):
                if number >= resume:
                    results = self._results(plan, operation, values)
                    if number in plan.exits:
                        results, converged = results
                        resume = plan.exits[number] if converged else 0
                    _store(operation.results, results, values)
                for buffer in dying[number]:
                    values.pop(buffer, None)
                if number in finished:
                    self._prepared.pop(finished[number], None)
        return tuple(values[buffer] for buffer in plan.outputs)

    def _results(self, plan: Plan, operation: Operation, values: Mapping[Buffer, Any]) -> Any:
        name, inputs, results = operation

        def resolved(one: Any) -> Any:
            if isinstance(one, DType):
                return one.in_torch
            return values[one] if isinstance(one, Buffer) else self._constant(one, plan, name)

        first, *rest = mapped(inputs, (Buffer, Weight, Matrix, DType), resolved)
        keep = name in FOR_DERIVATIVES and bool(leaves(results[FOR_DERIVATIVES[name]], Buffer))
        if name == "apply":
            return first.apply(rest[0], bias=rest[1], skip=rest[2])
        if name == "apply_gelu":
            return first.apply_gelu(*rest, keep=keep)
        if name in ("transpose", "apply_activated"):
            return getattr(first, name)(*rest)
        form = self._forms[keep]
        if name == "cast":
            return form.rounded(first, *rest) if form else first.to(*rest)
        in_torch = name in _ENDS and not hasattr(form, name)
        return getattr(ends if in_torch else form or self._kernels, name)(first, *rest)


def _store(planned: Any, results: Any, values: dict[Buffer, Any]) -> None:
    """A back end that defers leaves out results that it will not read."""
    if isinstance(planned, Buffer):
        values[planned] = results
    elif planned is not None:
        for part, result in zip(planned, results, strict=False):
            _store(part, result, values)
