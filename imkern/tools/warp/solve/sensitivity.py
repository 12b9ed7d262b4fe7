"""Preprocessing: raising the norm of the Jacobians, where a saturated head makes them tiny."""

import torch

from imkern.runtime.contract import state_dtype
from imkern.runtime.predict.decisions import rival_gaps
from imkern.tools.warp.linearise.edit import Edit
from imkern.tools.warp.problem import Targets

_STEPS, _RATE = 30, 1e-3
_ROWS = 64  # the batch has this many rows to repair, and as many to keep
_PROBES = 16  # the rows to repair on which the sensitivity is measured


def sensitivity(edit: Edit, probes: Targets) -> float:
    """The mean ‖G‖ of the rows' gaps."""
    rivals = rival_gaps(edit.logits(probes.rows), probes.labels).argmin(1)
    return float(edit.factors(probes.rows, probes.labels, rivals).norms().mean())


def raise_sensitivity(edit: Edit, targets: Targets) -> dict[str, float]:
    """Takes Adam's steps on the layer and the classifier, and keeps the most sensitive weights.

    The loss is cross-entropy. Its gradient on a wrong row moves saturated units back into range.
    """
    repair, remain = (kind.nonzero()[:_ROWS, 0] for kind in (targets.repair, ~targets.repair))
    batch, probes = targets.only(torch.cat([repair, remain])), targets.only(repair[:_PROBES])
    weights = list(edit.weights.values())
    exact = [weight.to(state_dtype(weight.dtype), copy=True) for weight in weights]
    optimizer = torch.optim.Adam(exact, _RATE, eps=1e-16)  # a saturated gradient is tiny
    found = {"before": sensitivity(edit, probes), "steps": 0}
    found["after"], best = found["before"], [weight.clone() for weight in weights]
    for step in range(1, _STEPS + 1):
        for tensor, grad in zip(exact, edit.gradients(batch.rows, batch.labels), strict=True):
            tensor.grad = grad
        optimizer.step()
        edit.load(exact)
        if (now := sensitivity(edit, probes)) > found["after"]:
            found, best = found | {"after": now, "steps": step}, [w.clone() for w in weights]
    edit.load(best)
    return found
