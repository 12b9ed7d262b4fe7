"""What a repair returns, and the folder that it can be saved as."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from imkern.errors import ImkernError
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.certificates.certificate import Record
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.storage.evidence import Place, evidence_of
from imkern.tools.private_folders import staged_with_evidence
from imkern.tools.reports import terminal
from imkern.tools.warp.folder import write_files
from imkern.tools.warp.patch import Patch
from imkern.tools.warp.reports.document import document


@dataclass(frozen=True, eq=False)
class RepairResult:
    """Print it for the report that the command shows.

    Attributes:
        success: Whether every margin holds on the model. It is False for a partial repair.
        rows: A dict for each row, with its status, its margin, its gaps and radii, and
            its covers. A multi-label row has one for each label, and a tagger's for each word.
        patch: The change, or None if the model was left as it was.
        report: All of it as JSON values, with the side effects and the notices.
    """

    success: bool
    rows: list[Record] = field(repr=False)
    patch: Patch | None
    report: Record = field(repr=False)
    _classifier: LiveClassifier = field(repr=False)
    _earlier: list[Patch] = field(repr=False)

    def __str__(self) -> str:
        return terminal.render(document(self.report))

    def save(self, folder: str | os.PathLike[str], *, evidence: Place = None) -> None:
        """Write the model to `folder`, and the files that quote rows to the folder `evidence`.

        By default that is `folder` with ".evidence" after its name. It writes both or neither.
        """
        with staged_with_evidence(Path(folder), evidence_of(folder, evidence)) as drafts:
            write_repair(self, *drafts)


def write_repair(result: RepairResult, public: Path, private: Path) -> None:
    if result.patch is None:
        raise ImkernError("This repair failed or was refused, so there is nothing to save.")
    if fingerprints(result._classifier.model) != [result.patch.repaired_fingerprint]:
        raise ImkernError("The model has changed since this repair, so it is not certified.")
    write_files(public, private, result._classifier, [*result._earlier, result.patch])
