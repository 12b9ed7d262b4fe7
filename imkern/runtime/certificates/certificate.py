"""The record of what a repaired model guarantees."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imkern.errors import ImkernError
from imkern.runtime.arrays import as_dtype
from imkern.runtime.certificates import conditions
from imkern.runtime.certificates.requirements import Cover, Requirement
from imkern.runtime.data.row import Text
from imkern.runtime.display import some
from imkern.runtime.engine import ALL_PRECISIONS
from imkern.runtime.folders.checkpoint import Checkpoint
from imkern.runtime.folders.folder import CERTIFICATE
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.heads import Labels
from imkern.runtime.storage.formats import check_format, read_record
from imkern.runtime.text import edits

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Format 1 has no head, precisions or cushion. Formats 1 and 2 have no conditions, and keep their
# rows in the model's folder. The conditions of format 3 have no setting that is a list or a dict.
FORMAT = 4
_FIRST_WITHOUT_ROWS = 3
FILE = CERTIFICATE
NOTICE = "This file holds the text of every guarded row. Share it only as you would those rows."
Record = dict[str, Any]  # of JSON values
Certificate = Record
_TEXTS = "text", "text_pair", "text_below"  # the last is a reranker's negative
_ROW = *_TEXTS, "place", "label", "label_id", "margin", "floor"
_RULE = "version", "kinds", "synonyms", "exceptions"


def dtype_name(model: "Checkpoint | PreTrainedModel") -> str:
    return as_dtype(model.dtype).value


def text_record(row: Requirement, head: Labels) -> Record:
    """The fields that identify a decision, in a certificate and in a report."""
    texts = dict.fromkeys(_TEXTS[:2]) | dict(zip(_TEXTS, row.text, strict=False))
    return texts | ({} if head.unit == Labels.unit else {"place": row.place})


def text_of(row: Record) -> Text:
    return tuple(row[name] for name in _TEXTS if row.get(name) is not None)


def make_certificate(
    classifier: Classifier,
    fingerprint: str,
    cushion: float,
    precisions: Mapping[str, str],
    rows: Sequence[Record],
) -> Certificate:
    """From the report's rows. Duplicates are merged, and keep the largest margin."""
    entries: dict[object, Record] = {}
    for row in sorted((r for r in rows if r["status"] == "holds"), key=lambda r: r["margin"]):
        key = text_of(row), row.get("place")
        covers = entries.get(key, {}).get("covers", []) + [
            {name: cover[name] for name in (*_RULE, "margin", "variants")}
            for cover in row["covers"]
            if cover["status"] == "holds"
        ]
        entries[key] = {name: row[name] for name in _ROW if name in row}
        entries[key] |= {"gap": row["gap_after"], "radius": row["radius_after"]}
        covers.sort(key=lambda cover: cover["margin"])
        if rules := {json.dumps([cover[name] for name in _RULE]): cover for cover in covers}:
            entries[key]["covers"] = list(rules.values())
    return {
        "format": FORMAT,
        "notice": NOTICE,
        "fingerprint": fingerprint,
        "head": classifier.head.kind,
        "dtype": dtype_name(classifier.model),
        "precisions": dict(precisions),
        "max_length": classifier.max_length,
        "length_before": classifier.encoder.tokenizer.max_length,  # which reverting restores
        "conditions": conditions.conditions_of(classifier),
        "cushion": cushion,
        "rows": list(entries.values()),
    }


def counts(certificate: Certificate) -> dict[str, int]:
    if "rows" not in certificate:
        return dict(certificate["counts"])
    covers = (cover for row in certificate["rows"] for cover in row.get("covers", ()))
    return {
        "rows": len(certificate["rows"]),
        "variants": sum(cover["variants"] for cover in covers),
    }


def without_text(certificate: Certificate) -> Certificate:
    """The certificate for the model's folder, which has counts in place of rows."""
    private, gone = ("notice", "rows", "forgotten"), certificate.get("forgotten", {})
    kept = {key: value for key, value in certificate.items() if key not in private}
    issued = {name: count + gone.get(name, 0) for name, count in counts(certificate).items()}
    version = max(certificate["format"], _FIRST_WITHOUT_ROWS)
    return {"precisions": {}} | kept | {"format": version, "counts": issued}


