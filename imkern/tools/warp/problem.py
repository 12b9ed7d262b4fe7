"""A repair's problem: all that the solve and the final check need, built in one step."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from imkern.errors import ImkernError
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime import backends
from imkern.runtime.certificates.cover import variants_of
from imkern.runtime.certificates.requirements import (
    Requirement,
    check_readable,
    decisions_of,
    group,
    resolve,
    winning_labels,
)
from imkern.runtime.predict.decisions import Decision, gaps, rival_gaps
from imkern.runtime.predict.heads import Labels
from imkern.tools.warp.certify.cushion import cushion
from imkern.tools.warp.linearise.boundary_texts import boundary_texts
from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.linearise.submodel import Submodel
from imkern.tools.warp.options import Options
from imkern.tools.warp.progress import Progress
from imkern.tools.warp.structure import Structure, trace

_METRIC_ROWS = 2048  # the most that are sampled for the metric, for an edit in the head
_METRIC_TOKENS = 4096  # the same for an edit below the head, where the cost is by the token
_HELD_BACK = 0.2  # the share of the remain texts that a trial repair leaves out
_FEWEST = 20  # with fewer remain texts, none is left out


class Targets(NamedTuple):
    """The label and the margin that each of some rows must have."""

    rows: Tensor
    labels: Tensor
    margins: Tensor
    repair: Tensor  # True for a row to repair, and False for one to keep
    floors: Tensor  # gaps that are kept too if they can be; minus infinity where there is none

    def only(self, chosen: Tensor) -> "Targets":
        return Targets(*(column[chosen] for column in self))


class Unseen(NamedTuple):
    """Rows that a solve is not given, on which its side effects are measured."""

    source: str  # "holdout", or "remain" for the rows that a trial repair leaves out
    given: list[Requirement]
    decisions: list[Decision]
    rows: Tensor  # in the submodel
    logits: Tensor  # before the repair
    labelled: bool = True
    left_out: int = 0  # holdout rows that the repair sees
    truncated: int = 0

    @property
    def labels(self) -> Tensor:
        return torch.tensor([row.label for row in self.given])


def sufficient_gaps(margins: Tensor | float, cushion: float) -> Tensor:
    """A solve stops at these gaps. The extra half cushion allows for the final check's rounding."""
    return torch.as_tensor(margins, dtype=torch.float64) + 1.5 * cushion


@dataclass(frozen=True, eq=False)
class Problem:
    """Row i is `decisions[i]`, which must meet the requirements in `groups[i]`.

    A solve changes the weights of `submodel`, and nothing else.
    """

    classifier: LiveClassifier
    options: Options
    served: Sequence[str]  # the precisions in whose frozen encoder the margins must hold too
    structure: Structure
    submodel: Submodel
    decisions: list[Decision]
    groups: list[list[Requirement]]
    given: list[tuple[Requirement, int]]  # each with its row, in the user's order; no variants
    truncated: int  # how many of the given texts were cut
    targets: Targets
    logits: Tensor  # before the repair
    gaps: Tensor  # before the repair, as `submodel.gaps` gives them
    cushion: float
    held_back: Tensor  # True for a row that a trial repair leaves out
    boundary: tuple[Tensor, Tensor]  # the boundary texts' rows in `submodel`, and their logits

    def satisfied(self) -> Tensor:
        """Which rows need no change. A remain row can need one only in a served precision."""
        start, margins = gaps(self.logits, self.targets.labels), self.targets.margins
        sufficient = sufficient_gaps(margins, self.cushion)
        repaired = start >= sufficient_gaps(float(self.options.margin), self.cushion)
        inherited = torch.tensor([same[-1].role == "inherited" for same in self.groups])
        kept = (start == margins) | (start >= sufficient)
        served = self.gaps[:, self.logits.shape[1] :] >= sufficient[:, None]
        return (repaired | ~self.targets.repair) & (kept | ~inherited) & served.all(1)

    def typical_jacobians(self, targets: Targets) -> Iterator[Factors]:
        """For the whitened metric: those of some remain rows, and of the boundary texts."""
        remain = _sample(targets.rows[~targets.repair], self.decisions, self.submodel)
        batch = _METRIC_ROWS if self.submodel.in_head else 32
        for rows, logits in ((remain, self.logits[remain]), self.boundary):
            labels = logits.argmax(1)
            rivals = rival_gaps(logits, labels).argmin(1)
            for part in torch.arange(len(rows)).split(batch):
                yield self.submodel.factors(rows[part], labels[part], rivals[part])


