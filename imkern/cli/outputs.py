"""Checks that a command does not write over what it reads."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from imkern.errors import ImkernError
from imkern.runtime.data.sources import file_of
from imkern.runtime.storage.evidence import evidence_of
from imkern.runtime.storage.files import check_free

_EVIDENCE = "certificate.json", "report.json", "gaps.png", "hardening.json", "earlier", "unfinished"


def _overwrites(output: Path, source: Path) -> bool:
    """Whether writing `output` changes `source`, through links too."""
    if not (os.path.exists(source) and (source.is_dir() or source.is_file())):
        return False
    places = (place := output.resolve()), *place.parents
    return any(os.path.exists(folder) and folder.samefile(source) for folder in places)


def check_outside(out: Path, model: Path) -> None:
    if model.is_dir() and _overwrites(out, model):
        raise ImkernError(f"--out {out} is the input model's folder, or in it.")


def check_new_folder(out: Path, model: Path) -> None:
    check_outside(out, model)
    check_free(out)


def check_not_input(
    output: Path | None,
    sources: Iterable[Path | str | None],
    models: Sequence[str],
    evidence: Path | None = None,
    *,
    quotes_rows: bool = True,
) -> None:
    """Refuses to replace an input, or to put rows in a model's folder, which gets published."""
    if output is None:
        return
    folders = [Path(model) for model in models if os.path.isdir(model)]
    held = next((folder for folder in folders if _overwrites(output, folder)), None)
    if held and quotes_rows:
        raise ImkernError(f"{output} is in the folder of the model {held}. Write it elsewhere.")
    read = [file_of(source)[0] for source in sources if source]
    read += [evidence_of(folder, evidence) / name for folder in folders for name in _EVIDENCE]
    read += [file for folder in folders for file in folder.iterdir()]
    if any(_overwrites(output, path) for path in read):
        raise ImkernError(f"{output} is an input of this command. Write to another file.")
