"""A model's ONNX graph, in which each IM connection is a call of a function with a `Loop`.

Layers that differ only in their weights share the function, so it is traced once.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import onnx
import onnx_ir
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from imkern.on_torch.autograd.layer import Layer
from imkern.on_transformers.patch import overriding
from imkern.runtime.blocks.block import Packing
from imkern.runtime.solvers.solver import Iterative
from imkern.tools.export.steps import Start, Step

OPSET = 18
_DOMAIN = "imkern"
_OPSETS = [helper.make_opsetid("", OPSET), helper.make_opsetid(_DOMAIN, 1)]
_ANY = torch.export.Dim.DYNAMIC
_BATCH, _LENGTH = 2, 7  # of the examples that are traced


class _Calls:
    """Stands in for each connection while the model is traced, and records the distinct kinds."""

    def __init__(self) -> None:
        self.kinds: dict[object, tuple[str, Layer, list[list[int]]]] = {}

    def __call__(self, layer: Layer, x: Tensor, real: Tensor, packing: Packing) -> Tensor:
        rotary, relative = layer.settings.rotary, layer.relative
        turns = () if rotary is None else packing.rotaries[rotary]
        angles = [angle.view(*real.shape, -1) for angle in turns]
        weights = [weight for weight in layer.weights if weight is not None]
        weights += [relative.buckets] if relative else []
        shapes = [[_BATCH, _LENGTH, int(rows.shape[2])] for rows in (x, *angles)]
        shapes += [list(weight.shape) for weight in weights]
        sizes = tuple(weight if weight is None else weight.shape for weight in layer.weights)
        kind = layer.block, layer.settings, layer.solver, sizes, relative and relative.scale
        name = self.kinds.setdefault(kind, (f"Connection{len(self.kinds)}", layer, shapes))[0]
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::{name}",
            [x, real, *angles, *weights],
            dtype=x.dtype,
            shape=x.shape,
            version=1,
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences the exporter's warnings about its internals. onnxruntime checks its result later."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _traced(module: nn.Module, inputs: dict[str, Any], axes: Any, **options: Any) -> Any:
    with _quietly(), torch.no_grad():
        return torch.onnx.export(
            module.eval(),
            kwargs=inputs,
            dynamic_shapes=axes,
            opset_version=OPSET,
            verbose=False,
            **options,
        )


def _function(
    name: str, module: nn.Module, inputs: dict[str, Any], axes: Any
) -> onnx.FunctionProto:
    graph = _traced(module, inputs, axes).model_proto.graph
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    takes, gives = ([value.name for value in values] for values in (graph.input, graph.output))
    return helper.make_function(_DOMAIN, name, takes, gives, [*constants, *graph.node], _OPSETS)


def _loop(name: str, steps: int, state_count: int, given_count: int) -> onnx.FunctionProto:
    """Calls the function `name`Start, and then `name`Step up to `steps` times."""

    def names(stem: str, count: int = state_count) -> list[str]:
        return [f"{stem}_{number}" for number in range(count)]

    def state(stem: str) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(part, TensorProto.FLOAT, None) for part in names(stem)
        ]

    def scalar(name: str, kind: int = TensorProto.BOOL) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, [])

    given, node = names("given", given_count), helper.make_node
    body = helper.make_graph(
        [node(f"{name}Step", names("before") + given, ["moving", *names("after")], domain=_DOMAIN)],
        "step",
        [scalar("number", TensorProto.INT64), scalar("moved"), *state("before")],
        [scalar("moving"), *state("after")],
    )
    nodes = [
        node(f"{name}Start", given, names("first"), domain=_DOMAIN),
        node("Constant", [], ["steps"], value_int=steps),
        node(
            "Constant", [], ["yes"], value=helper.make_tensor("yes", TensorProto.BOOL, [], [True])
        ),
        node("Loop", ["steps", "yes", *names("first")], names("last"), body=body),
    ]
    return helper.make_function(_DOMAIN, name, given, names("last", 1), nodes, _OPSETS)


def _functions(name: str, layer: Layer, shapes: Sequence[list[int]]) -> list[onnx.FunctionProto]:
    x, *rest = map(torch.zeros, shapes)
    if layer.relative:
        rest[-1] = rest[-1].long()  # the buckets
    given = [x, torch.ones(_BATCH, _LENGTH, dtype=torch.bool), *rest]
    tokens, history, gram = {0: _ANY, 1: _ANY}, {1: _ANY, 2: _ANY}, {0: _ANY}
    axes = [tokens, tokens, *(tokens if tensor.dim() == 3 else None for tensor in rest)]
    state = [part.contiguous() for part in Start(layer)(given)]
    state_axes = [tokens, history, history, gram][: len(state)]
    return [
        _function(f"{name}Start", Start(layer), {"given": given}, (axes,)),
        _function(f"{name}Step", Step(layer), {"state": state, "given": given}, (state_axes, axes)),
        _loop(name, cast(Iterative, layer.solver).config.steps, len(state), len(given)),
    ]


def write_graph(module: nn.Module, batch: Mapping[str, Tensor], output: str, path: Path) -> None:
    """Writes the graph of `module`, which is in fp32 and maps a dict like `batch` to a tensor."""
    calls, axes = _Calls(), {name: {0: "batch", 1: "length"} for name in batch}
    with overriding(module.modules(), run_in_onnx=calls):
        program = _traced(
            module, {"batch": dict(batch)}, (axes,), input_names=list(batch), output_names=[output]
        )
    for kind in calls.kinds.values():
        for function in map(onnx_ir.serde.deserialize_function, _functions(*kind)):
            program.model.functions[function.identifier()] = function
    program.save(path)
