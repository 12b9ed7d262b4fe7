"""A repair's rows, read and checked, and bound to a layer."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from imkern.data.columns import Columns
from imkern.data.rows import read_rows
from imkern.kernels import backends
from imkern.models.classifier import Classifier, gaps, rival_gaps
from imkern.warp import requirements
from imkern.warp.certify.certificate import Certificate, certified_requirements
from imkern.warp.certify.cushion import cushion
from imkern.warp.linearise.factors import Factors
from imkern.warp.linearise.submodel import Submodel
from imkern.warp.solve.boundary_texts import boundary_texts
from imkern.warp.solve.metric import Metric
from imkern.warp.solve.solver import Problem, enough
from imkern.warp.structure import trace

MAX_REPAIR_ROWS, MAX_ROWS = 5_000, 200_000
METRICS, PREPROCESSING = ("whitened", "plain"), ("auto", "always", "never")
_METRIC_ROWS, _METRIC_TOKENS = 2048, 4096  # of each kind: in the head, and below it
_HELD_BACK, _FEWEST = 0.2, 20  # of the remain rows, if there are that many


@dataclass(frozen=True)
class Options:
    """As in `imkern.repair`."""

    layer: str | None = None
    margin: float = 1.0
    remain_margin: float = 0.3
    rank: int | None = None
    metric: str = "whitened"
    preprocess: str = "auto"
    allow_partial: bool = False
    backend: str = "auto"

    def __post_init__(self) -> None:
        for name in ("margin", "remain_margin"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name}={value!r} must be a finite number, 0 or more.")
        if self.rank is not None and (not isinstance(self.rank, int) or self.rank < 1):
            raise ValueError(f"rank={self.rank!r} must be None, or a whole number from 1 up.")
        for name, choices in (("metric", METRICS), ("preprocess", PREPROCESSING)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name}={getattr(self, name)!r} must be one of {choices}.")
        backends.check_name(self.backend)


def read_requirements(
    classifier: Classifier,
    repair: Any,
    remain: Any,
    options: Options,
    columns: Columns | None = None,
    earlier: Certificate | None = None,
) -> list[requirements.Requirement]:
    wrong = read_rows(repair, columns, most=MAX_REPAIR_ROWS, name="repair")
    how = {"name": "remain", "labels": "optional", "empty": isinstance(remain, list | tuple)}
    kept = [] if remain is None else read_rows(remain, columns, most=MAX_ROWS, **how)
    return [
        *requirements.requirements_of(wrong, "repair", float(options.margin), classifier),
        *requirements.requirements_of(kept, "remain", float(options.remain_margin), classifier),
        *(certified_requirements(earlier) if earlier else []),
    ]


class Job:
    """Row i of `problem` and of `submodel` is `groups[i]`. Boundary texts come after them."""

    def __init__(
        self, classifier: Classifier, given: Sequence[requirements.Requirement], options: Options
    ):
        tokens, truncated = classifier.encode([requirement.text for requirement in given])
        self.classifier, self.options, self.truncated = classifier, options, sum(truncated)
        self.given, groups = given, requirements.group(given, tokens)
        self.tokens, self.groups = list(groups), list(groups.values())
        self.structure = trace(classifier, min(tokens, key=lambda one: len(one.ids)))
        self.layer = self.structure.choose(classifier.model, options.layer)
        self.submodel = Submodel(classifier, self.structure, self.layer, options.backend)

    def start(self, advance: Callable[[int], object] = lambda rows: None) -> None:
        """Runs the rows through the model as it is, and settles their labels and margins."""
        self.logits = self.submodel.add(self.tokens, advance)
        if not (finite := self.logits.isfinite().all(1)).all():
            broken = self.groups[int(finite.byte().argmin())][0]
            raise ValueError(f"The model's logits are not finite on {broken}.")
        top = self.logits.topk(2).values
        gap_of = self.logits - torch.where(self.logits == top[:, :1], top[:, 1:], top[:, :1])
        present = self.groups, self.logits.argmax(1).tolist(), gap_of.tolist()
        settle = partial(requirements.settle, remain_margin=float(self.options.remain_margin))
        settled = map(settle, *present)
        labels, margins = zip(*settled, strict=True)
        self.problem = Problem(
            torch.arange(len(labels)),
            torch.tensor(labels),
            torch.tensor(margins, dtype=torch.float64),
            torch.tensor([same[0].role == "repair" for same in self.groups]),
        )
        self.cushion = cushion(self.submodel.weight.dtype, self.logits, self.problem.margins)
        fresh = [i for i, same in enumerate(self.groups) if {g.role for g in same} == {"remain"}]
        count = int(_HELD_BACK * len(fresh)) if len(fresh) >= _FEWEST else 0
        self.held_back = torch.zeros(len(labels), dtype=torch.bool)
        self.held_back[random.Random(0).sample(fresh, count)] = True
        self._boundary_texts: tuple[Tensor, Tensor] | None = None

    def satisfied(self) -> Tensor:
        """The rows that call for no change. A remain row never does."""
        start, margins = gaps(self.logits, self.problem.labels), self.problem.margins
        repaired = start >= enough(float(self.options.margin), self.cushion)
        inherited = torch.tensor([same[-1].role == "inherited" for same in self.groups])
        kept = (start == margins) | (start >= enough(margins, self.cushion))
        return (repaired | ~self.problem.repair) & (kept | ~inherited)

    def metric(self, problem: Problem) -> Metric:
        """For the submodel's present weights, from the remain rows of `problem`."""
        whitened = self.options.metric == "whitened"
        ordinary = self._ordinary(problem.rows[~problem.repair]) if whitened else []
        return Metric.of(self.submodel.weight, self.options.rank, ordinary)

    def _ordinary(self, remain: Tensor) -> Iterator[Factors]:
        if self._boundary_texts is None:  # never of rows that are held back
            usable = self._sample((~self.problem.repair & ~self.held_back).nonzero()[:, 0])
            texts = [self.groups[i][0].text for i in usable.tolist()]
            mixed = boundary_texts(texts, self.logits[usable].argmax(1).tolist())
            places = len(self.submodel) + torch.arange(len(mixed))
            self._boundary_texts = places, self.submodel.add(self.classifier.encode(mixed)[0])
        remain = self._sample(remain)
        for rows, logits in ((remain, self.logits[remain]), self._boundary_texts):
            labels = logits.argmax(1)
            rivals = rival_gaps(logits, labels).argmin(1)
            for part in torch.arange(len(rows)).split(
                _METRIC_ROWS if self.submodel.in_head else 32
            ):
                yield self.submodel.factors(rows[part], labels[part], rivals[part])

    def _sample(self, rows: Tensor) -> Tensor:
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        if self.submodel.in_head:
            return rows[:_METRIC_ROWS]
        lengths = torch.tensor([len(self.tokens[i].ids) for i in rows.tolist()])
        return rows[lengths.cumsum(0) <= _METRIC_TOKENS]
