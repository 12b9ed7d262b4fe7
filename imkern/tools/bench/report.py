"""A benchmark's record as a document."""

from collections.abc import Iterator
from typing import Any

from imkern.runtime.solvers.config import TRAITS
from imkern.tools.reports.document import Document, Section, Table

Record = dict[str, Any]
_COLUMNS = ("", "p50", "p99", "texts/s", "tokens/s", "peak memory", "first call", "speed-up")


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"


def _memory(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:,.0f} MiB"


def _case(case: Record) -> Section:
    eager = case["contenders"]["eager"]
    rows = [
        [
            name,
            _time(result["median_s"]),
            _time(result["p99_s"]),
            f"{result['texts_per_s']:,.1f}",
            f"{result['tokens_per_s']:,.0f}",
            _memory(result.get("peak_bytes")),
            _time(result.get("first_call_s")),
            f"{eager['median_s'] / result['median_s']:.2f}x",
        ]
        for name, result in case["contenders"].items()
    ]
    gaps = ", ".join(f"{kind} {gap:.0e}" for kind, gap in case["difference_from_eager"].items())
    heading = f"{case['name']}; timed runs: {eager['runs']}; difference from eager: {gaps}"
    note = "Rounding grows here, so one step of one layer was checked against fp64."
    return Section(heading, [Table(_COLUMNS, rows), note if case["judged_on_one_step"] else ""])


def _setting(name: str, record: Record) -> Iterator[Section]:
    config = record["config"] | {"recompute": record["recompute"]}
    unread = {"lr", "tol"} - {*TRAITS[config["solver"]].reads}
    settings = ", ".join(f"{key}={value}" for key, value in config.items() if key not in unread)
    yield Section("", [f"{name}: {settings}"])
    yield from map(_case, record["cases"])


def document(record: Record) -> Document:
    sections = [*_setting("The connection", record)]
    if "unrolled" in record:
        sections += _setting("The unrolled gradient loop, in every layer", record["unrolled"])
    key = [
        "eager: the same connection by autograd. stock: the model with no IM connections.",
        "imkern: frozen, in inference. floor: its matrix products alone. Speed-up is over eager.",
        f"Peak memory is above the weights' {_memory(record['weight_bytes'])}. p99 needs 300 runs.",
    ]
    precision = f", inference in {record['precision']}" if record["precision"] else ""
    title = (
        f"{record['model']!r}, {record['dtype']}{precision}, {record['backend']!r} back end, "
        f"{record['hardware']}, {record['threads']} threads"
    )
    return Document(title, [*sections, Section("", key)])
