"""Running a model's schedules on meta tensors, to compile or count what they would launch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
)

from imkern.on_torch.autograd.first_use import Use, backward, layer_trial
from imkern.on_torch.autograd.layer import Layer
from imkern.on_torch.engine import checks, choices
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_transformers.modules import read_layers, read_spec
from imkern.runtime import backends
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import Candidate, Sequences, Tunable
from imkern.runtime.engine.spec import ModelSpec, outline
from imkern.runtime.folders.families import served_family
from imkern.runtime.folders.kinds import is_tagger
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import IMConfig

_META = torch.device("meta")


def meta_layers(
    model_config: PreTrainedConfig, dtype: torch.dtype, *, training: bool
) -> list[Layer]:
    """One of each kind of layer that the model has."""
    with _META:
        model = AutoModel.from_config(model_config, dtype=dtype).train(training)
    layers = read_layers(model, "triton")
    return [*{(own.settings, *(t is None for t in own.tensors)): own for own in layers}.values()]


def meta_input(layer: Layer, hidden: int, shape: tuple[int, int]) -> tuple[Tensor, Packing]:
    count, length = shape
    x = torch.empty(count * length, hidden, dtype=layer.dtype, device=_META)
    return x, layer.empty_packing(x, count, length)


@torch.no_grad()
def trace_layers(
    model_config: PreTrainedConfig,
    config: IMConfig | None,
    dtype: torch.dtype,
    use: Use,
    shapes: Sequence[tuple[int, int]] = ((1, 128), (1, 512)),
) -> None:
    """Traces each kind of layer as a connection with `config`, or as a stock layer for None.

    The default shapes take the kernels for short texts and for long ones.
    """
    kernels = backends.module("triton")
    for layer in meta_layers(model_config, dtype, training=use == backward):
        layer = replace(layer, solver=solver_for(config))
        for shape in shapes:
            use(layer, kernels, *meta_input(layer, model_config.hidden_size, shape))


def meta_spec(
    model_config: PreTrainedConfig, config: IMConfig | None, dtype: torch.dtype
) -> ModelSpec:
    """The whole model, with the head that its config names, and with connections by `config`."""
    named, kind = model_config.architectures or (), AutoModel
    if is_tagger(named):
        kind = AutoModelForTokenClassification  # type: ignore[assignment]
    elif any(name.endswith("ForSequenceClassification") for name in named):
        kind = AutoModelForSequenceClassification  # type: ignore[assignment]
    with _META:
        spec = read_spec(kind.from_config(model_config, dtype=dtype).eval())[0]
    if config is None:
        return spec
    layers = [*spec.layers]
    config = config.placed(len(layers), served_family(model_config).first_normed)
    for number in config.numbers(len(layers)):
        layers[number] = layers[number]._replace(connection=config)
    return spec._replace(layers=tuple(layers))


def trace_inference(
    spec: ModelSpec, dtype: torch.dtype, every_candidate: bool, in_int8: bool = False
) -> None:
    """All that serving this model launches: its checks on first use, and its plan at each size."""
    kernels, (shapes, tensors), counts = backends.module("triton"), outline(spec), [1]
    use = checks.use_for(in_int8, tuned=every_candidate)
    for layer in checks.kinds_of_layer(spec, "triton", dtype):
        layer_trial(layer, _META, use)(kernels, False)
    if later_passes := every_candidate and dtype == torch.bfloat16 and not in_int8:
        for layer in checks.iterating_layers(spec):
            layer_trial(layer, _META, checks.use_for(in_int8=True, tuned=True))(kernels, False)
    checks.outer_trial(checks.without_layers(spec), dtype, _META)(kernels, False)
    number = 0

    def choose(tunable: Tunable) -> Candidate:
        """A candidate decides the shapes that later kernels get."""
        counts.append(len(tunable.candidates))
        return choices.nth_candidate(number)(tunable)

    chosen = choose if every_candidate else None
    run = Interpreter(
        tensors, kernels, dtype, _META, chosen, in_int8=in_int8, later_passes=later_passes
    )
    plan = run.plan(shapes)
    while number < max(counts):
        for own, request in product(plan.rivals or [plan], choices.sample_requests(shapes)):
            run(own, request.inputs(shapes, plan))
        number += 1
    request = request._replace(vectors=torch.empty(len(request.ids), spec.width, device=_META))
    plan = run.plan(variant := request.variant(shapes, with_head=True))
    run(plan, request.inputs(variant, plan))


def trace_repair(model_config: PreTrainedConfig, shape: tuple[int, int] = (8, 128)) -> None:
    """WARP's kernels, for a Linear as wide as the model."""
    (count, length), kernels = shape, backends.module("triton")
    with _META:
        e, alpha = torch.empty(count * length, model_config.hidden_size), torch.empty(count)
        segments = Sequences(torch.empty(count + 1, dtype=torch.int64), len(e), length)
        few = Sequences(segments.offsets[:2], e.shape[1], e.shape[1])
    kernels.segment_outer(e[:, :2], e, segments)
    kernels.segment_dots(e, e, segments)
    kernels.segment_scale(e, alpha, segments)
    kernels.segment_gram(e, e, segments, few)
