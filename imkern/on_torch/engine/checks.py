"""The check on first use for a whole model: each kind of its layers, and what lies around them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from imkern.errors import warn_slower
from imkern.on_torch.autograd import first_use
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.engine.choices import nth_candidate
from imkern.on_torch.engine.interpreter import Interpreter, lowered
from imkern.runtime import backends
from imkern.runtime.arrays import DType, as_dtype
from imkern.runtime.blocks import BLOCKS
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import Choose, Kernels, state_dtype
from imkern.runtime.engine.forward import plan_of_layer
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import (
    LayerSpec,
    ModelSpec,
    Module,
    Weight,
    leaves,
    mapped,
    outline,
)
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import IMConfig

_TABLE_ROWS = 16  # stand for all of an embedding table's


def kinds_of_layer(spec: ModelSpec, backend: str, dtype: torch.dtype) -> list[Layer]:
    """For `first_use`, which reads no more of their weights than the shapes."""

    def layer(own: LayerSpec) -> Layer:
        block, solver = BLOCKS[own.block], solver_for(own.connection)
        arrays: list[Any] = own.arrays
        return Layer(block, own.settings, arrays, solver, backend, dtype, own.relative)

    return [*map(layer, spec.kinds_of_layer)]


def layer_call(
    layer: Layer,
    kernels: Kernels,
    x: Tensor,
    packing: Packing,
    out: torch.dtype,
    choose: Choose | None = None,
    in_int8: bool = False,
) -> Callable[[], tuple[Tensor, ...]]:
    """It gives h in the dtype `out` by the layer's own plan, to check or count its launches."""
    pairs = zip(layer.block.MODULES, layer.tensors[::2], layer.tensors[1::2], strict=True)
    modules = tuple(Module(name, w, bias) for name, w, bias in pairs if w is not None)
    dtype, config = as_dtype(layer.dtype), layer.solver.config
    spec = LayerSpec(layer.block.name, layer.settings, modules, config, dtype, layer.relative)
    shapes, arrays = outline(spec)
    run = Interpreter(arrays, kernels, layer.dtype, x.device, choose, in_int8=in_int8)
    plan = plan_of_layer(shapes, run.target, x.shape[1], as_dtype(x.dtype), as_dtype(out))
    run.prepare(plan := lowered(plan, run.target, tuned=choose is not None), copy=False)
    sequences, angles = packing.sequences, packing.rotaries.get(layer.settings.rotary or "")
    inputs: dict[str, Any] = {"offsets": sequences.offsets, "places": packing.places, "vectors": x}
    inputs |= angles._asdict() if angles else {}
    return partial(run.run, plan, inputs, sequences.tokens, sequences.max_length)


def inference(
    layer: Layer,
    kernels: Kernels,
    x: Tensor,
    packing: Packing,
    choose: Choose | None = None,
    in_int8: bool = False,
) -> dict[str, Tensor]:
    """A `first_use.Use`."""

    def output(config: IMConfig | None) -> Tensor:
        own = replace(layer, solver=solver_for(config))
        return layer_call(own, kernels, x, packing, state_dtype(layer.dtype), choose, in_int8)()[0]

    h = output(config := layer.solver.config)
    if config and config.steps:
        return {"output": h, "correction": h - output(replace(config, steps=0))}
    return {"output": h}


def inference_in_int8(
    layer: Layer, kernels: Kernels, x: Tensor, packing: Packing, choose: Choose | None = None
) -> dict[str, Tensor]:
    """A `first_use.Use`. The answer in fp64, which judges the others, rounds nothing."""
    return inference(layer, kernels, x, packing, choose, layer.dtype != torch.float64)


def _tuned(layer: Layer, kernels: Kernels, x: Tensor, packing: Packing) -> dict[str, Tensor]:
    return inference(layer, kernels, x, packing, nth_candidate(0))


