"""Checking a repair's folder again, by plain forward passes and in its frozen encoder."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from imkern.errors import ImkernError
from imkern.on_torch.kernels.ieee import ieee_products
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.backends import default_device
from imkern.runtime.certificates import served
from imkern.runtime.certificates.certificate import Certificate, Record, counts, misfit, unrecorded
from imkern.runtime.certificates.margins import Margins
from imkern.runtime.certificates.stored import certificate_of
from imkern.runtime.folders.folder import CERTIFICATE, PATCH, Folder, Source
from imkern.runtime.loading import as_served
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Floats, spots_of
from imkern.runtime.predict.shards import ALONE, Shard
from imkern.runtime.reading import read_classifier, read_live_classifier
from imkern.runtime.storage.evidence import Place
from imkern.tools.warp.certify.radius import cushion, gap_slopes, radii
from imkern.tools.warp.patch import check_patch, read_patch
from imkern.tools.warp.structure import trace

FORMAT = 1  # of the result


def verify(
    source: Source,
    device: str | None = None,
    precision: str | None = None,
    shard: Shard = ALONE,
    evidence: Place = None,
) -> Record:
    """The certificate holds if `problems` is empty. `checked` says whether its rows were run."""
    folder = Folder.open(source)
    if (certificate := certificate_of(folder, evidence)) is None:
        raise FileNotFoundError(f"{folder} has no {CERTIFICATE}: it is not the output of a repair.")
    classifier = read_live_classifier(folder, place := default_device(device)).changed(shard=shard)
    problems = [*served.mismatches(certificate, classifier)]
    if (path := folder.file(PATCH)) is None:
        problems.append(f"{PATCH} is missing, so this repair cannot be traced or reverted.")
    elif served.OTHER_WEIGHTS not in problems:
        problems += _patch_problems(path, classifier.model, certificate)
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
        frozen = classifier.frozen(precision) if served.is_fusable(classifier) else classifier
        problems += served.without_rows(served.uncovered(certificate, frozen))
    elif not misfit(certificate, classifier.head):
        loaded = read_classifier(folder, place).changed(shard=shard)
        margins, used = run_rows(certificate, classifier, precision, loaded)
        problems += margins.problems
        result["least_slack"] = margins.least_slack
        named = {precision, *certificate.get("precisions", ())}
        result["checked_precisions"] = {name: used[name] for name in used if name in named}
    return result


@ieee_products()
def run_rows(
    certificate: Certificate,
    classifier: LiveClassifier,
    precision: str | None,
    loaded: Classifier | None = None,
) -> tuple[Margins, dict[str, str]]:
    """By plain forward passes, as the commands answer by default, and in any `precision`.

    `loaded` is the same model, as `imkern.load` reads it from its folder. Also returns the
    `served.arithmetic` of the snapshots.
    """
    loaded = loaded or classifier
    margins = Margins(certificate, classifier, quote=True)
    frozen = {f" in {precision}": loaded.frozen(precision)} if precision else {}
    logits, slack = margins.run(classifier, "")
    limits = _radius_limits(certificate, classifier, margins, logits)
    for i, (row, limit) in enumerate(zip(margins.rows, limits, strict=True)):
        if slack[i] >= 0 and not limit >= (claim := certificate["rows"][i]["radius"] or 0):
            margins.problems.append(f"{row} has the radius {limit:.4g}, not {claim:.4g}.")
    other = precision is None or precision != served.default_precision(classifier, "auto")
    # Rows that fail already would fail there too, and be listed twice.
    if other and (slack >= 0).all() and served.is_fusable(classifier):
        frozen[" in the served model"] = as_served(loaded, None, "auto", certificate)
    used: dict[str, str] = {}
    for where, form in frozen.items():
        margins.run(form, where)
        used |= served.arithmetic(form)
    return margins, used


def _patch_problems(path: Path, model: nn.Module, certificate: Certificate) -> Iterator[str]:
    try:
        patch = read_patch(path)
        if patch.repaired_fingerprint == certificate["fingerprint"]:
            check_patch(patch, model, applied=True)
        else:
            yield f"{PATCH} belongs to another repair."
    except ImkernError as error:
        yield str(error)


def _radius_limits(
    certificate: Certificate, classifier: LiveClassifier, margins: Margins, all_logits: Floats
) -> list[float]:
    """The largest radius that both the gaps here and the recorded gap allow, for each row."""
    decisions = margins.decisions[own := slice(len(margins.rows))]
    logits, labels = torch.from_numpy(all_logits[own]), torch.from_numpy(margins.labels[own])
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
