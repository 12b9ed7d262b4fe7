"""Which layer to repair. One backward pass predicts each one's harm, and the best few are tried."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from imkern.errors import ImkernError
from imkern.on_torch.kernels.ieee import ieee_products
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.certificates.certificate import Record
from imkern.runtime.certificates.cover import variants_of
from imkern.runtime.certificates.requirements import Requirement, decisions_of
from imkern.runtime.data.row import in_groups
from imkern.runtime.predict.decisions import Decision, gaps, rival_gaps
from imkern.runtime.progress import progress_bar
from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.linearise.survey import Survey
from imkern.tools.warp.options import AUTO, Options
from imkern.tools.warp.problem import FEWEST, Problem
from imkern.tools.warp.solve.sequential_qp import SequentialQP
from imkern.tools.warp.structure import matrix

_REPAIR, _REMAIN, _PROBES = 16, 48, 32  # rows of the sample. A trial is not given the probes.
_SEARCHED = 256  # rows of each kind, among which the sample's are sought
_TRIED = 3  # beside the default layer
_ROUNDS = 8  # of a trial
_HELD = 0.05  # a trial holds the rows if it leaves no more than this share of their shortfall
_RIDGE = 0.05  # on the remain rows of a Gram matrix, relative to their mean diagonal
_VAST = 1e9  # stands for a score that is not finite, which JSON lacks
_TOO_FAR = 0.5  # a step of this norm, over its weight's, has left its linearisation


@torch.no_grad()
@ieee_products()
def rank_layers(
    classifier: LiveClassifier, given: Sequence[Requirement], options: Options
) -> list[Record]:
    """A record for each Linear. Those that were tried come first, and the best leads each part.

    There are none if no row was found to lack its margin, since any layer then holds them.
    """
    rows = random.Random(0).sample(given, len(given))
    if not (short := _short_rows(classifier, rows)):
        return []
    remain, probes = _other_rows(classifier, rows, short)
    usual = Problem(classifier, sample := short + remain, replace(options, layer=AUTO))
    scores = _predicted(usual)
    others = [score["layer"] for score in scores if score["layer"] != usual.layer]
    found = {}
    for layer in progress_bar("Trying", unit="layer", iterable=[usual.layer, *others[:_TRIED]]):
        problem = usual
        if layer != usual.layer:
            problem = Problem(classifier, sample, replace(options, layer=layer))
        found[layer] = classifier.shard.first(_tried(problem, probes)).tolist()
    for score in scores:
        score["shortfall"], score["drift"] = found.get(score["layer"], (None, None))
        score["default"] = score["layer"] == usual.layer
    tried = [score for score in scores if score["layer"] in found]
    # In a tie the default wins, since it is the fastest.
    tried.sort(key=lambda s: (max(s["shortfall"], _HELD), s["drift"], not s["default"]))
    return tried + [score for score in scores if score["layer"] not in found]


def holds(score: Record) -> bool:
    """Whether the layer was tried, and met the sample's margins."""
    return score["shortfall"] is not None and score["shortfall"] <= _HELD


def _short_rows(classifier: LiveClassifier, rows: Sequence[Requirement]) -> list[Requirement]:
    """Some that lack their margins, as rows to repair. The others say nothing of a layer.

    An earlier repair's rows lack theirs if the weights have changed since.
    """
    short: list[Requirement] = []
    for role in "repair", "inherited":
        own = sorted((row for row in rows if row.role == role), key=lambda row: -row.margin)
        variants = [variant for row in own for variant in variants_of(row)]
        random.Random(0).shuffle(variants)
        for part in in_groups(own[:_SEARCHED] + variants[:_SEARCHED], _REPAIR):
            decisions = [decision for _, decision in decisions_of(part, classifier)[0]]
            logits = classifier.shard.first(torch.from_numpy(classifier.decide(decisions)))
            found = gaps(logits, torch.tensor([row.label for row in part])).tolist()
            short += [row for row, gap in zip(part, found, strict=True) if gap < row.margin]
            if len(short) >= _REPAIR:
                break
        if short:
            break
    return [replace(row, role="repair", covers=[], from_cover=None) for row in short[:_REPAIR]]


