"""Taking rows out of a model's evidence. The model and the other rows' guarantees stay."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from imkern.errors import ImkernError
from imkern.runtime.certificates import certificate
from imkern.runtime.certificates.stored import certificate_of
from imkern.runtime.folders.folder import Folder
from imkern.runtime.storage import drafts
from imkern.runtime.storage.evidence import Place, evidence_of
from imkern.runtime.storage.files import write_json
from imkern.runtime.storage.formats import read_record
from imkern.tools.hardening import report as hardening
from imkern.tools.hardening.run import FORMAT as HARDENING
from imkern.tools.private_folders import staged_with_evidence
from imkern.tools.training.resuming import UNFINISHED
from imkern.tools.warp.folder import EARLIER
from imkern.tools.warp.forgotten import Forgotten
from imkern.tools.warp.reports import record
from imkern.tools.warp.reports.document import PAGE, write_page

FORMAT = 1  # of the result
_LOCK = ".imkern-forgetting"
_SCRATCH = shutil.ignore_patterns(".imkern-*")  # the lock, and the drafts of other runs


def forget(
    folder: Folder, rows: Forgotten, evidence: Place, out: Path | None, out_evidence: Place
) -> record.Record:
    """In place, or with `out` in a copy of both folders. A run that is cut off can be repeated."""
    if folder.commit and (out or evidence is None):
        raise ImkernError(
            f"{folder} is not a folder. For a hub name, give --evidence and no --out."
        )
    found, public = certificate_of(folder, evidence), Path(folder.name)
    private = evidence_of(public, evidence)
    if not (private.is_dir() or (found and "rows" in found) or (public / hardening.FILE).is_file()):
        raise FileNotFoundError(f"There is no folder {private}. Name the evidence with --evidence.")
    if (private / UNFINISHED).exists():
        raise ImkernError(f"{private} has an unfinished hardening. Finish it, or delete it.")
    if out is None:
        # Two runs take turns, or each would write back the rows that the other took out.
        with FileLock((private if private.is_dir() else public) / _LOCK):
            _scrub(public, private, rows)
    else:
        with staged_with_evidence(out, evidence_of(out, out_evidence)) as copies:
            for source, copy in zip((public, private), copies, strict=True):
                if source.is_dir():
                    shutil.copytree(source, copy, dirs_exist_ok=True, ignore=_SCRATCH)
            copies[1].chmod(0o700)
            _scrub(copies[0], copies[1], rows)
    return {"format": FORMAT, **rows.result()}


def _homes(*roots: Path) -> Iterator[Path]:
    """Before format 3 of the certificate, the evidence was kept in the model's folder."""
    for root in roots:
        yield from (root, *sorted(root.glob(f"{EARLIER}/*")))


def _scrub(folder: Path, evidence: Path, rows: Forgotten) -> None:
    """Every page is written anew, since a run that was cut off may have left one behind."""
    for home in _homes(folder, evidence):
        drafts.sweep(home)
        if (home / certificate.FILE).is_file():
            before = certificate.read_certificate(home)
            if (after := rows.from_certificate(before)) != before:
                write_json(home / certificate.FILE, after)
        if (home / record.FILE).is_file():
            before = record.read_report(home)
            if (after := rows.from_report(before)) != before:
                write_json(home / record.FILE, after)
            if (home / PAGE).is_file():
                write_page(after, home)
        if (home / hardening.FILE).is_file():
            before = read_record(home / hardening.FILE, HARDENING)
            if (after := rows.from_hardening(before)) != before:
                write_json(home / hardening.FILE, after)
            if (home / hardening.PAGE).is_file():
                hardening.write_page(hardening.upgraded(after["results"]), home)
