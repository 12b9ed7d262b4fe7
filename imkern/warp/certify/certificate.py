"""The record of what a repaired model guarantees."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from imkern.formats import read_record
from imkern.models.classifier import Classifier
from imkern.warp.requirements import Requirement

FORMAT = 2
FILE, PATCH_FILE = "certificate.json", "patch.safetensors"
NOTICE = "This file holds the text of every guarded row. Share it only as you would those rows."
Certificate = dict[str, Any]


def dtype_name(model: PreTrainedModel) -> str:
    return str(model.dtype).removeprefix("torch.")


def make_certificate(
    classifier: Classifier, fingerprint: str, cushion: float, rows: Sequence[dict[str, Any]]
) -> Certificate:
    """From the report's rows."""
    entries: dict[object, dict[str, Any]] = {}
    for row in sorted((r for r in rows if r["status"] == "holds"), key=lambda r: r["margin"]):
        kept = {name: row[name] for name in ("text", "text_pair", "label", "label_id", "margin")}
        measured = {"gap": row["gap_after"], "radius": row["radius_after"]}
        entries[row["text"], row["text_pair"]] = kept | measured
    return {
        "format": FORMAT,
        "notice": NOTICE,
        "fingerprint": fingerprint,
        "dtype": dtype_name(classifier.model),
        "max_length": classifier.max_length,
        "cushion": cushion,
        "rows": list(entries.values()),
    }


def _is_row(row: Any) -> bool:
    return (
        isinstance(row["text"], str)
        and isinstance(row["text_pair"], str | None)
        and isinstance(row["label_id"], int)
        and math.isfinite(row["margin"])
        and math.isfinite(row["gap"])
        and math.isfinite(row["radius"] or 0)
        and "label" in row
    )


def read_certificate(folder: Path) -> Certificate:
    if not (path := folder / FILE).is_file():
        raise FileNotFoundError(f"{folder} has no {FILE}: it is not the output of a repair.")
    found = read_record(path, FORMAT)
    if found["format"] == 1:
        found["cushion"] = 0.0
    try:
        sound = found["rows"] and all(map(_is_row, found["rows"]))
        sound = sound and found.keys() >= {"fingerprint", "dtype", "max_length"}
        sound = sound and 0 <= found["cushion"] < math.inf
    except (KeyError, TypeError):
        sound = False
    if not sound:
        raise ValueError(f"{path} is damaged: it has no rows, or a field is missing or wrong.")
    return found


def certified_requirements(certificate: Certificate) -> list[Requirement]:
    return [
        Requirement(
            (row["text"],) if row["text_pair"] is None else (row["text"], row["text_pair"]),
            row["label_id"],
            "inherited",
            row["margin"],
            f"{FILE}, row {number}",
        )
        for number, row in enumerate(certificate["rows"], 1)
    ]
