"""The gaps that decide a repair, from forward passes of the repaired model itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from imkern.on_transformers import record
from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.predict.decisions import gaps
from imkern.runtime.predict.text_model import Advance
from imkern.tools.warp.patch import write_weights
from imkern.tools.warp.problem import Problem

_NEAREST = 64  # this many rows, the nearest to their margins, always run
_NEAR = 10  # so does any row within this many cushions of its margin


class Check(NamedTuple):
    """Each tensor has an entry for each row of the problem."""

    repaired: LiveClassifier
    logits: Tensor
    served: dict[str, Tensor]  # the gaps in each precision
    rerun: int  # how many rows ran through the whole of `repaired`

    def least_gaps(self, labels: Tensor) -> Tensor:
        return torch.stack([gaps(self.logits, labels), *self.served.values()]).amin(0)

    def errors(self, labels: Tensor) -> Tensor:
        """How far each gap is below the model's own, in the worst served precision."""
        return gaps(self.logits, labels) - torch.stack([*self.served.values()]).amin(0)


def check(problem: Problem, advance: Advance) -> Check:
    """Measures a copy of the model that has the submodel's weights."""
    classifier, submodel, targets = problem.classifier, problem.submodel, problem.targets
    first = classifier.shard.first
    submodel.load([first(weight) for weight in submodel.weights.values()])
    repaired = classifier.on(shared_copy(classifier.model, submodel.weights))
    write_weights(repaired.model, submodel.weights)
    # An IM model may amplify rounding in a few rows, which no sample would show.
    known: list[Tensor | None] = [None] * (1 + len(problem.served))
    if submodel.in_head and submodel.on_frozen and not hasattr(repaired.model.config, record.KEY):
        known = [*first(submodel.views(targets.rows)).unbind(1)]
    logits, rerun = _logits(problem, repaired, known[0], advance)
    served = {}
    for name, view in zip(problem.served, known[1:], strict=True):
        frozen_logits, _ = _logits(problem, repaired.frozen(name, problem.options.backend), view)
        served[name] = gaps(frozen_logits, targets.labels)
    return Check(repaired, logits, served, rerun)


def _logits(
    problem: Problem,
    model: LiveClassifier,
    known: Tensor | None,
    advance: Advance = lambda done: None,
) -> tuple[Tensor, int]:
    """Every row's logits in `model`, and how many rows had to run.

    `known` has the repaired head's logits on the frozen encoder's cached vectors. If they are
    within half a cushion of the model's on the rows near their margins, the other rows keep them.
    """

    def run(rows: Tensor) -> Tensor:
        decisions = [problem.decisions[i] for i in rows.tolist()]
        return torch.from_numpy(model.decide(decisions, advance))

    if known is None:
        return run(torch.arange(len(problem.decisions))), len(problem.decisions)
    labels, logits = problem.targets.labels, known.clone()
    slack = gaps(known, labels) - problem.targets.margins
    count = max(_NEAREST, len(slack) - int((slack > _NEAR * problem.cushion).sum()))
    near, clear = slack.nan_to_num(-torch.inf).argsort(stable=True).tensor_split([count])
    logits[near] = run(near)
    if (gaps(logits, labels) - gaps(known, labels)).abs().max() <= problem.cushion / 2:
        advance(len(clear))
        return logits, len(near)
    logits[clear] = run(clear)
    return logits, len(logits)
