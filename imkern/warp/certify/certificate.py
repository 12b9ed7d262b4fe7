"""The record of what a repaired model guarantees, and checking it again from the files."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from tqdm import tqdm
from transformers import PreTrainedModel

from imkern import text
from imkern.formats import read_record
from imkern.models.classifier import Classifier, gaps
from imkern.models.loading import find_device, load_classifier
from imkern.warp.certify.radius import radii
from imkern.warp.patch import FILE as PATCH_FILE
from imkern.warp.patch import Patch, fingerprints
from imkern.warp.requirements import Requirement
from imkern.warp.solve.solver import cushion
from imkern.warp.structure import trace

FORMAT = 1
FILE = "certificate.json"
NOTICE = "This file holds the text of every guarded row. Share it only as you would those rows."
Certificate = dict[str, Any]

_IN_MEMORY: WeakKeyDictionary[PreTrainedModel, list[Certificate]] = WeakKeyDictionary()


def dtype_name(model: PreTrainedModel) -> str:
    return str(model.dtype).removeprefix("torch.")


def make_certificate(
    classifier: Classifier, patch: Patch, rows: Sequence[dict[str, Any]]
) -> Certificate:
    """From the report's rows. It is remembered, for a later repair of the same model object."""
    entries: dict[object, dict[str, Any]] = {}
    for row in sorted((r for r in rows if r["status"] == "holds"), key=lambda r: r["margin"]):
        kept = {name: row[name] for name in ("text", "text_pair", "label", "label_id", "margin")}
        measured = {"gap": row["gap_after"], "radius": row["radius_after"]}
        entries[row["text"], row["text_pair"]] = kept | measured
    certificate = {
        "format": FORMAT,
        "notice": NOTICE,
        "fingerprint": patch.repaired_fingerprint,
        "dtype": dtype_name(classifier.model),
        "max_length": classifier.max_length,
        "rows": list(entries.values()),
    }
    _IN_MEMORY.setdefault(classifier.model, []).append(certificate)
    return certificate


def _is_row(row: Any) -> bool:
    return (
        isinstance(row["text"], str)
        and isinstance(row["text_pair"], str | None)
        and isinstance(row["label_id"], int)
        and math.isfinite(row["margin"])
        and math.isfinite(row["radius"] or 0)
        and "label" in row
    )


def read_certificate(folder: Path) -> Certificate:
    if not (path := folder / FILE).is_file():
        raise FileNotFoundError(f"{folder} has no {FILE}: it is not the output of a repair.")
    found = read_record(path, FORMAT)
    try:
        sound = found["rows"] and all(map(_is_row, found["rows"]))
        sound = sound and found.keys() >= {"fingerprint", "dtype", "max_length"}
    except (KeyError, TypeError):
        sound = False
    if not sound:
        raise ValueError(f"{path} is damaged: it has no rows, or a field is missing or wrong.")
    return found


def earlier_certificate(model: PreTrainedModel) -> tuple[Certificate | None, list[str]]:
    """The one for the model's present weights, and a notice if there are only others."""
    known = list(_IN_MEMORY.get(model, []))
    if model.name_or_path and Path(model.name_or_path, FILE).is_file():
        known.insert(0, read_certificate(Path(model.name_or_path)))
    if not known:
        return None, []
    (now,) = fingerprints(model)
    if matching := [one for one in known if one["fingerprint"] == now]:
        return matching[-1], []
    return None, [
        "An earlier repair's rows are not inherited, since the weights or their dtype have changed."
    ]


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


def verify(folder: str | os.PathLike[str], device: str | None = None) -> dict[str, Any]:
    """Check a certificate by plain forward passes. It holds if `problems` is empty."""
    certificate = read_certificate(Path(folder))
    model, tokenizer = load_classifier(os.fspath(folder), find_device(device))
    classifier = Classifier(model, tokenizer, certificate["max_length"])
    requirements, names = certified_requirements(certificate), classifier.classes.names
    problems = []
    if dtype_name(model) != certificate["dtype"]:
        problems.append(f"The model is in {dtype_name(model)}, not {certificate['dtype']}.")
    if fingerprints(model) != [certificate["fingerprint"]]:
        problems.append("The weights or the IM settings are not those that were certified.")
    patch = Path(folder, PATCH_FILE)
    if patch.exists() and Patch.load(patch).repaired_fingerprint != certificate["fingerprint"]:
        problems.append(f"{PATCH_FILE} belongs to another repair.")
    claimed = {(row["label_id"], str(row["label"])) for row in certificate["rows"]}
    if renamed := claimed - set(enumerate(names)):
        problems.append(
            f"The model's labels are not the certificate's: {text.some([*map(str, renamed)])}."
        )
        return {
            "format": FORMAT,
            "rows": len(requirements),
            "least_slack": None,
            "problems": problems,
        }

    tokens = classifier.encode([requirement.text for requirement in requirements])[0]
    with tqdm(desc="Verifying", total=len(tokens), unit="row", leave=False) as bar:
        logits = classifier.logits(tokens, bar.update)
    labels = torch.tensor([requirement.label for requirement in requirements])
    found, reach = gaps(logits, labels).tolist(), [0.0] * len(requirements)
    if head := trace(classifier, tokens[0]).head:
        reach = radii(model, head, logits, labels, cushion(model.dtype, logits)).tolist()
    for requirement, row, gap, radius in zip(
        requirements, certificate["rows"], found, reach, strict=True
    ):
        if not gap >= requirement.margin:
            problems.append(
                f"{requirement} has the gap {gap:.4f}, below its margin {requirement.margin:.4f}."
            )
        elif radius < (row["radius"] or 0):
            problems.append(f"{requirement} has the radius {radius:.4g}, not {row['radius']:.4g}.")
    slack = min(
        gap - requirement.margin for requirement, gap in zip(requirements, found, strict=True)
    )
    return {"format": FORMAT, "rows": len(requirements), "least_slack": slack, "problems": problems}
