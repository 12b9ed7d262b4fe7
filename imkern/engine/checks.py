"""The check on first use for a whole model: each kind of its layers, and what lies around them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy
import torch
from torch import Tensor

from imkern.arrays import DType, array_types
from imkern.autograd import first_use
from imkern.autograd.layer import Layer
from imkern.blocks import BLOCKS
from imkern.engine.interpreter import Interpreter, tensor_of
from imkern.engine.request import Request
from imkern.engine.spec import LayerSpec, ModelSpec, Projection, Weight, leaves, mapped, outline
from imkern.kernels import backends
from imkern.kernels.contract import Kernels
from imkern.solvers import solver_for

_TABLE_ROWS = 16  # stand for all of an embedding table's


def kinds_of_layer(
    spec: ModelSpec, backend: str, dtype: torch.dtype, device: torch.device
) -> list[Layer]:
    """For `first_use`, which reads no more of their weights than the shapes."""

    def layer(own: LayerSpec) -> Layer:
        tensors = [a if a is None else torch.empty(a.shape, device="meta") for a in own.arrays]
        tables = mapped(own.relative, (*array_types(), Projection), lambda a: tensor_of(a, device))
        solver = solver_for(own.connection)
        return Layer(BLOCKS[own.block], own.settings, tensors, solver, backend, dtype, tables)

    return [*map(layer, spec.kinds_of_layer)]


def ends_of(spec: ModelSpec) -> ModelSpec:
    """The outline of the model without its layers."""
    return outline(spec._replace(layers=(), frequencies=(), convolution=None))[0]


def ends_trial(ends: ModelSpec, dtype: torch.dtype, device: torch.device) -> first_use.Trial:
    """The embeddings, the pooling and the head, with their shapes and random weights."""
    random, tables = first_use.random_tensors(device), ends.embeddings[:3]

    def like(weight: Weight) -> Tensor:
        rows, *columns = weight.shape
        if weight in tables:
            return random(_TABLE_ROWS, *columns).to(weight.dtype.in_torch)
        return (random(rows, *columns) / math.sqrt(math.prod(columns))).to(weight.dtype.in_torch)

    tensors = [like(one) for one in sorted({*leaves(ends, Weight)}, key=lambda one: one.number)]
    offsets = numpy.array(first_use.ENDS)
    rows = numpy.arange(offsets[-1]) % _TABLE_ROWS
    ids, types, positions = (rows % table.shape[0] if table else rows for table in tables)
    vectors = None if tables[0] else random(len(rows), ends.width)
    request = Request(offsets, ids, types, positions, None, vectors, numpy.ones_like(offsets[1:]))

    def results(kernels: Kernels, exact: bool) -> Mapping[str, Tensor]:
        shapes = ends
        if exact:
            shapes = mapped(ends, Weight, partial(replace, dtype=DType.FLOAT64))
            shapes = shapes._replace(dtype=DType.FLOAT64)
        run = Interpreter(tensors, kernels, torch.float64 if exact else dtype, device)
        outputs = run(plan := run.plan(shapes), request.inputs(shapes, plan))
        return {f"output {number} without the layers": one for number, one in enumerate(outputs)}

    return results


def trusted(spec: ModelSpec, backend: str, dtype: torch.dtype, device: torch.device) -> Kernels:
    """The back end if it passes its checks, and else `torch`. One that was named raises."""
    kernels = backends.load(backend, device)
    if not first_use.is_checked(backend, device):
        return kernels
    for layer in kinds_of_layer(spec, backend, dtype, device):
        if first_use.trusted(layer, device, first_use.INFERENCE) is not kernels:
            return backends.module("torch")
    ends = ends_of(spec)
    shapes = mapped(ends, Weight, lambda one: (tuple(one.shape), one.dtype))

    def problem() -> str:
        return first_use.compare(ends_trial(ends, dtype, device), kernels, spec.dtype.in_torch)

    return first_use.passing(backend, device, dtype, shapes, problem)
