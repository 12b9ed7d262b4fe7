"""The check that imkern and eager autograd compute the same thing."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from imkern.on_torch.autograd.first_use import allowance
from imkern.on_torch.reference import eager_connections
from imkern.on_transformers.calls import with_head_on_top
from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.modules import read_spec
from imkern.runtime.engine.frozen import Engine
from imkern.runtime.folders.families import encoder_layers
from imkern.runtime.solvers.config import IMConfig
from imkern.tools.bench.cases import Case
from imkern.tools.bench.contenders import BenchOptions, Contender, Results, connected

CLOSE_ENOUGH = 1e-3
ERROR_FACTOR = 4
_JUDGED_SEQUENCES = 2
_LEAST_CORRECTION = 1e-4  # of h: fp32 cannot resolve much less
_NO_CORRECTION = 0.5  # an error this large is a fault, even if every back end makes it


class DisagreementError(RuntimeError):
    pass


def _difference(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Relative RMS, over all the tensors together."""
    pairs = zip(got, expected, strict=True)
    gap = math.hypot(*(float((a.double() - b.double()).norm()) for a, b in pairs))
    return gap / math.hypot(*(float(b.double().norm()) for b in expected))


def differences(ours: Results, eager: Results, case: Case) -> dict[str, float]:
    """For each kind of result."""
    found = {kind: _difference(ours[kind], eager[kind]) for kind in eager}
    if not all(map(math.isfinite, found.values())):
        raise DisagreementError(
            f"{case.name}: the results are not finite, so they cannot be compared. "
            "This setting may overflow at this precision."
        )
    return found


def judge_one_step(model: PreTrainedModel, settings: BenchOptions, case: Case) -> None:
    """Raise unless imkern is about as near to the fp64 answer as eager is.

    16 bits, or steps that amplify rounding from layer to layer, can part two right answers, and
    then it is luck which ends nearer. One step of one layer runs the same kernels without that.
    It runs in the model's own precision.
    """
    config = settings.config
    config = replace(
        config, layers=config.numbers(len(encoder_layers(model)))[:1], steps=min(config.steps, 1)
    )
    batch = {name: value[:_JUDGED_SEQUENCES] for name, value in case.batch.items()}
    settings = replace(settings, config=config, precision=None)
    contenders = connected(model, settings, [replace(case, batch=batch)])
    truth = Contender(copy.deepcopy(model).double(), config)(batch, case.workload.training)
    results = [contenders[name](batch, case.workload.training) for name in ("imkern", "eager")]
    for kind, expected in truth.items():
        ours, theirs = (_difference(result[kind], expected) for result in results)
        if not ours <= ERROR_FACTOR * theirs:
            raise DisagreementError(
                f"{case.name}: imkern's {kind} are {ours:.1e} from the fp64 answer and eager's "
                f"{theirs:.1e}. More than {ERROR_FACTOR} times eager's error is a fault."
            )


@torch.no_grad()
def judge_correction(model: PreTrainedModel, settings: BenchOptions, case: Case) -> float | None:
    """Raise unless the steps' share of h, h - h₀, is that of eager autograd in fp64.

    It can be a hundredth of h, which 16-bit outputs hide. So this takes two steps of the first
    layer, frozen in the model's own precision, with the model around it in fp32 or more.
    Returns the relative error, or None if the steps do next to nothing.
    """
    batch = {name: value[:_JUDGED_SEQUENCES] for name, value in case.batch.items()}
    config = replace(settings.config, layers=[0], steps=min(settings.config.steps, 2))
    short = shared_copy(model)
    del cast(nn.ModuleList, encoder_layers(short))[1:]
    exact = copy.deepcopy(short).double()
    around = exact if model.dtype == torch.float64 else copy.deepcopy(short).float()

    def hidden(backend: str | None, config: IMConfig) -> Tensor:
        mask = batch["attention_mask"]
        if backend is None:
            with eager_connections(encoder_layers(exact), mask, config):
                h: Tensor = exact(**batch)[0]
        else:
            spec = read_spec(around)[0].without_head()
            layer = read_spec(short)[0].layers[0]._replace(connection=config)
            engine = Engine(spec._replace(layers=(layer,)), model.device, None, backend)
            h = with_head_on_top(around, spec, engine)(**batch)[0]
        return h[mask.bool()].double()

    stock = replace(config, steps=0)
    truth = (exact_h := hidden(None, config)) - (exact_start := hidden(None, stock))
    if not truth.norm() > _LEAST_CORRECTION * exact_h.norm():
        return None

    def error(backend: str) -> float:
        """h₀ rounds as in a stock layer, or far less where a solver's full passes take int16."""
        h, starts = hidden(backend, config), (hidden(backend, stock), exact_start)
        return min(_difference([h - start], [truth]) for start in starts)

    ours, plain = error(settings.backend), error("torch")
    if not ours <= min(allowance(model.dtype, plain), _NO_CORRECTION):
        raise DisagreementError(
            f"{case.name}: the correction of imkern's steps is {ours:.1e} from the fp64 answer, "
            f"and that of its 'torch' back end {plain:.1e}. That is a fault."
        )
    return ours
