"""The check that imkern and eager autograd compute the same thing."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from imkern.models.families import encoder_layers
from imkern.tasks.bench.cases import Case
from imkern.tasks.bench.contenders import Contender, Results, Settings, connected

CLOSE_ENOUGH = 1e-3
ERROR_FACTOR = 4
_JUDGED_SEQUENCES = 2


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


def judge_one_step(model: PreTrainedModel, settings: Settings, case: Case) -> None:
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
