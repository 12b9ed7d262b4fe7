"""Running a model's schedules on meta tensors, to compile or count what they would launch."""

import torch
from transformers import AutoModel, PreTrainedConfig

from imkern.connection.op import make_solver
from imkern.kernels import backends
from imkern.kernels.contract import Sequences, state_dtype
from imkern.models.families import FAMILIES, encoder_layers, family_name
from imkern.models.layer import Setup
from imkern.models.parts import read_parts
from imkern.solvers.config import IMConfig


def trace_layer(
    model_config: PreTrainedConfig,
    config: IMConfig,
    dtype: torch.dtype,
    *,
    training: bool,
    shape: tuple[int, int] = (8, 128),
) -> None:
    """One layer on the `triton` back end: its forward pass or, with dropout, a training step."""
    with torch.device("meta"):
        model = AutoModel.from_config(model_config, dtype=dtype).train(training)
        count, length = shape
        x = torch.empty(count * length, model_config.hidden_size, dtype=dtype)
        offsets, seed = (torch.empty(size, dtype=torch.int64) for size in (count + 1, 1))
    paths = FAMILIES[family_name(model)].paths
    parts = read_parts(encoder_layers(model)[0], paths)
    with torch.set_grad_enabled(training):
        plan = Setup(config, "triton", True, paths, model_config.num_attention_heads).plan(parts, x)
    with torch.no_grad():
        grads = [torch.empty_like(weight, dtype=state_dtype(dtype)) for weight in parts.weights]
        kernels = backends.module("triton")
        solver = make_solver(kernels, x, parts.weights, grads, offsets, seed, length, plan)
        h, saved = solver.solve()
        if training:
            solver.backward(h, saved)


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
