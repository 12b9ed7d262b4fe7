"""A repair's folder: the model, the files of its latest repair, and those of earlier ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from imkern import text
from imkern.files import check_free, staged, write_json
from imkern.formats import read_record
from imkern.models.copies import shared_copy
from imkern.models.loading import load_classifier
from imkern.warp import history
from imkern.warp.certify import certificate
from imkern.warp.certify.certificate import PATCH_FILE
from imkern.warp.fingerprint import fingerprints
from imkern.warp.patch import Patch
from imkern.warp.reports import page, plot, record

FORMAT = 1
FILE, EARLIER = "history.json", "earlier"


def saved_patches(folder: Path) -> list[Patch]:
    """Oldest first. A folder from before `FILE` knows its own repair alone."""
    if not (folder / PATCH_FILE).is_file():
        raise FileNotFoundError(f"{folder} has no {PATCH_FILE}: it is not the output of a repair.")
    count = 1
    if (folder / FILE).is_file():
        if not isinstance(repairs := read_record(folder / FILE, FORMAT).get("repairs"), list):
            raise ValueError(f"{folder / FILE} is damaged: it lists no repairs.")
        count = len(repairs)
    paths = [folder / EARLIER / str(number) / PATCH_FILE for number in range(1, count)]
    if missing := [path for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{folder / FILE} lists {count} repairs, and {missing[0]} is gone.")
    return [Patch.load(path) for path in (*paths, folder / PATCH_FILE)]


def _leading_to(fingerprint: str, patches: Sequence[Patch]) -> list[Patch]:
    chain: list[Patch] = []
    for patch in reversed(patches):
        if patch.repaired_fingerprint == (chain[0].base_fingerprint if chain else fingerprint):
            chain.insert(0, patch)
    return chain


def earlier_patches(model: PreTrainedModel) -> tuple[list[Patch], list[str]]:
    """The unbroken run of repairs that gave the model its weights, and any notice."""
    patches, notices = history.applied(model), []
    if model.name_or_path and Path(model.name_or_path, PATCH_FILE).is_file():
        try:
            patches = saved_patches(Path(model.name_or_path)) + patches
        except (OSError, ValueError) as error:
            notices.append(f"The earlier repairs cannot be reverted from here: {error}")
    return _leading_to(fingerprints(model)[0], patches) if patches else [], notices


def listing(patches: Sequence[Patch]) -> dict[str, Any]:
    """What `FILE` holds. It has no text of any row."""
    repairs = []
    for number, patch in enumerate(patches, 1):
        report, rows = patch._report or {}, patch._certificate and patch._certificate["rows"]
        repaired = sum(
            r["role"] == "repair" and r["status"] == "holds" for r in report.get("rows", ())
        )
        repairs.append(
            {
                "number": number,
                "date": report.get("date"),
                "changed": sorted(patch._after),
                "repaired": repaired if report else None,
                "guarded": rows and len(rows),
                "base": patch.base_fingerprint,
                "fingerprint": patch.repaired_fingerprint,
            }
        )
    return {"format": FORMAT, "repairs": repairs}


def table(listed: dict[str, Any]) -> str:
    names = "number", "date", "repaired", "guarded"
    lines = [
        [*("?" if one[name] is None else one[name] for name in names), ", ".join(one["changed"])]
        for one in listed["repairs"]
    ]
    return text.table(["repair", "date", "rows repaired", "rows guarded", "changed"], lines)


def write_folder(
    folder: Path, model: PreTrainedModel, tokenizer: Any, patches: Sequence[Patch]
) -> None:
    """All of it, or nothing. `patches` led to the model's weights."""
    check_free(folder)
    with staged(folder) as draft:
        shared_copy(model).save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        for number, patch in enumerate(patches, 1):
            own = draft if number == len(patches) else draft / EARLIER / str(number)
            patch.save(own / PATCH_FILE)
            for name, part in (certificate.FILE, patch._certificate), (record.FILE, patch._report):
                if part:
                    write_json(own / name, part)
        if patches:
            write_json(draft / FILE, listing(patches))
        if patches and (report := patches[-1]._report):
            plot.plot_gaps(report, draft / "gaps.png")
            html = page.page(report, (draft / "gaps.png").read_bytes())
            (draft / "report.html").write_text(html, encoding="utf-8")


def revert(folder: Path, out: Path) -> dict[str, Any]:
    """Writes the folder as it was before its latest repair, and lists the repairs that are left."""
    *earlier, latest = saved_patches(folder)
    if len(_leading_to(latest.base_fingerprint, earlier)) != len(earlier):
        raise ValueError(f"The patches in {folder / EARLIER} do not lead to its latest repair.")
    model, tokenizer = load_classifier(str(folder), torch.device("cpu"))
    write_folder(out, latest.revert(model), tokenizer, earlier)
    return listing(earlier)
