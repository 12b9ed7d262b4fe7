"""Running a model's schedules on meta tensors, to compile or count what they would launch."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from transformers import AutoModel, PreTrainedConfig

from imkern.blocks.block import Packing
from imkern.kernels import backends
from imkern.kernels.contract import Sequences, state_dtype
from imkern.models.packed import read_encoder
from imkern.runtime.buffers import empty_packing
from imkern.runtime.encoder import Layer
from imkern.solvers.config import IMConfig, solver_for
from imkern.solvers.solver import ITERATES, NOTHING


def meta_layers(
    model_config: PreTrainedConfig, dtype: torch.dtype, training: bool, shape: tuple[int, int]
) -> Iterator[tuple[Layer, Tensor, Packing]]:
    """One of each kind of layer that the model has, with an input."""
    count, length = shape
    with torch.device("meta"):
        model = AutoModel.from_config(model_config, dtype=dtype).train(training)
        x = torch.empty(count * length, model_config.hidden_size, dtype=dtype)
    encoder = read_encoder(model, "triton")
    packing = empty_packing(encoder, x, len(x), count)
    packing = packing._replace(sequences=replace(packing.sequences, max_length=length))
    for layer in {layer.settings: layer for layer in encoder.layers}.values():
        yield layer, x, packing


@torch.no_grad()
def trace(layer: Layer, x: Tensor, packing: Packing, *, training: bool) -> None:
    """On the `triton` back end: the forward pass or, with dropout, a training step."""
    state, save = state_dtype(layer.dtype), ITERATES if training else NOTHING
    grads = [t if t is None else torch.empty_like(t, dtype=state) for t in layer.tensors]
    weights = layer.bind(backends.module("triton"), grads)
    equation = layer.equation(x, packing, x.new_empty(1, dtype=torch.int64), weights)
    h, saved = layer.solver.solve(equation, save)
    if training:
        layer.solver.backward(equation, h, saved, save)
        weights.flush()


def trace_layers(
    model_config: PreTrainedConfig,
    config: IMConfig | None,
    dtype: torch.dtype,
    *,
    training: bool,
    shape: tuple[int, int] = (8, 128),
) -> None:
    """With `config` in each kind of layer, where None is the stock layer."""
    for layer, x, packing in meta_layers(model_config, dtype, training, shape):
        trace(replace(layer, solver=solver_for(config)), x, packing, training=training)


def trace_repair(model_config: PreTrainedConfig, shape: tuple[int, int] = (8, 128)) -> None:
    """WARP's kernels, for a Linear as wide as the model."""
    (count, length), kernels = shape, backends.module("triton")
    with torch.device("meta"):
        e, alpha = torch.empty(count * length, model_config.hidden_size), torch.empty(count)
        segments = Sequences(torch.empty(count + 1, dtype=torch.int64), len(e), length)
        few = Sequences(segments.offsets[:2], e.shape[1], e.shape[1])
    kernels.segment_outer(e[:, :2], e, segments)
    kernels.segment_dots(e, e, segments)
    kernels.segment_scale(e, alpha, segments)
    kernels.segment_gram(e, e, segments, few)
