"""Which layer to repair: one linearised solve for each, on a sample of the rows."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch

from imkern.errors import ImkernError
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.certificates.certificate import Record
from imkern.runtime.certificates.requirements import Requirement
from imkern.runtime.progress import progress_bar
from imkern.tools.reports import terminal
from imkern.tools.warp.options import Options
from imkern.tools.warp.problem import Problem
from imkern.tools.warp.solve import qp

_SAMPLE = {"repair": 16, "remain": 64}


@torch.no_grad()
def rank_layers(
    classifier: LiveClassifier, given: Sequence[Requirement], options: Options
) -> list[Record]:
    """Layers whose step mostly meets the margins come first, by how little it moves other rows."""
    sample = []
    for role, most in _SAMPLE.items():
        rows = [requirement for requirement in given if requirement.role == role]
        sample += random.Random(0).sample(rows, min(most, len(rows)))
    options = replace(options, metric="plain", layer=None)
    layers = Problem(classifier, sample, options).structure.linears
    scores = [
        _score(Problem(classifier, sample, replace(options, layer=layer)))
        for layer in progress_bar("Ranking", unit="layer", iterable=layers)
    ]
    return sorted(scores, key=lambda score: (score["shortfall"] > 0.5, score["drift"]))


def _score(problem: Problem) -> Record:
    if not problem.held_back.any():
        raise ImkernError("Ranking the layers needs twenty or more different remain rows.")
    targets, edit = problem.targets.only(~problem.held_back), problem.edit
    gaps, rivals = problem.gaps[targets.rows].min(1)
    factors = edit.factors(targets.rows, targets.labels, rivals)
    metric, needed = problem.metric(targets), targets.margins - gaps
    cap = torch.full_like(needed, 1e6)
    change = qp.solve(factors, metric, needed, cap, 0 * cap, 1e-3).change
    size = float(change.norm() / edit.weight.float().norm())
    edit.weight.add_(change)
    after = edit.gaps(problem.targets.rows, problem.targets.labels).amin(1)
    left = (targets.margins - after[targets.rows]).clamp(0).sum()
    return {
        "layer": problem.layer,
        "sensitivity": float(factors.take(targets.repair.nonzero()[:, 0]).norms().mean()),
        "change": size,
        "shortfall": float(left / needed.clamp(0).sum().clamp(1e-9)),
        "drift": float((after - problem.gaps.amin(1))[problem.held_back].square().mean().sqrt()),
    }


def table(scores: Sequence[Record]) -> str:
    names = ["sensitivity", "change", "shortfall", "drift"]
    rows = [[score["layer"], *(f"{score[name]:.3g}" for name in names)] for score in scores]
    return (
        f"{terminal.table(['layer', *names], rows)}\n\n"
        "From one step on a sample of the rows; best first. sensitivity: the mean norm of a gap's\n"
        "Jacobian. change: the step's norm over the weight's. shortfall: the share of it that the\n"
        "real model still has after the step. drift: the RMS change of other remain rows' gaps."
    )
