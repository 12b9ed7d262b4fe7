"""A repair's problem: all that the solve and the final check need, built in one step."""

import copy
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from imkern.errors import ImkernError
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime import backends
from imkern.runtime.certificates.requirements import Requirement, decisions_of
from imkern.runtime.data.rows import Text
from imkern.runtime.predict.decisions import Decision, gaps, rival_gaps
from imkern.runtime.predict.heads import Labels
from imkern.tools.warp.certify.radius import cushion
from imkern.tools.warp.groups import grouped, resolve
from imkern.tools.warp.linearise.boundary_texts import blended_texts, boundary_texts
from imkern.tools.warp.linearise.edit import Edit
from imkern.tools.warp.linearise.factors import Factors
from imkern.tools.warp.linearise.head_edit import HeadEdit
from imkern.tools.warp.linearise.inner_edit import InnerEdit
from imkern.tools.warp.options import Options
from imkern.tools.warp.progress import Progress
from imkern.tools.warp.solve.metric import Metric
from imkern.tools.warp.structure import Structure, trace

_HELD_BACK = 0.2  # the share of the remain texts that a trial repair leaves out
_ANCHOR_SHARE = 0.95  # of its gap, which an anchor keeps
AIM = 0.02  # how far above its margin and the cushion each gap is aimed
FEWEST = 20  # with fewer remain texts, none is left out
# Off the `cpu` back end, how these round depends on the batch.
_OPERANDS = {"fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.bfloat16}


class Targets(NamedTuple):
    """The label and the margin that each of some rows must have."""

    rows: Tensor
    labels: Tensor
    margins: Tensor
    repair: Tensor  # True for a row to repair, and False for one to keep
    floors: Tensor  # gaps that are kept too if they can be; minus infinity where there is none

    def only(self, chosen: Tensor) -> "Targets":
        return Targets(*(column[chosen] for column in self))

    def raised(self, floors: Tensor) -> "Targets":
        return self._replace(margins=self.margins.maximum(floors))


class Unseen(NamedTuple):
    """Rows that a solve is not given, on which its side effects are measured."""

    source: str  # "holdout", or "remain" for the rows that a trial repair leaves out
    given: list[Requirement]
    rows: Tensor  # in the edit
    logits: Tensor  # before the repair
    labelled: bool = True
    left_out: int = 0  # holdout rows that the repair sees

    @property
    def labels(self) -> Tensor:
        return torch.tensor([row.label for row in self.given])


def sufficient_gaps(margins: Tensor | float, cushion: float) -> Tensor:
    """A solve stops at these gaps. The extra half cushion allows for the final check's rounding."""
    return torch.as_tensor(margins, dtype=torch.float64) + 1.5 * cushion


def edit_of(
    classifier: LiveClassifier,
    structure: Structure,
    layer: str,
    backend: str,
    served: Sequence[str] = (),
) -> Edit:
    if (head := structure.head) and head.direct and layer in (head.first, head.last):
        return HeadEdit(classifier, structure, layer, backend, served)
    return InnerEdit(classifier, structure, layer, backend)


class Problem:
    """Row i is `decisions[i]`, which must meet the requirements in `groups[i]`.

    Building it runs every row through the model, since a remain row's margin depends on its gap.
    `logits` and `gaps` are from then. A solve changes the weights of `edit`, and nothing else.
    """

    def __init__(
        self,
        classifier: LiveClassifier,
        requirements: Sequence[Requirement],
        options: Options,
        served: Sequence[str] = (),
        holdout: Sequence[Requirement] | None = (),
        progress: Progress | None = None,
        left_out: Collection[Decision] = (),
    ) -> None:
        """
        Args:
            served: The precisions in whose frozen encoder the margins must hold too.
            holdout: Rows on which to measure side effects. None estimates them by a trial repair.
            left_out: Of the rows to repair. `without` builds the same problem with these.
        """
        self.classifier, self.options, self.served = classifier, options, served
        self.progress, first = progress or Progress(shown=False), classifier.shard.first
        self.without: Callable[[Collection[Decision]], Problem] = partial(
            Problem, classifier, requirements, options, served, holdout, progress
        )
        seen, self.truncated = decisions_of(requirements, classifier)
        given, self.decisions, groups = grouped(seen, left_out, classifier)
        longest = (decision.longest for decision in self.decisions)
        self.structure = trace(classifier, min(longest, key=lambda tokens: len(tokens.ids)))
        self.layer = self.structure.choose(classifier.model, options.layer)
        self.edit = edit = edit_of(classifier, self.structure, self.layer, options.backend, served)

        self.progress.stage("read", len(groups) * edit.view_count)
        self.logits = logits = first(edit.add(self.decisions, self.progress.advance)[1])
        if not (finite := logits.isfinite().all(1)).all():
            broken = groups[int(finite.byte().argmin())][0]
            raise ImkernError(f"The model's logits are not finite on {broken}.")
        resolved = resolve(groups, logits.numpy(), float(options.least_remain_gap))
        self.groups = [[resolved[row][0] for row in same] for same in groups]
        self.given = [resolved[row] for row in given]  # each with its row's number; no variants
        self.targets = targets = _targets(self.groups, with_floors=options.remain_margin is None)
        self.left_out = targets.repair & torch.tensor([own in left_out for own in self.decisions])
        self.held_back = self._held_back()  # True for a row that a trial repair leaves out
        self.gaps = rival_gaps(logits, targets.labels)
        if edit.view_count > 1:
            self.gaps = first(edit.gaps(targets.rows, targets.labels))

        dtypes = [edit.weight.dtype]
        if backends.resolve(options.backend, edit.weight.device) != "cpu":
            dtypes += (_OPERANDS[name] for name in served if name in _OPERANDS)
        self.cushion = max(cushion(dtype, logits, targets.margins) for dtype in dtypes)
        self._made_up, self.anchors = self._made_up_rows()
        self.unseen = self._trial_rows(requirements) if holdout is None else self._added(holdout)

    def unanchored(self) -> "Problem":
        """As if no anchor had been made, not even for the metric. The two share one edit."""
        own, (rows, logits), count = copy.copy(self), self._made_up, len(self.anchors.rows)
        own._made_up, own.anchors = (rows[count:], logits[count:]), self.anchors.only(rows[:0])
        own.without = lambda left_out: self.without(left_out).unanchored()
        return own

    def satisfied(self) -> Tensor:
        """Which rows need no change. A remain row can need one only in a served precision."""
        start, margins = gaps(self.logits, self.targets.labels), self.targets.margins
        sufficient = sufficient_gaps(margins, self.cushion)
        repaired = start >= sufficient_gaps(float(self.options.margin), self.cushion)
        inherited = torch.tensor([same[-1].role == "inherited" for same in self.groups])
        kept = (start == margins) | (start >= sufficient)
        served = self.gaps[:, self.logits.shape[1] :] >= sufficient[:, None]
        return (repaired | ~self.targets.repair) & (kept | ~inherited) & served.all(1)

    def floors(self, targets: Targets) -> Tensor:
        """A floor never asks for more than a row has now."""
        return targets.floors.minimum(self.gaps[targets.rows].amin(1) - 2 * self.cushion - AIM)

    def metric(self, targets: Targets) -> Metric:
        """It resets the edit."""
        self.edit.reset()
        typical = self._typical_jacobians(targets) if self.options.metric == "whitened" else ()
        with self.edit.for_estimates():
            return Metric.of(self.edit.weight, self.options.rank, typical)

    def _typical_jacobians(self, targets: Targets) -> Iterator[Factors]:
        remain = self._sample(targets.rows[~targets.repair])
        for rows, logits in ((remain, self.logits[remain]), self._made_up):
            labels = logits.argmax(1)
            rivals = rival_gaps(logits, labels).argmin(1)
            for part in torch.arange(len(rows)).split(self.edit.batch_rows):
                yield self.edit.factors(rows[part], labels[part], rivals[part])

    def _sample(self, rows: Tensor) -> Tensor:
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        return self.edit.affordable(rows[order])

    def _made_up_rows(self) -> tuple[tuple[Tensor, Tensor], Targets]:
        """Their numbers and logits, for the metric, and the anchors, which are the first of them.

        An anchor is a blend of a row that the model gets right, and still has that label. It keeps
        most of its gap if it can, and is never certified. Below the head, each would cost too much.
        """
        usable = self._sample((~self.targets.repair & ~self.held_back).nonzero()[:, 0])
        if self.options.metric != "whitened" or self.classifier.head.kind != Labels.kind:
            usable = usable[:0]
        texts = [self.groups[i][0].text for i in usable.tolist()]
        guesses = self.logits[usable].argmax(1)
        anchored = isinstance(self.edit, HeadEdit) and self.options.remain_margin is None
        anchored &= bool(self.targets.repair.any())  # certifying again should change the least
        sound = ((guesses == self.targets.labels[usable]) & anchored).nonzero()[:, 0]
        blends = blended_texts([texts[i] for i in sound.tolist()], guesses[sound].tolist())
        kept, rows, logits = self._add_texts(blends)
        start = gaps(logits, labels := guesses[sound[kept]])
        margins = (_ANCHOR_SHARE * start).minimum(start - 2 * self.cushion - AIM)
        right, to_repair = margins > 0, torch.zeros(len(rows), dtype=torch.bool)
        anchors = Targets(rows, labels, margins, to_repair, margins).only(right)
        _, joined, theirs = self._add_texts(boundary_texts(texts, guesses.tolist()))
        return (torch.cat([rows[right], joined]), torch.cat([logits[right], theirs])), anchors

    def _add_texts(self, texts: Sequence[Text]) -> tuple[Tensor, Tensor, Tensor]:
        """The indices of the new ones, their numbers in the edit, and their logits.

        One with the tokens of a given row is left out, since it could contradict that row.
        """
        each, given = self.classifier.decisions(texts)[0] if texts else [], set(self.decisions)
        found = {i: own for i, (own,) in enumerate(each) if own and own not in given}
        rows, logits = self.edit.add([*found.values()], all_views=False)
        return torch.tensor([*found], dtype=torch.int64), rows, self.classifier.shard.first(logits)

    def _held_back(self) -> Tensor:
        """Chooses among texts that were never repaired. A text's decisions stay together."""

        def only_remains(row: Requirement) -> bool:
            was_remain = row.role == "inherited" and row.margin <= self.options.least_remain_gap
            return not row.from_cover and (row.role == "remain" or was_remain)

        texts = [decision.inputs for decision in self.decisions]
        pairs = zip(texts, self.groups, strict=True)
        guarded = {text for text, same in pairs if not all(map(only_remains, same))}
        free = [text for text in dict.fromkeys(texts) if text not in guarded]
        count = int(_HELD_BACK * len(free)) if len(free) >= FEWEST else 0
        chosen = set(random.Random(0).sample(free, count))
        return torch.tensor([text in chosen for text in texts])

    def _trial_rows(self, requirements: Sequence[Requirement]) -> Unseen | None:
        rows = self.held_back.nonzero()[:, 0]
        given = [next(row for row in self.groups[i] if not row.overridden) for i in rows.tolist()]
        labels = [row.label is not None for row in requirements if row.role == "remain"]
        labelled = 2 * sum(labels) > len(labels)
        return Unseen("remain", given, rows, self.logits[rows], labelled) if given else None

    def _added(self, holdout: Sequence[Requirement]) -> Unseen | None:
        if not holdout:
            return None
        (pairs, truncated), seen = decisions_of(holdout, self.classifier), set(self.decisions)
        self.truncated += truncated
        new = {row: decision for row, decision in pairs if decision not in seen}
        self.progress.stage("holdout", len(new))
        rows, logits = self.edit.add([*new.values()], self.progress.advance, all_views=False)
        logits = self.classifier.shard.first(logits)
        return Unseen("holdout", [*new], rows, logits, left_out=len(pairs) - len(new))


def _targets(groups: list[list[Requirement]], with_floors: bool) -> Targets:
    kept = [[row for row in same if not row.overridden] for same in groups]
    floors = [same[0].floor if with_floors else None for same in kept]
    return Targets(
        torch.arange(len(groups)),
        torch.tensor([same[0].label for same in kept]),
        torch.tensor([max(row.margin for row in same) for same in kept], dtype=torch.float64),
        torch.tensor([same[0].role == "repair" for same in groups]),
        torch.tensor([-torch.inf if low is None else low for low in floors], dtype=torch.float64),
    )
