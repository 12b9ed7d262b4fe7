"""What hardening returns, and the folder that it can be saved as."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from imkern.files import check_free, staged, write_json
from imkern.tasks.hardening import report
from imkern.warp.result import RepairResult


@dataclass(frozen=True, eq=False)
class HardenResult:
    """Print it for the report that the command shows.

    Attributes:
        model: The hardened model, which shares nothing with the one that was given.
        tokenizer: Its tokenizer. Use the two together, since this is what corrects spelling.
        report: Each stage's scores and verdict, as JSON values.
    """

    model: PreTrainedModel = field(repr=False)
    tokenizer: Any = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    _repair: RepairResult | None = field(repr=False)

    def __str__(self) -> str:
        return report.summary(self.report)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """All of the model, its tokenizer, the report and any repair's files, or nothing."""
        check_free(Path(folder))
        with staged(Path(folder)) as draft:
            write_files(self, draft)
            write_json(
                draft / report.FILE, {"format": self.report["format"], "results": self.report}
            )


def write_files(result: HardenResult, folder: Path) -> None:
    if result._repair:
        result._repair.save(folder)
    else:
        result.model.save_pretrained(folder)
        result.tokenizer.save_pretrained(folder)
    report.write_page(result.report, folder)
