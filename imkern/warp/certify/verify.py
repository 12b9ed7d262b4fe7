"""Checking a repair's folder again, by plain forward passes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from imkern import text
from imkern.models.classifier import Classifier, gaps
from imkern.models.loading import find_device, load_classifier
from imkern.warp.certify.certificate import (
    PATCH_FILE,
    Certificate,
    certified_requirements,
    dtype_name,
    read_certificate,
)
from imkern.warp.certify.cushion import cushion
from imkern.warp.certify.radius import gap_slopes, radii
from imkern.warp.fingerprint import fingerprints
from imkern.warp.patch import Patch, check_applied
from imkern.warp.structure import trace

FORMAT = 1  # of the result


def verify(folder: str | os.PathLike[str], device: str | None = None) -> dict[str, Any]:
    """The certificate holds if `problems` is empty."""
    certificate = read_certificate(Path(folder))
    model, tokenizer = load_classifier(os.fspath(folder), find_device(device))
    classifier = Classifier(model, tokenizer, certificate["max_length"])
    rows = certified_requirements(certificate)
    problems: list[str] = []
    result = {"format": FORMAT, "rows": len(rows), "least_slack": None, "problems": problems}
    if dtype_name(model) != certificate["dtype"]:
        problems.append(f"The model is in {dtype_name(model)}, not {certificate['dtype']}.")
    if fingerprints(model) != [certificate["fingerprint"]]:
        problems.append("The weights or the IM settings are not those that were certified.")
    elif (path := Path(folder, PATCH_FILE)).exists():
        problems += _patch_problems(path, model, certificate)
    claimed = {(row["label_id"], str(row["label"])) for row in certificate["rows"]}
    if renamed := claimed - set(enumerate(classifier.classes.names)):
        problems.append(
            f"The model's labels are not the certificate's: {text.some([*map(str, renamed)])}."
        )
        return result

    tokens = classifier.encode([row.text for row in rows])[0]
    with tqdm(desc="Verifying", total=len(tokens), unit="row", leave=False) as bar:
        logits = classifier.logits(tokens, bar.update)
    labels = torch.tensor([row.label for row in rows])
    found, limits = gaps(logits, labels).tolist(), [0.0] * len(rows)
    if head := trace(classifier, tokens[0]).head:
        slopes = gap_slopes(model, head)
        limits = _radius_limits(certificate, slopes, logits, labels, model.dtype).tolist()
    claims = [row["radius"] or 0 for row in certificate["rows"]]
    for row, gap, claim, limit in zip(rows, found, claims, limits, strict=True):
        if not gap >= row.margin:
            problems.append(f"{row} has the gap {gap:.4f}, below its margin {row.margin:.4f}.")
        elif not limit >= claim:
            problems.append(f"{row} has the radius {limit:.4g}, not {claim:.4g}.")
    slack = min(gap - row.margin for row, gap in zip(rows, found, strict=True))
    return result | {"least_slack": slack}


def _patch_problems(path: Path, model: nn.Module, certificate: Certificate) -> Iterator[str]:
    try:
        patch = Patch.load(path)
        if patch.repaired_fingerprint == certificate["fingerprint"]:
            check_applied(patch, model)
        else:
            yield f"{PATCH_FILE} belongs to another repair."
    except ValueError as error:
        yield str(error)


def _radius_limits(
    certificate: Certificate, slopes: Tensor, logits: Tensor, labels: Tensor, dtype: torch.dtype
) -> Tensor:
    """The largest radius that both the gaps here and the recorded gap allow, for each row."""
    # Format 1 took no cushion off its radii, so the gaps here may fall short of them by one.
    allowance = cushion(dtype, logits) if certificate["format"] == 1 else 0
    recorded = torch.tensor([row["gap"] for row in certificate["rows"]], dtype=torch.float64)
    least_slope = slopes.clone().fill_diagonal_(torch.inf).amin(1)[labels]
    on_record = (recorded - certificate["cushion"]).clamp(0) / least_slope * (1 + 1e-9)
    return torch.minimum(radii(slopes, logits, labels, -allowance), on_record)
