"""Taking rows out of a model's evidence. The model and the other rows' guarantees stay."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imkern.errors import ImkernError
from imkern.evidence import Place, evidence_of, staged_with_evidence
from imkern.files import write_json
from imkern.formats import read_record
from imkern.hardening import report as hardening
from imkern.hardening.run import FORMAT as HARDENING
from imkern.training.resuming import UNFINISHED
from imkern.warp.certify import certificate
from imkern.warp.certify.stored import certificate_of
from imkern.warp.folder import EARLIER
from imkern.warp.forgotten import Forgotten
from imkern.warp.reports import record
from imkern.warp.reports.document import write_page

FORMAT = 1  # of the result


def forget(
    folder: Path,
    rows: Forgotten,
    evidence: Place = None,
    out: Path | None = None,
    out_evidence: Place = None,
) -> dict[str, Any]:
    """In place, or with `out` in a copy of both folders. A run that is cut off can be repeated."""
    if not folder.is_dir() and (out or evidence is None):
        raise ImkernError(
            f"{folder} is not a folder. For a hub name, give --evidence and no --out."
        )
    found, private = certificate_of(folder, evidence), evidence_of(folder, evidence)
    if not (private.is_dir() or (found and "rows" in found) or (folder / hardening.FILE).is_file()):
        raise FileNotFoundError(f"There is no folder {private}. Name the evidence with --evidence.")
    if (private / UNFINISHED).exists():
        raise ImkernError(f"{private} has an unfinished hardening. Finish it, or delete it.")
    if out is None:
        _scrub(folder, private, rows)
    else:
        with staged_with_evidence(out, evidence_of(out, out_evidence)) as drafts:
            for source, draft in zip((folder, private), drafts, strict=True):
                if source.is_dir():
                    shutil.copytree(source, draft, dirs_exist_ok=True)
            drafts[1].chmod(0o700)
            _scrub(*drafts, rows)
    return {"format": FORMAT, **rows.result()}


def _homes(*roots: Path) -> Iterator[Path]:
    """Before format 3 of the certificate, the evidence was kept in the model's folder."""
    for root in roots:
        yield from (root, *sorted(root.glob(f"{EARLIER}/*")))


def _scrub(folder: Path, evidence: Path, rows: Forgotten) -> None:
    """Each page is written before its record, since the record shows what is still to do."""
    for home in _homes(folder, evidence):
        if (home / certificate.FILE).is_file():
            before = certificate.read_certificate(home)
            if (after := rows.from_certificate(before)) != before:
                write_json(home / certificate.FILE, after)
        if (home / record.FILE).is_file():
            before = record.read_report(home)
            if (after := rows.from_report(before)) != before:
                if home in (folder, evidence):
                    write_page(after, home)
                write_json(home / record.FILE, after)
        if (home / hardening.FILE).is_file():
            before = read_record(home / hardening.FILE, HARDENING)
            if (after := rows.from_examples(before)) != before:
                hardening.write_page(hardening.upgraded(after["results"]), home)
                write_json(home / hardening.FILE, after)