def _other_rows(
    classifier: LiveClassifier, rows: Sequence[Requirement], short: Sequence[Requirement]
) -> tuple[list[Requirement], list[Decision]]:
    """A trial's remain rows, and the probes. Neither has the other's tokens, or those to repair."""
    repair = [*short, *(row for row in rows if row.role == "repair")]
    taken = {decision.inputs for _, decision in decisions_of(repair, classifier)[0]}
    others = [row for row in rows if row.role != "repair"]
    texts = set(list(dict.fromkeys(row.text for row in others))[:_SEARCHED])
    seen = decisions_of([row for row in others if row.text in texts], classifier)[0]
    seen = [(row, decision) for row, decision in seen if decision.inputs not in taken]
    if len(free := list(dict.fromkeys(decision.inputs for _, decision in seen))) < FEWEST:
        raise ImkernError("Comparing the layers needs twenty or more different remain rows.")
    unseen = set(free[: min(_PROBES, len(free) // 3)])
    remain = [replace(row, covers=[]) for row, decision in seen if decision.inputs not in unseen]
    probes = dict.fromkeys(decision for _, decision in seen if decision.inputs in unseen)
    return remain[:_REMAIN], [*probes][:_PROBES]


def _predicted(problem: Problem) -> list[Record]:
    """For each Linear that can be edited, the best first."""
    classifier, structure, targets = problem.classifier, problem.structure, problem.targets
    layers = structure.editable(classifier.model)
    start, rivals = rival_gaps(problem.logits, targets.labels).min(1)
    needed = (targets.margins - start).clamp(0)
    survey = Survey(classifier, structure, problem.options.backend)
    each = survey.jacobians(layers, problem.decisions, targets.labels, rivals)
    found = torch.stack([_linear_step(factors, needed) for _, factors in each])
    found[:, 1] /= torch.tensor(
        [float(matrix(classifier.model.get_submodule(layer)).float().norm()) for layer in layers]
    ).clamp_min(1e-30)
    names = "sensitivity", "change", "predicted_drift"
    scores: list[Record] = [
        {"layer": layer, **dict(zip(names, values, strict=True))}
        for layer, values in zip(layers, classifier.shard.first(found).tolist(), strict=True)
    ]
    return sorted(scores, key=lambda own: (max(own["change"], _TOO_FAR), own["predicted_drift"]))


def _linear_step(factors: Factors, needed: Tensor) -> Tensor:
    """The least step that adds `needed` to the gaps: the mean ‖G‖, its norm, and its drift.

    The step solves (K + ridge) α = needed, so it also keeps the other rows about where they are.
    Had it not been given row i, it would move that by -α_i / (K + ridge)⁻¹_ii.
    """
    gram, short = factors.gram().cpu().double(), needed > 0
    squares = gram.diagonal().clamp(0)
    ridge = torch.where(short, 1e-4 * squares, _RIDGE * squares.where(~short, 0).mean())
    inverse = torch.linalg.inv(gram + torch.diag(ridge + 1e-6 * squares.mean() + 1e-30))
    alpha = inverse @ needed
    # A row with no Jacobian adds nothing to the step, and so counts by its ridge, as a vast one.
    norm, moves = (alpha @ needed).clamp(0).sqrt(), (alpha / inverse.diagonal())[~short]
    sensitivity = squares[short].sqrt().sum() / max(int(short.sum()), 1)
    return torch.stack([sensitivity, norm, moves.square().mean().sqrt()]).nan_to_num(_VAST, _VAST)


def _tried(problem: Problem, probes: Sequence[Decision]) -> Tensor:
    """A few rounds on the real model: the share of the shortfall that is left, and the drift."""
    edit, targets = problem.edit, problem.targets
    rows, before = edit.add(probes)
    raised = targets.raised(problem.floors(targets))
    loop = SequentialQP(edit, raised, problem.metric(targets), problem.gaps, problem.cushion)
    loop.run(problem.progress, _ROUNDS)
    needed, left = ((targets.margins - own.amin(1)).clamp(0) for own in (problem.gaps, loop.gaps))
    labels = before.argmax(1)
    moves = gaps(edit.logits(rows), labels) - gaps(before, labels)
    found = left.sum() / needed.sum().clamp_min(1e-9), moves.square().mean().sqrt()
    return torch.stack(found).nan_to_num(_VAST, _VAST)
