"""Preprocessing: raising the norm of the Jacobians, where a saturated head makes them tiny."""

import torch

from imkern.runtime.contract import state_dtype
from imkern.runtime.predict.decisions import rival_gaps
from imkern.tools.warp.linearise.submodel import Submodel
from imkern.tools.warp.problem import Targets

_STEPS, _RATE = 30, 1e-3
_ROWS = 64  # the batch has this many rows to repair, and as many to keep
_PROBES = 16  # the rows to repair on which the sensitivity is measured


def sensitivity(submodel: Submodel, probes: Targets) -> float:
    """The mean ‖G‖ of the rows' gaps."""
    rivals = rival_gaps(submodel.logits(probes.rows), probes.labels).argmin(1)
    return float(submodel.factors(probes.rows, probes.labels, rivals).norms().mean())


def raise_sensitivity(submodel: Submodel, targets: Targets) -> dict[str, float]:
    """Takes Adam's steps on the layer and the classifier, and keeps the most sensitive weights.

    The loss is cross-entropy. Its gradient on a wrong row moves saturated units back into range.
    """
    repair, remain = (kind.nonzero()[:_ROWS, 0] for kind in (targets.repair, ~targets.repair))
    batch, probes = targets.only(torch.cat([repair, remain])), targets.only(repair[:_PROBES])
    weights = list(submodel.weights.values())
    exact = [weight.to(state_dtype(weight.dtype), copy=True) for weight in weights]
    optimizer = torch.optim.Adam(exact, _RATE, eps=1e-16)  # a saturated gradient is tiny
    found = {"before": sensitivity(submodel, probes), "steps": 0}
    found["after"], best = found["before"], [weight.clone() for weight in weights]
    for step in range(1, _STEPS + 1):
        for tensor, grad in zip(exact, submodel.gradients(batch.rows, batch.labels), strict=True):
            tensor.grad = grad
        optimizer.step()
        submodel.load(exact)
        if (now := sensitivity(submodel, probes)) > found["after"]:
            found, best = found | {"after": now, "steps": step}, [w.clone() for w in weights]
    submodel.load(best)
    return found
