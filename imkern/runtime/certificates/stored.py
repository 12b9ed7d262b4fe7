"""Finding a saved model's certificate, and its rows in the evidence."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from imkern.errors import ImkernError
from imkern.runtime.certificates.certificate import (
    FILE,
    Certificate,
    read_certificate,
    without_text,
)
from imkern.runtime.folders.folder import PATCH, Folder, Source
from imkern.runtime.folders.origin import origins
from imkern.runtime.folders.weights import read_weights
from imkern.runtime.storage import checksums
from imkern.runtime.storage.evidence import Place, evidence_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def published(source: Source) -> Certificate | None:
    """The certificate in the model's folder. Only formats 1 and 2 have their rows."""
    found = Folder.open(source).file(FILE)
    return read_certificate(found.parent) if found else None


def read_evidence(evidence: Path, certificate: Certificate) -> Certificate | None:
    """The same certificate with its rows, if that folder has it."""
    if not os.path.isfile(evidence / FILE) or "rows" not in (whole := read_certificate(evidence)):
        return None
    return whole if without_text(whole) == certificate else None


def with_rows(certificate: Certificate, source: Source, place: Place = None) -> Certificate:
    """Adds the rows from the evidence. It may be missing only if `place` does not name it."""
    name = str(source)
    if "rows" in certificate or (place is None and not os.path.isdir(name)):
        return certificate
    if not os.path.isfile((evidence := evidence_of(name, place)) / FILE):
        if place is None:
            return certificate
        raise FileNotFoundError(
            f"{evidence} has no readable {FILE}, so it is not {name}'s evidence."
        )
    if (whole := read_evidence(evidence, certificate)) is None:
        raise ImkernError(
            f"{evidence} is the evidence of another repair than {name}'s, or is damaged. "
            "Name the right folder with --evidence."
        )
    return whole


def certificate_of(source: Source, place: Place = None) -> Certificate | None:
    """A saved model's certificate, with its rows if the evidence is at hand."""
    if (certificate := published(source)) is None and place is not None:
        raise ImkernError(f"{source} has no {FILE}, so {place} is not its evidence.")
    whole = certificate and with_rows(certificate, source, place)
    return without_text(whole) if whole and whole.get("rows") == [] else whole  # all forgotten


def folder_of(model: "PreTrainedModel") -> Folder | None:
    """The output of a repair that a live model was loaded from, or None if it was from no such.

    Raises `ImkernError` where that cannot be known.
    """
    try:
        folders = origins(model)
        repaired = [folder for folder in folders if folder.file(FILE) or folder.file(PATCH)]
        if not repaired or len(folders) == 1:
            return next(iter(repaired), None)
        own = {checksums.of_tensor(weight) for weight in model.parameters()}
        for folder in sorted(folders, key=lambda folder: folder not in repaired):
            saved = read_weights(folder).values() if folder.weight_files() else ()
            if own <= {checksums.of_tensor(array) for array in saved if array.itemsize > 1}:
                return folder if folder in repaired else None
        reason = "some of its revisions were repaired, and it has the weights of none."
    except (ImkernError, OSError) as error:
        reason = str(error)
    raise ImkernError(
        f"It cannot be known whether {model.name_or_path} was repaired before: {reason} "
        "imkern.from_pretrained records where a model came from."
    )