def _is_words(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) for word in value)


def _is_cover(cover: Record) -> bool:
    return (
        isinstance(cover["version"], int)
        and set(cover["kinds"]) <= set(edits.KINDS)
        and all(word and _is_words(others) for word, others in cover["synonyms"].items())
        and all(map(_is_words, cover["exceptions"]))
        and math.isfinite(cover["margin"])
        and isinstance(cover["variants"], int)
    )


def _is_row(row: Record) -> bool:
    numbers = row["margin"], row["gap"], row["radius"] or 0, row.get("floor") or 0
    return (
        _is_words([row["text"], *text_of(row)])
        and all(isinstance(number, int) for number in (row.get("place", 0), row["label_id"]))
        and all(map(math.isfinite, numbers))
        and "label" in row
        and all(map(_is_cover, row.get("covers", ())))
    )


def read_certificate(folder: Path) -> Certificate:
    """It has either its rows or only their counts, as it was written."""
    if not (path := folder / FILE).is_file():
        raise FileNotFoundError(f"{folder} has no {FILE}: it is not the output of a repair.")
    found = read_record(path, FORMAT)
    try:
        if "rows" in found or found["format"] < _FIRST_WITHOUT_ROWS:
            gone = found.get("forgotten", {})
            sound = (found["rows"] or gone) and all(map(_is_row, found["rows"]))
            sound = sound and all(isinstance(count, int) for count in gone.values())
            sound = sound and (found["format"] == 1 or 0 <= found["cushion"] < math.inf)
        else:
            sound = all(isinstance(found["counts"][key], int) for key in ("rows", "variants"))
        sound = sound and found.keys() >= {"fingerprint", "dtype", "max_length"}
        if found["format"] >= _FIRST_WITHOUT_ROWS:
            sound = sound and "precisions" in found and conditions.is_sound(found["conditions"])
        sound = sound and found.get("precisions", {}).keys() <= set(ALL_PRECISIONS)
    except (AttributeError, KeyError, TypeError):
        sound = False
    if not sound:
        raise ImkernError(f"{path} is damaged: it has no rows, or a field is missing or wrong.")
    for cover in (cover for row in found.get("rows", ()) for cover in row.get("covers", ())):
        check_format(cover["version"], edits.VERSION, f"A rule for variants in {path}")
    return found


def unrecorded(certificate: Certificate, classifier: Classifier) -> str | None:
    """Why only its rows can tell whether the model's settings are the certified ones."""
    if "conditions" not in certificate:
        return "The certificate is from an earlier release, which recorded no tokenizer."
    if keys := conditions.unrecorded(certificate["conditions"], classifier.model.config):
        return f"The certificate cannot tell whether these settings have changed: {some(keys)}."
    return None


def misfit(certificate: Certificate, head: Labels, by_name: bool = True) -> str | None:
    """Why the certificate's rows cannot apply to a model with this head, or None if they can."""
    if (kind := certificate.get("head", Labels.kind)) != head.kind:
        return f"The model's head is a {head.kind} one, and the certificate is for a {kind} one."
    renamed = set()
    for row in certificate.get("rows", ()):
        text, place, label = text_of(row), row.get("place", 0), row["label_id"]
        fits = 0 <= place < head.places(text) and 0 <= label < len(head.names)
        if not fits or len(head.inputs(text)) != head.sides:
            return f"The model's labels are not the certificate's: it lacks {row['label']!r}."
        if by_name and head.name(place, label) != (name := str(row["label"])):
            renamed.add(repr(name))
    lost = sorted(renamed)
    return f"The model's labels are not the certificate's: {some(lost)}." if lost else None


def certified_requirements(certificate: Certificate) -> list[Requirement]:
    return [
        Requirement(
            text_of(row),
            row["label_id"],
            "inherited",
            row["margin"],
            f"{FILE}, row {number}",
            row.get("place", 0),
            [
                Cover(
                    edits.Rule(tuple(cover["kinds"]), cover["synonyms"]),
                    cover["margin"],
                    frozenset(map(tuple, cover["exceptions"])),
                )
                for cover in row.get("covers", ())
            ],
            floor=row.get("floor"),
        )
        for number, row in enumerate(certificate["rows"], 1)
    ]
