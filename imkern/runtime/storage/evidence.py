"""The evidence: a private folder for files that quote rows, since a model's may be published."""

import os
from pathlib import Path

Place = str | os.PathLike[str] | None  # where the evidence is; None is beside the model


def evidence_of(folder: str | os.PathLike[str], place: Place = None) -> Path:
    return Path(f"{Path(folder).resolve()}.evidence" if place is None else place)
