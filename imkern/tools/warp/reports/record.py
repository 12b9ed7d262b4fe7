"""A report as JSON values. Fields have been added to its format, so readers give them defaults."""

from pathlib import Path

from imkern.errors import ImkernError
from imkern.runtime.certificates.certificate import Record
from imkern.runtime.storage.formats import read_record

FORMAT = 1
FILE = "report.json"
_FIELDS = "status", "model", "dtype", "options", "rounds", "notices", "side_effects", "rows"
_ROW_FIELDS = "role", "status", "where", "text", "label", "margin", "gap_before", "gap_after"


def read_report(folder: Path) -> Record:
    found = read_record(folder / FILE, FORMAT)
    rows = found["rows"] if found.keys() >= set(_FIELDS) else None
    if not isinstance(rows, list) or not all(
        isinstance(row, dict) and row.keys() >= set(_ROW_FIELDS) for row in rows
    ):
        raise ImkernError(f"{folder / FILE} is damaged: a field is missing.")
    return found


def of_role(report: Record, role: str) -> list[Record]:
    return [row for row in report["rows"] if row["role"] == role and row["status"] != "overridden"]


def holding(report: Record, role: str) -> list[Record]:
    return [row for row in of_role(report, role) if row["status"] == "holds"]


def covers(report: Record) -> list[Record]:
    return [cover for row in report["rows"] for cover in row.get("covers", ())]
