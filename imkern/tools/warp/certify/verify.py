"""Checking a repair's folder again, by plain forward passes and in its frozen encoder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from imkern.errors import ImkernError
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.backends import default_device
from imkern.runtime.certificates.certificate import (
    FILE,
    PATCH_FILE,
    Certificate,
    counts,
    misfit,
    renamed,
    unrecorded,
)
from imkern.runtime.certificates.margins import Margins
from imkern.runtime.certificates.served import (
    OTHER_WEIGHTS,
    default_precision,
    is_fusable,
    mismatches,
    uncovered,
    without_rows,
)
from imkern.runtime.certificates.stored import certificate_of
from imkern.runtime.engine.frozen import instructions
from imkern.runtime.folders.folder import Folder, Source
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Decision, spots_of
from imkern.runtime.predict.shards import ALONE, Shard
from imkern.runtime.reading import read_classifier, read_live_classifier
from imkern.runtime.storage.evidence import Place
from imkern.tools.warp.certify.cushion import cushion
from imkern.tools.warp.certify.radius import gap_slopes, radii
from imkern.tools.warp.patch import check_applied, read_patch
from imkern.tools.warp.structure import trace

FORMAT = 1  # of the result


def verify(
    source: Source,
    device: str | None = None,
    precision: str | None = None,
    shard: Shard = ALONE,
    evidence: Place = None,
) -> dict[str, Any]:
    """The certificate holds if `problems` is empty. `checked` says whether its rows were run."""
    folder = Folder.open(source)
    if (certificate := certificate_of(folder, evidence)) is None:
        raise FileNotFoundError(f"{folder} has no {FILE}: it is not the output of a repair.")
    classifier = read_live_classifier(folder, place := default_device(device)).changed(shard=shard)
    model = classifier.model
    problems = [*mismatches(certificate, classifier)]
    if (path := folder.file(PATCH_FILE)) is None:
        problems.append(f"{PATCH_FILE} is missing, so this repair cannot be traced or reverted.")
    elif OTHER_WEIGHTS not in problems:
        problems += _patch_problems(path, model, certificate)
    result = {
        "format": FORMAT,
        **counts(certificate),
        "checked": "rows" if "rows" in certificate else "fingerprint",
        "least_slack": None,
        "certified_precisions": certificate.get("precisions", {}),
        "checked_precisions": {},
        "unrecorded": unrecorded(certificate, classifier),
        "problems": problems,
    }
    if "rows" not in certificate:
        problems += without_rows(uncovered(certificate, classifier, precision, "auto"))
    elif not (misfit(certificate, classifier.head) or renamed(certificate, classifier.head)):
        loaded = read_classifier(folder, place).changed(shard=shard)
        margins = run_rows(certificate, classifier, precision, loaded)
        problems += margins.problems
        result["least_slack"] = margins.least_slack
        own = {default_precision(model, "auto")} & certificate.get("precisions", {}).keys()
        names = filter(None, (*own, precision))
        result["checked_precisions"] = {
            name: instructions(name, "auto", model.device, model.config.model_type)
            for name in names
        }
    return result


def run_rows(
    certificate: Certificate,
    classifier: LiveClassifier,
    precision: str | None,
    loaded: Classifier | None = None,
) -> Margins:
    """By plain forward passes, as the commands answer by default, and in any `precision`.

    `loaded` is the same model, as `imkern.load` reads it from its folder.
    """
    loaded = loaded or classifier
    margins = Margins(certificate, classifier, quote=True)
    served = {f" in {precision}": loaded.frozen(precision)} if precision else {}
    logits, slack = margins.run(classifier, "")
    own = slice(len(margins.rows))
    limits = _radius_limits(
        certificate,
        classifier,
        margins.decisions[own],
        torch.from_numpy(logits[own]),
        torch.from_numpy(margins.labels[own]),
    )
    for row, entry, limit, spare in zip(
        margins.rows, certificate["rows"], limits, slack, strict=False
    ):
        if spare >= 0 and not limit >= (claim := entry["radius"] or 0):
            margins.problems.append(f"{row} has the radius {limit:.4g}, not {claim:.4g}.")
    other = precision is None or precision != default_precision(classifier.model, "auto")
    # Rows that fail already would fail there too, and be listed twice.
    if other and (slack >= 0).all() and is_fusable(classifier.model):
        served[" in the served model"] = loaded.frozen()
    for where, form in served.items():
        margins.run(form, where)
    return margins


def _patch_problems(path: Path, model: nn.Module, certificate: Certificate) -> Iterator[str]:
    try:
        patch = read_patch(path)
        if patch.repaired_fingerprint == certificate["fingerprint"]:
            check_applied(patch, model)
        else:
            yield f"{PATCH_FILE} belongs to another repair."
    except ImkernError as error:
        yield str(error)


def _radius_limits(
    certificate: Certificate,
    classifier: LiveClassifier,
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
