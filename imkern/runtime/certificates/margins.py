"""Running a certificate's rows and their variants through a model."""

import numpy

from imkern.runtime.certificates.certificate import Certificate, certified_requirements, counts
from imkern.runtime.certificates.cover import variants_of
from imkern.runtime.certificates.requirements import Requirement, decisions_of
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Floats, gaps
from imkern.runtime.progress import progress_bar


class Margins:
    """In `decisions` and `labels`, the rows come before the variants. `run` adds to `problems`.

    A problem quotes its row only with `quote`, since a server's or a job's messages end up in logs.
    """

    def __init__(
        self, certificate: Certificate, classifier: Classifier, quote: bool = False
    ) -> None:
        self._quote = quote
        self.rows, self.problems, variants = certified_requirements(certificate), [], []
        for row, entry in zip(self.rows, certificate["rows"], strict=True):
            variants += (found := list(variants_of(row)))
            if len(found) != (count := counts({"rows": [entry]})["variants"]):
                self.problems.append(
                    f"{self._name(row)} has {len(found)} variants, and {count} were certified."
                )
        self._all = self.rows + variants
        self.decisions = [decision for _, decision in decisions_of(self._all, classifier)[0]]
        self.labels = numpy.array([row.label for row in self._all])
        self._margins = numpy.array([row.margin for row in self._all])
        self.least_slack = numpy.inf

    def _name(self, row: Requirement) -> str:
        own, variant, _ = row.where.partition(", with ")
        return str(row) if self._quote else f"A variant of {own}" if variant else own

    def run(self, model: Classifier, where: str) -> tuple[Floats, Floats]:
        """The logits, and how far each gap is above its margin."""
        with progress_bar(f"Verifying{where}", len(self._all)) as bar:
            logits = model.decide(self.decisions, bar.update)
        found, margins = gaps(logits, self.labels), self._margins
        for i in (found < margins).nonzero()[0].tolist():
            gap = f"the gap {found[i]:.4f}{where}, below its margin {margins[i]:.4f}"
            self.problems.append(f"{self._name(self._all[i])} has {gap}.")
        self.least_slack = min(self.least_slack, float((found - margins).min()))
        return logits, found - margins