def _tuned_in_int8(
    layer: Layer, kernels: Kernels, x: Tensor, packing: Packing
) -> dict[str, Tensor]:
    return inference_in_int8(layer, kernels, x, packing, nth_candidate(0))


def use_for(in_int8: bool, tuned: bool) -> first_use.Use:
    """The check of the plan that will serve.

    A tuned plan has operations of its own. They take their first candidates here, since tuning
    compares the others only with those.
    """
    if tuned:
        return _tuned_in_int8 if in_int8 else _tuned
    return inference_in_int8 if in_int8 else inference


def without_layers(spec: ModelSpec) -> ModelSpec:
    return outline(spec._replace(layers=(), frequencies=(), convolution=None))[0]


def outer_trial(outer: ModelSpec, dtype: torch.dtype, device: torch.device) -> first_use.Trial:
    """The embeddings, the pooling and the head, with their shapes and random weights."""
    random, tables = first_use.random_tensors(device), outer.embeddings[:3]

    def like(weight: Weight) -> Tensor:
        rows, *columns = weight.shape
        if weight in tables:
            return random(_TABLE_ROWS, *columns).to(weight.dtype.in_torch)
        return (random(rows, *columns) / math.sqrt(math.prod(columns))).to(weight.dtype.in_torch)

    tensors = [*map(like, sorted({*leaves(outer, Weight)}, key=lambda weight: weight.number))]
    offsets = numpy.array(first_use.OFFSETS)
    rows = numpy.arange(offsets[-1]) % _TABLE_ROWS
    ids, types, positions = (rows % table.shape[0] if table else rows for table in tables)
    vectors = None if tables[0] else random(len(rows), outer.width)
    request = Request(offsets, ids, types, positions, None, vectors, numpy.ones_like(offsets[1:]))

    def results(kernels: Kernels, exact: bool) -> Mapping[str, Tensor]:
        shapes = outer
        if exact:
            shapes = mapped(outer, Weight, partial(replace, dtype=DType.FLOAT64))
            shapes = shapes._replace(dtype=DType.FLOAT64)
        run = Interpreter(tensors, kernels, torch.float64 if exact else dtype, device)
        outputs = run(plan := run.plan(shapes), request.inputs(shapes, plan))
        return {f"output {number} without the layers": y for number, y in enumerate(outputs)}

    return results


def trusted(
    spec: ModelSpec,
    backend: str,
    dtype: torch.dtype,
    device: torch.device,
    use: first_use.Use = inference,
) -> Kernels:
    """The back end if it passes its checks, and else `torch`. One that was named raises."""
    kernels = backends.load(backend, device)
    if not first_use.is_checked(backend, device):
        return kernels
    for layer in kinds_of_layer(spec, backend, dtype):
        if first_use.trusted(layer, device, use) is not kernels:
            return backends.module("torch")
    outer = without_layers(spec)
    shapes = mapped(outer, Weight, lambda weight: (weight.shape, weight.dtype))

    def problem() -> str:
        return first_use.compare(outer_trial(outer, dtype, device), kernels, spec.dtype.in_torch)

    return first_use.passing(backend, device, dtype, repr(shapes), problem)


def iterating_layers(spec: ModelSpec) -> list[Layer]:
    """One of each kind whose later passes may take 8 bits, which they do beside bf16 alone."""
    layers = kinds_of_layer(spec, "triton", torch.bfloat16)
    return [layer for layer in layers if layer.solver.config and layer.solver.config.steps]


def later_passes_hold(spec: ModelSpec, kernels: Kernels, device: torch.device) -> bool:
    """Whether the `iterating_layers` pass their check in int8. If not, 16 bits still serve."""
    for layer in iterating_layers(spec):
        try:
            problem = first_use.mismatch(layer, kernels, device, _tuned_in_int8)
        except Exception as error:  # such as a library with no integer product for this card
            problem = f"{type(error).__name__}: {error}"
        if problem:
            warn_slower(f"Later passes keep 16 bits, since int8 fails its check here: {problem}")
            return False
    return True