def build_problem(
    classifier: LiveClassifier,
    requirements: Sequence[Requirement],
    options: Options,
    served: Sequence[str] = (),
    progress: Progress | None = None,
) -> Problem:
    """Runs every row through the model once, since a remain row's margin depends on its gap."""
    progress, first = progress or Progress(shown=False), classifier.shard.first
    given, truncated = decisions_of(requirements, classifier)
    given, by_decision = _with_variants(given, classifier)
    decisions = list(by_decision)
    check_readable([one for one in requirements if one.role == "repair"], classifier)
    shortest = min((one.longest for one in decisions), key=lambda one: len(one.ids))
    structure = trace(classifier, shortest)
    layer = structure.choose(classifier.model, options.layer)
    submodel = Submodel(classifier, structure, layer, options.backend, served)

    progress.stage("read", len(decisions) * submodel.passes)
    logits = first(submodel.add(decisions, progress.advance))
    if not (finite := logits.isfinite().all(1)).all():
        broken = by_decision[decisions[int(finite.byte().argmin())]][0]
        raise ImkernError(f"The model's logits are not finite on {broken}.")
    resolved = resolve(by_decision.values(), logits.numpy(), float(options.least_remain_gap))
    groups = [[resolved[one][0] for one in same] for same in by_decision.values()]
    targets = _targets(groups, with_floors=options.remain_margin is None)

    dtypes = [submodel.weight.dtype]
    if "bf16" in served and backends.resolve(options.backend, submodel.weight.device) != "cpu":
        dtypes.append(torch.bfloat16)  # on other back ends, its rounding depends on the batch
    start = rival_gaps(logits, targets.labels)
    if served and submodel.in_head:
        start = first(submodel.gaps(targets.rows, targets.labels))

    held_back, mixed = _held_back(decisions, groups, options), []
    if options.metric == "whitened" and classifier.head.kind == Labels.kind:
        usable = _sample((~targets.repair & ~held_back).nonzero()[:, 0], decisions, submodel)
        texts = [groups[i][0].text for i in usable.tolist()]
        mixed = boundary_texts(texts, logits[usable].argmax(1).tolist())
    extra = [one for (one,) in classifier.decisions(mixed)[0] if one]
    return Problem(
        classifier=classifier,
        options=replace(options, layer=layer),
        served=served,
        structure=structure,
        submodel=submodel,
        decisions=decisions,
        groups=groups,
        given=[resolved[one] for one, _ in given],
        truncated=truncated,
        targets=targets,
        logits=logits,
        gaps=start,
        cushion=max(cushion(dtype, logits, targets.margins) for dtype in dtypes),
        held_back=held_back,
        boundary=(len(decisions) + torch.arange(len(extra)), submodel.add(extra, views=False)),
    )


def held_back_rows(problem: Problem, labelled: bool) -> Unseen | None:
    """For an estimate. None if there are too few remain rows."""
    rows = problem.held_back.nonzero()[:, 0]
    given = [next(one for one in problem.groups[i] if not one.overridden) for i in rows.tolist()]
    decisions = [problem.decisions[i] for i in rows.tolist()]
    return (
        Unseen("remain", given, decisions, rows, problem.logits[rows], labelled) if given else None
    )


def holdout_rows(problem: Problem, holdout: Sequence[Requirement], progress: Progress) -> Unseen:
    """Adds them to the submodel. Call it before any solve."""
    pairs, truncated = decisions_of(holdout, problem.classifier)
    seen, submodel = set(problem.decisions), problem.submodel
    new = [pair for pair in pairs if pair[1] not in seen]
    given, decisions = [row for row, _ in new], [decision for _, decision in new]
    rows = len(submodel) + torch.arange(len(new))
    progress.stage("holdout", len(new))
    logits = problem.classifier.shard.first(submodel.add(decisions, progress.advance, views=False))
    return Unseen("holdout", given, decisions, rows, logits, True, len(pairs) - len(new), truncated)


def _with_variants(
    given: list[tuple[Requirement, Decision]], classifier: LiveClassifier
) -> tuple[list[tuple[Requirement, Decision]], dict[Decision, list[Requirement]]]:
    """The rows, and the groups of rows and variants. An overridden row loses its covers."""
    groups = group(given)
    given = [
        (replace(row, covers=[]), decision)
        if row.covers and row.label not in winning_labels(groups[decision])
        else (row, decision)
        for row, decision in given
    ]
    variants = [variant for row, _ in given for variant in variants_of(row)]
    return given, group(given + decisions_of(variants, classifier)[0])


def _targets(groups: list[list[Requirement]], with_floors: bool) -> Targets:
    kept = [[one for one in same if not one.overridden] for same in groups]
    floors = [same[0].floor if with_floors else None for same in kept]
    return Targets(
        torch.arange(len(groups)),
        torch.tensor([same[0].label for same in kept]),
        torch.tensor([max(one.margin for one in same) for same in kept], dtype=torch.float64),
        torch.tensor([same[0].role == "repair" for same in groups]),
        torch.tensor([-torch.inf if one is None else one for one in floors], dtype=torch.float64),
    )


def _held_back(
    decisions: list[Decision], groups: list[list[Requirement]], options: Options
) -> Tensor:
    """Chooses among texts that were never repaired. A text's decisions stay together."""

    def only_remains(row: Requirement) -> bool:
        was_remain = row.role == "inherited" and row.margin <= options.least_remain_gap
        return not row.from_cover and (row.role == "remain" or was_remain)

    pairs = zip(decisions, groups, strict=True)
    guarded = {one.inputs for one, same in pairs if not all(map(only_remains, same))}
    texts = [*dict.fromkeys(one.inputs for one in decisions if one.inputs not in guarded)]
    count = int(_HELD_BACK * len(texts)) if len(texts) >= _FEWEST else 0
    chosen = set(random.Random(0).sample(texts, count))
    return torch.tensor([one.inputs in chosen for one in decisions])


def _sample(rows: Tensor, decisions: list[Decision], submodel: Submodel) -> Tensor:
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    if submodel.in_head:
        return rows[:_METRIC_ROWS]
    lengths = torch.tensor([len(decisions[i].longest.ids) for i in rows.tolist()])
    return rows[lengths.cumsum(0) <= _METRIC_TOKENS]
