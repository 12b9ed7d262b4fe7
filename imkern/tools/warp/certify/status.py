"""Which guarantees hold on the repaired model."""

from collections import defaultdict

import torch
from torch import Tensor

from imkern.runtime.certificates.certificate import Record, text_record
from imkern.runtime.certificates.requirements import Cover, Requirement
from imkern.runtime.predict.decisions import gaps, spots_of
from imkern.runtime.text import edits
from imkern.tools.warp.certify.check import Check
from imkern.tools.warp.certify.radius import gap_slopes, radii
from imkern.tools.warp.problem import Problem
from imkern.tools.warp.solve.search import Search


class Status:
    """`name` is "repaired", "partial" or "failed"."""

    def __init__(self, problem: Problem, search: Search, left_out: Tensor) -> None:
        self.problem, self.search, self.checked = problem, search, Check(problem)
        self._gaps, margins = (
            gaps(self.checked.logits, problem.targets.labels),
            problem.targets.margins,
        )
        self._least = torch.stack([self._gaps, *self.checked.served.values()]).amin(0)
        # A solve lifts each row a cushion above its margin. If nothing had to change, a remain row
        # that is closer than that is certified at its gap less the cushion.
        if not search.changed:
            sure = self._gaps - problem.cushion
            margins = margins.minimum(sure).where(problem.satisfied(), margins)
        gone = left_out.clone()
        gone[search.dropped] = True
        holds = (self._least - problem.cushion >= margins) & ~gone
        partial = search.solved and bool((holds | gone).all())
        self.name = "repaired" if holds.all() else "partial" if partial else "failed"
        self.dropped = gone & partial  # the rows that a partial repair leaves out
        self.failed_only_in_check = search.solved and self.name == "failed"
        short = (self._gaps - problem.cushion < margins) & ~gone  # in the model's own precision
        if search.solved and search.changed:
            short[search.held.rows] |= self._gaps[search.held.rows] < search.held.margins
        self.missed_by_the_solve = search.solved and bool(short.any())
        self._margins, self._holds = margins.tolist(), holds.tolist()

    def errors(self) -> Tensor:
        """How far each gap is below the model's own, in the worst served precision."""
        return self._gaps - torch.stack([*self.checked.served.values()]).amin(0)

    def rows(self) -> list[Record]:
        """A record for each decision that was given: to repair, to remain, then inherited."""
        head, covers = self.problem.classifier.head, self._covers()
        measured = self._measured()
        return [
            {
                **text_record(row, head),
                "label": head.name(row.place, row.label or 0),
                "label_id": row.label,
                "role": row.role,
                "where": row.where,
                "status": "overridden" if row.overridden else self._status([i]),
                "margin": row.margin if row.overridden else min(row.margin, self._margins[i]),
                "floor": row.floor,
                **{name: values[n] for name, values in measured.items()},
                "opposed_by": self._opponents(i),
                "covers": [] if row.overridden else [covers[cover] for cover in row.covers],
            }
            for n, (row, i) in enumerate(self.problem.given)
        ]

    def _status(self, rows: list[int]) -> str:
        return "holds" if all(self._holds[i] for i in rows) else "unmet"

    def _opponents(self, row: int) -> list[str]:
        return (
            [] if self._holds[row] else self.search.opponents.get(self.problem.decisions[row], [])
        )

    def _measured(self) -> Record:
        problem, layers = self.problem, self.problem.structure.head
        index = torch.tensor([i for _, i in problem.given])
        labels = torch.tensor([row.label for row, _ in problem.given])
        spots, measured = spots_of(problem.decisions)[index.numpy()], Record()
        for when, model, logits in (
            ("before", problem.classifier, problem.logits[index]),
            ("after", self.checked.repaired, self.checked.logits[index]),
        ):
            measured[f"gap_{when}"] = gaps(logits, labels).tolist()
            measured[f"radius_{when}"] = [None] * len(index)
            if layers:
                slopes = gap_slopes(model, layers, spots, labels)
                measured[f"radius_{when}"] = radii(slopes, logits, labels, problem.cushion).tolist()
        for name, served in self.checked.served.items():
            pairs = zip(problem.given, served[index].tolist(), strict=True)
            measured[f"gap_{name}"] = [None if row.overridden else gap for (row, _), gap in pairs]
        return measured

    def _covers(self) -> dict[Cover, Record]:
        problem = self.problem
        variants: dict[Cover, list[tuple[int, Requirement]]] = defaultdict(list)
        for i, same in enumerate(problem.groups):
            for row in same:
                if row.from_cover:
                    variants[row.from_cover].append((i, row))
        before, after = gaps(problem.logits, problem.targets.labels).tolist(), self._least.tolist()
        found = {}
        for cover in (cover for row, _ in problem.given for cover in row.covers):
            held = [(i, row) for i, row in variants[cover] if not row.overridden]
            kept = dict(held)  # variants with the same tokens share a row
            lost = {row.text for _, row in variants[cover] if row.overridden}
            worst = min(kept, key=after.__getitem__, default=None)
            found[cover] = {
                "version": edits.VERSION,
                "kinds": list(cover.rule.kinds),
                "synonyms": cover.rule.synonyms,
                "exceptions": [list(text) for text in sorted(cover.exceptions | lost)],
                "margin": min([cover.margin, *(self._margins[i] for i in kept)]),
                "variants": len(held),
                "status": self._status(list(kept)),
                "wrong_before": sum(before[i] <= 0 for i, _ in held),
                "gap_before": min((before[i] for i in kept), default=None),
                "gap_after": None if worst is None else after[worst],
                "worst": None if worst is None else str(kept[worst]),
                "opposed_by": list(dict.fromkeys(o for i in kept for o in self._opponents(i))),
            }
        return found
