"""A repair's two folders: the model with its latest patch, and the evidence of all its repairs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import torch

from imkern.errors import ImkernError
from imkern.on_transformers.copies import shared_copy
from imkern.on_transformers.live import LiveClassifier, cutting_at
from imkern.on_transformers.loading import load_classifier
from imkern.on_transformers.record import stock_config
from imkern.on_transformers.spelling import load_tokenizer
from imkern.runtime.certificates import certificate
from imkern.runtime.certificates.certificate import Certificate
from imkern.runtime.certificates.conditions import conditions_of, differences
from imkern.runtime.certificates.served import mismatches
from imkern.runtime.folders.folder import PATCH, Folder
from imkern.runtime.storage.evidence import Place, evidence_of
from imkern.runtime.storage.files import check_free, staged, write_json
from imkern.runtime.storage.formats import read_record
from imkern.tools.private_folders import staged_with_evidence
from imkern.tools.reports import terminal
from imkern.tools.warp.certify.verify import run_rows
from imkern.tools.warp.patch import Patch, leading_to
from imkern.tools.warp.reports import findings, record
from imkern.tools.warp.reports.document import document, write_page

FORMAT = 1
FILE, EARLIER = "history.json", "earlier"
_LISTED = "number", "date", "repaired", "guarded"
_DAMAGE = AttributeError, KeyError, TypeError, ValueError  # what showing a damaged record raises


def saved_listing(folder: Folder) -> record.Record:
    """A folder from a release that wrote no `FILE` lists only its latest repair."""
    latest = _latest_patch(folder)
    if not (path := folder.file(FILE)):
        return listing([Patch.load(latest)])
    listed = read_record(path, FORMAT)
    try:
        if not listed["repairs"]:
            raise ValueError("it lists no repairs")
        table(listed)
    except _DAMAGE as error:
        raise ImkernError(f"{path} is damaged: {error!r}.") from error
    return listed


def _latest_patch(folder: Folder) -> Path:
    if not (path := folder.file(PATCH)):
        raise FileNotFoundError(f"{folder} has no {PATCH}: it is not the output of a repair.")
    folder.file(certificate.FILE)  # fetches it from the hub, since `Patch.load` looks beside it
    return path


def saved_patches(folder: Folder, evidence: Place = None) -> list[Patch]:
    """The patches of all the folder's repairs, oldest first."""
    count, latest = len(saved_listing(folder)["repairs"]), _latest_patch(folder)
    # Before format 3 of the certificate, the evidence was kept in the model's folder.
    home = (
        latest.parent if (latest.parent / EARLIER).is_dir() else evidence_of(folder.name, evidence)
    )
    paths = [home / EARLIER / str(number) / PATCH for number in range(1, count)]
    if missing := [path for path in paths if not os.path.isfile(path)]:
        raise FileNotFoundError(
            f"{folder} lists {count} repairs, and {missing[0]} is gone. If the evidence is "
            "elsewhere, name it with --evidence."
        )
    return [*map(Patch.load, paths), Patch.load(latest, evidence=evidence)]


def _listed(number: int, patch: Patch) -> record.Record:
    report = patch._report or {}
    effects = report.get("side_effects")
    return {
        "number": number,
        "date": report.get("date"),
        "changed": sorted(patch._after),
        "repaired": patch._report and len(record.holding(report, "repair")),
        "guarded": patch._certificate and certificate.counts(patch._certificate)["rows"],
        "inherits": patch._inherits,
        "side_effects": effects and {name: effects[name] for name in effects if name != "flipped"},
        "base": patch.base_fingerprint,
        "fingerprint": patch.repaired_fingerprint,
    }


def listing(patches: Sequence[Patch]) -> record.Record:
    """What `FILE` holds. It has no text of any row."""
    return {"format": FORMAT, "repairs": [*starmap(_listed, enumerate(patches, 1))]}


def table(listed: record.Record) -> str:
    lines = [
        [
            *("?" if repair[name] is None else repair[name] for name in _LISTED),
            findings.wrong_rows(effects)
            if (effects := repair.get("side_effects") or {}).get("rows")
            else "?",
            ", ".join(repair["changed"]),
        ]
        for repair in listed["repairs"]
    ]
    header = ["repair", "date", "rows repaired", "rows guarded", "other rows wrong", "changed"]
    return terminal.table(header, lines)


