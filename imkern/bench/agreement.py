"""The check that imkern and eager autograd compute the same thing."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from imkern.bench.cases import Case
from imkern.bench.contenders import Contender, Results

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


def check_agreement(
    ours: Results, eager: Results, contenders: dict[str, Contender], case: Case
) -> dict[str, float]:
    """Returns the relative difference of each kind of result, or raises."""
    differences = {kind: _difference(ours[kind], eager[kind]) for kind in eager}
    if not all(map(math.isfinite, differences.values())):
        raise DisagreementError(
            f"{case.name}: the results are not finite, so they cannot be compared. "
            "This setting may overflow at this precision."
        )
    if max(differences.values()) > CLOSE_ENOUGH:
        _judge_by_fp64(contenders, case)
    return differences


def _judge_by_fp64(contenders: dict[str, Contender], case: Case) -> None:
    """16 bits or an unstable setting can part two right answers: see which is further off."""
    batch = {name: value[:_JUDGED_SEQUENCES] for name, value in case.batch.items()}
    eager, training = contenders["eager"], case.workload.training
    truth = replace(eager, model=copy.deepcopy(eager.model).double())(batch, training)
    results = [contenders[name](batch, training) for name in ("imkern", "eager")]
    for kind, expected in truth.items():
        ours, theirs = (_difference(result[kind], expected) for result in results)
        if not ours <= ERROR_FACTOR * theirs:
            raise DisagreementError(
                f"{case.name}: imkern's {kind} are {ours:.1e} from the fp64 answer and eager's "
                f"{theirs:.1e}. More than {ERROR_FACTOR} times eager's error is a fault."
            )
