"""What hardening returns, and the folder that it can be saved as."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from imkern.runtime.storage.evidence import Place, evidence_of
from imkern.runtime.storage.files import write_json
from imkern.tools.hardening import report
from imkern.tools.private_folders import staged_with_evidence
from imkern.tools.reports import terminal
from imkern.tools.warp.result import RepairResult, write_repair


@dataclass(frozen=True, eq=False)
class HardenResult:
    """Print it for the report that the command shows.

    Attributes:
        model: The hardened model, which shares nothing with the one that was given.
        tokenizer: Its tokenizer. Use the two together, since this is what corrects spelling.
        report: Each stage's scores and verdict, as JSON values.
    """

    model: PreTrainedModel = field(repr=False)
    tokenizer: PreTrainedTokenizerBase = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    _repair: RepairResult | None = field(repr=False)

    def __str__(self) -> str:
        return terminal.render(report.document(self.report))

    def save(self, folder: str | os.PathLike[str], *, evidence: Place = None) -> None:
        """Write the model to `folder`, and the reports to a private folder; or nothing.

        That is `evidence`, or by default the folder's name with ".evidence" after it.
        """
        with staged_with_evidence(Path(folder), evidence_of(folder, evidence)) as (public, private):
            write_files(self, public, private)
            record = {"format": self.report["format"], "results": self.report}
            write_json(private / report.FILE, record)


def write_files(result: HardenResult, public: Path, private: Path) -> None:
    if result._repair:
        write_repair(result._repair, public, private)
    else:
        result.model.save_pretrained(public)
        result.tokenizer.save_pretrained(public)
    report.write_page(result.report, private)
