"""Checking a repair's folder again, by plain forward passes."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from imkern import text
from imkern.models.classifier import Classifier, Decision, gaps, spots_of
from imkern.models.frozen import instructions
from imkern.models.loading import find_device, load_classifier
from imkern.models.shares import ALONE, Share
from imkern.warp.certify.certificate import (
    PATCH_FILE,
    Certificate,
    certified_requirements,
    dtype_name,
    misfit,
    read_certificate,
)
from imkern.warp.certify.cushion import cushion
from imkern.warp.certify.radius import gap_slopes, radii
from imkern.warp.cover import variants_of
from imkern.warp.fingerprint import fingerprints
from imkern.warp.patch import Patch, check_applied
from imkern.warp.requirements import decisions_of
from imkern.warp.structure import trace

FORMAT = 1  # of the result


def verify(
    folder: str | os.PathLike[str],
    device: str | None = None,
    precision: str | None = None,
    share: Share = ALONE,
    forms: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The certificate holds if `problems` is empty.

    Its margins are also checked in `precision`, and in each of `forms`: a named stand-in model.
    """
    certificate = read_certificate(Path(folder))
    model, tokenizer = load_classifier(os.fspath(folder), find_device(device))
    classifier = Classifier(model, tokenizer, certificate["max_length"], share=share)
    served = precision and classifier.frozen(precision)
    rows = certified_requirements(certificate)
    problems: list[str] = []
    result = {
        "format": FORMAT,
        "rows": len(rows),
        "variants": 0,
        "least_slack": None,
        "certified_precisions": certificate.get("precisions", {}),
        "checked_precisions": {},
        "problems": problems,
    }
    if dtype_name(model) != certificate["dtype"]:
        problems.append(f"The model is in {dtype_name(model)}, not {certificate['dtype']}.")
    if fingerprints(model) != [certificate["fingerprint"]]:
        problems.append("The weights or the IM settings are not those that were certified.")
    elif (path := Path(folder, PATCH_FILE)).exists():
        problems += _patch_problems(path, model, certificate)
    if problem := misfit(certificate, classifier.head) or _renamed(certificate, classifier):
        problems.append(problem)
        return result

    variants = []
    for row, entry in zip(rows, certificate["rows"], strict=True):
        variants += (found := list(variants_of(row)))
        if len(found) != (count := sum(cover["variants"] for cover in entry.get("covers", ()))):
            problems.append(f"{row} has {len(found)} variants, and {count} were certified.")
    everything = rows + variants
    decisions = [decision for _, decision in decisions_of(everything, classifier)[0]]
    labels = torch.tensor([row.label for row in everything])
    margins = torch.tensor([row.margin for row in everything], dtype=torch.float64)

    def checked(model: Classifier, where: str) -> tuple[Tensor, Tensor]:
        with tqdm(desc=f"Verifying{where}", total=len(labels), unit="row", leave=False) as bar:
            logits = model.decide(decisions, bar.update)
        found = gaps(logits, labels)
        problems.extend(
            f"{everything[i]} has the gap {found[i]:.4f}{where}, below its margin {margins[i]:.4f}."
            for i in (found < margins).nonzero()[:, 0].tolist()
        )
        return logits, found - margins

    logits, slack = checked(classifier, "")
    own = slice(len(rows))
    limits = _radius_limits(certificate, classifier, decisions[own], logits[own], labels[own])
    for row, entry, limit, spare in zip(rows, certificate["rows"], limits, slack, strict=False):
        if spare >= 0 and not limit >= (claim := entry["radius"] or 0):
            problems.append(f"{row} has the radius {limit:.4g}, not {claim:.4g}.")
    if precision and served:
        slack = slack.minimum(checked(served, f" in {precision}")[1])
        result["checked_precisions"] = {precision: instructions(precision, "auto", model.device)}
    for name, form in (forms or {}).items():
        slack = slack.minimum(checked(classifier.on(form), f" in {name}")[1])
    return result | {"variants": len(variants), "least_slack": float(slack.min())}


def failure(problems: list[str]) -> str:
    return "The certificate does not hold:\n  " + text.some(
        [*map(text.printable, problems)], 20, "\n  "
    )


def _renamed(certificate: Certificate, classifier: Classifier) -> str | None:
    claimed = {(r.get("place", 0), r["label_id"], str(r["label"])) for r in certificate["rows"]}
    lost = {name for place, label, name in claimed if classifier.head.name(place, label) != name}
    if not lost:
        return None
    return f"The model's labels are not the certificate's: {text.some(sorted(map(repr, lost)))}."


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
    certificate: Certificate,
    classifier: Classifier,
    decisions: list[Decision],
    logits: Tensor,
    labels: Tensor,
) -> list[float]:
    """The largest radius that both the gaps here and the recorded gap allow, for each row."""
    if not (layers := trace(classifier, decisions[0].longest).head):
        return [0.0] * len(decisions)
    slopes = gap_slopes(classifier, layers, spots_of(decisions), labels)
    # Format 1 took no cushion off its radii, so the gaps here may fall short of them by one.
    first = certificate["format"] == 1
    allowance = cushion(classifier.model.dtype, logits) if first else 0
    recorded = torch.tensor([row["gap"] for row in certificate["rows"]], dtype=torch.float64)
    least_slope = slopes.scatter(1, labels[:, None], torch.inf).amin(1)
    sure = (recorded - (0 if first else certificate["cushion"])).clamp(0)
    on_record = sure / least_slope * (1 + 1e-9)
    return torch.minimum(radii(slopes, logits, labels, -allowance), on_record).tolist()