def write_files(
    public: Path, private: Path, classifier: LiveClassifier, patches: Sequence[Patch]
) -> None:
    """Fills the drafts of a model's folder and its evidence. `patches` led to its weights."""
    save_model(public, classifier)
    for number, patch in enumerate(patches, 1):
        own = private if number == len(patches) else private / EARLIER / str(number)
        patch.save((public if own == private else own) / PATCH)
        for name, part in (certificate.FILE, patch._certificate), (record.FILE, patch._report):
            if part and "rows" in part:
                write_json(own / name, part)
    write_json(public / FILE, listing(patches))
    if latest := patches[-1]._certificate:
        _check_as_saved(public, classifier, latest)
        write_json(public / certificate.FILE, certificate.without_text(latest))
    if report := patches[-1]._report:
        write_page(report, private)


def save_model(folder: Path, classifier: LiveClassifier) -> None:
    shared_copy(classifier.model).save_pretrained(folder)
    cutting_at(classifier.tokenizer, classifier.max_length).save_pretrained(folder)


def _check_as_saved(folder: Path, classifier: LiveClassifier, latest: Certificate) -> None:
    """transformers builds a tokenizer anew as it loads, and drops some changes to the object."""
    tokenizer = load_tokenizer(Folder.open(folder), stock_config(classifier.model.config))
    loaded = classifier.with_tokenizer(tokenizer)
    if changes := [*differences(latest["conditions"], conditions_of(loaded))]:
        raise ImkernError(
            f"The certificate would not hold for the model as it is saved. {' '.join(changes)} "
            "Load the model and its tokenizer from a folder, change neither, and repair again."
        )


def revert(
    folder: Folder, out: Path, evidence: Place, out_evidence: Place, drop_guards: bool
) -> tuple[record.Record, list[str]]:
    """Writes the folder as it was before its latest repair. Returns its listing, and notices."""
    *earlier, latest = saved_patches(folder, evidence)
    if len(leading_to(latest.base_fingerprint, earlier)) != len(earlier):
        raise ImkernError(f"The earlier patches of {folder} do not lead to its latest repair.")
    model, tokenizer = load_classifier(folder, torch.device("cpu"))
    length = (latest._certificate or {}).get("length_before")
    tokenizer.model_max_length = length or tokenizer.model_max_length
    before = earlier[-1]._certificate if earlier else None
    classifier = LiveClassifier(latest.revert(model), tokenizer, (before or {}).get("max_length"))
    problems = _certificate_problems(before, classifier)[:3] if before else []
    if not before and (latest._inherits or saved_listing(folder)["repairs"][-1].get("inherits")):
        problems = ["Only the latest repair's certificate guards their rows."]
    lost = [" ".join([f"{out} has none of the earlier repairs' guarantees.", *problems])]
    if problems and not drop_guards:
        raise ImkernError(
            f"Reverting would lose the earlier repairs' guarantees too. {' '.join(problems)} "
            "--drop-guards goes on without them."
        )
    if not earlier:
        check_free(out)
        with staged(out) as draft:
            save_model(draft, classifier)
        return listing([]), lost if problems else []
    if before and not problems:
        before = before | {"conditions": conditions_of(classifier)}  # which earlier formats lack
        earlier[-1] = replace(earlier[-1], _certificate=before)
    else:
        earlier[-1] = replace(earlier[-1], _certificate=None, _report=None)
    try:
        if report := earlier[-1]._report:
            document(report)
    except _DAMAGE as error:
        raise ImkernError(
            f"The {record.FILE} of the earlier repair of {folder} is damaged: {error!r}. "
            "Remove that file to revert without it."
        ) from error
    with staged_with_evidence(out, evidence_of(out, out_evidence)) as drafts:
        write_files(*drafts, classifier, earlier)
    return listing(earlier), lost if problems else []


def _certificate_problems(earlier: Certificate, classifier: LiveClassifier) -> list[str]:
    """A hardening between two repairs may have changed the tokenizer, and left the weights."""
    problems = [*mismatches(earlier, classifier)]
    if problems or not certificate.unrecorded(earlier, classifier):
        return problems
    return run_rows(earlier, classifier, None)[0].problems
