"""Two saved records side by side, with the noise of each."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from imkern.errors import ImkernError
from imkern.runtime.storage.formats import read_record
from imkern.tools.bench.records import FORMAT, Record, duration, spread
from imkern.tools.reports.document import Document, Section, Table

_CONDITIONS = "model", "texts", "hardware", "threads", "versions", "dtype", "precision", "config"


class _Time(NamedTuple):
    median_s: float
    noise: float | None  # a run may have too few samples, or come from an earlier release


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 2**53


def _cases(record: Any) -> Iterator[tuple[str, Any]]:
    yield from ((f"{case['name']}", case) for case in record["cases"])
    if "unrolled" in record:
        yield from ((f"Unrolled: {case['name']}", case) for case in record["unrolled"]["cases"])


def _times(record: Record, path: Path) -> dict[tuple[str, str], _Time]:
    """By the case and the contender."""
    try:
        times = {
            (name, contender): _Time(summary["median_s"], summary.get("noise"))
            for name, case in _cases(record)
            for contender, summary in case["contenders"].items()
        }
    except (KeyError, TypeError, AttributeError):
        times = {}
    if not times or not all(
        _is_number(median) and median > 1e-12 and (noise is None or _is_number(noise))
        for median, noise in times.values()
    ):
        raise ImkernError(f"{path} holds no times. Give a file that `imkern bench --out` wrote.")
    return times


def _change(old: _Time, new: _Time) -> Record:
    change, noise, verdict = new.median_s / old.median_s - 1, None, "noise unknown"
    if old.noise is not None and new.noise is not None:
        noise = old.noise + new.noise * (1 + change)  # both as shares of the old time
        verdict = "within noise" if abs(change) <= noise else "slower" if change > 0 else "faster"
    times = {"old_s": old.median_s, "new_s": new.median_s}
    return times | {"change": change, "noise": noise, "verdict": verdict}


def compare(old_path: Path, new_path: Path) -> Record:
    old, new = read_record(old_path, FORMAT), read_record(new_path, FORMAT)
    before, after = _times(old, old_path), _times(new, new_path)
    if not (shared := [key for key in before if key in after]):
        raise ImkernError(
            f"{old_path} and {new_path} have no contender in the same case. Give both runs the "
            "same --precision, --batch-sizes and --threads."
        )
    return {
        "format": FORMAT,
        "differing": [name for name in _CONDITIONS if old.get(name) != new.get(name)],
        "unmatched": len(before.keys() ^ after.keys()),
        "changes": [
            {"case": case, "contender": name} | _change(before[case, name], after[case, name])
            for case, name in shared
        ],
    }


def document(comparison: Record) -> Document:
    changes = comparison["changes"]
    rows = [
        [
            *(own["case"], own["contender"], duration(own["old_s"]), duration(own["new_s"])),
            *(f"{own['change']:+.1%}", spread(own["noise"]), own["verdict"]),
        ]
        for own in changes
    ]
    verdicts = Counter(own["verdict"] for own in changes)
    title = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    differing, unmatched = ", ".join(comparison["differing"]), comparison["unmatched"]
    notes = [
        f"The runs differ in: {differing}." if differing else "",
        f"Times that only one run has: {unmatched}." if unmatched else "",
    ]
    table = Table(("", "", "old p50", "new p50", "change", "noise", ""), rows)
    return Document(f"The new run's times: {title}.", [Section("", notes), Section("", [table])])
