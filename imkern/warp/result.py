"""What a repair returns, and the folder that it can be saved as."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from imkern.files import check_free, staged, write_json
from imkern.models.classifier import Classifier
from imkern.models.copies import shared_copy
from imkern.warp import report
from imkern.warp.certify import certificate
from imkern.warp.fingerprint import fingerprints
from imkern.warp.patch import Patch

FORMAT = 1


@dataclass(frozen=True, eq=False)
class RepairResult:
    """Print it for the report that the command shows.

    Attributes:
        success: Whether every margin holds on the model. It is False for a partial repair.
        rows: A dict for each row, with its status, its margin, and its gaps and radii.
        patch: The change, or None if the model was left as it was.
        report: All of it as JSON values, with the side effects and the notices.
    """

    success: bool
    rows: list[dict[str, Any]] = field(repr=False)
    patch: Patch | None
    report: dict[str, Any] = field(repr=False)
    _classifier: Classifier = field(repr=False)

    def __str__(self) -> str:
        return report.summary(self.report)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """All of the model, its tokenizer, patch, certificate, report and plot, or nothing."""
        model = self._classifier.model
        if self.patch is None:
            raise ValueError("This repair failed, so there is nothing to save.")
        if fingerprints(model) != [self.patch.repaired_fingerprint]:
            raise ValueError("The model has changed since this repair, so it is not certified.")
        check_free(Path(folder))
        with staged(Path(folder)) as draft:
            shared_copy(model).save_pretrained(draft)
            self._classifier.tokenizer.save_pretrained(draft)
            self.patch.save(draft / certificate.PATCH_FILE)
            write_json(draft / certificate.FILE, self.patch._certificate)
            write_json(draft / "report.json", self.report)
            report.plot_gaps(self.rows, draft / "gaps.png")
