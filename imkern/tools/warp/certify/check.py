"""The gaps that decide a repair, from forward passes of the repaired model itself."""

import torch
from torch import Tensor

from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.certificates.served import arithmetic
from imkern.runtime.folders import record
from imkern.runtime.predict.decisions import gaps
from imkern.runtime.predict.text_model import Advance, unnoticed
from imkern.tools.warp.patch import write_weights
from imkern.tools.warp.problem import Problem

_NEAREST = 64  # this many rows, the nearest to their margins, always run
_NEAR = 10  # so does any row within this many cushions of its margin


class Check:
    """Measures a copy of the model that has the edit's weights, on each row of the problem."""

    def __init__(self, problem: Problem) -> None:
        classifier, edit, first = problem.classifier, problem.edit, problem.classifier.shard.first
        problem.progress.stage("check", len(problem.decisions))
        edit.load(map(first, edit.weights.values()))
        self.repaired = classifier.on(shared_copy(classifier.model, edit.weights))
        write_weights(self.repaired.model, edit.weights)
        # An IM model may amplify rounding in a few rows, which no sample would show.
        known: list[Tensor | None] = [None] * (1 + len(problem.served))
        if edit.stands_for_model and not hasattr(classifier.model.config, record.KEY):
            known = [*first(edit.views(problem.targets.rows)).unbind(1)]
        self.logits, self.rerun = _logits(
            problem, self.repaired, known[0], problem.progress.advance
        )
        self.served: dict[str, Tensor] = {}  # the gaps in each precision
        self.arithmetic: dict[str, str] = {}  # what really multiplied in each
        for name, view in zip(problem.served, known[1:], strict=True):
            frozen = self.repaired.frozen(name, problem.options.backend)
            self.arithmetic |= arithmetic(frozen)
            self.served[name] = gaps(_logits(problem, frozen, view)[0], problem.targets.labels)


def _logits(
    problem: Problem, model: LiveClassifier, known: Tensor | None, advance: Advance = unnoticed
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
