"""The record of the layers' benchmark as a document: a column for each case."""

from collections.abc import Iterator, Sequence

from imkern.runtime.data.row import in_groups
from imkern.runtime.display import counted
from imkern.runtime.solvers.config import TRAITS
from imkern.tools.bench.records import Record, duration, spread
from imkern.tools.reports.document import Document, Section, Table

_CASES_IN_A_TABLE = 4


def _heading(case: Record) -> str:
    size, length = case["batch_size"], case["length"]
    shape = f"{size} x {length}" if length else f"{counted(size, 'texts')}, {case['tokens']} tokens"
    return f"Training, {shape}" if case["training"] else shape


def _column(case: Record) -> dict[str, str]:
    contenders = case["contenders"]
    ours, eager = contenders["imkern"], contenders["eager"]
    peaks = (own["peak_bytes"] for own in (ours, eager))
    speed_up = f"{eager['median_s'] / ours['median_s']:.2f}x"
    noise = None if ours["noise"] is None else ours["noise"] + eager["noise"]
    return {name: duration(result["median_s"]) for name, result in contenders.items()} | {
        "Speed-up over eager": speed_up if noise is None else f"{speed_up} {spread(noise)}",
        "Peak MiB: ours, eager": ", ".join("-" if p is None else f"{p / 2**20:.0f}" for p in peaks),
    }


def _table(cases: Sequence[Record]) -> Table:
    columns = [*map(_column, cases)]
    rows = [[name, *(column.get(name, "") for column in columns)] for name in columns[0]]
    return Table(["", *map(_heading, cases)], rows)  # inference is first, and has every contender


def _setting(name: str, record: Record) -> Iterator[Section]:
    config = record["config"] | {"recompute": record["recompute"]}
    unread = {"lr", "tol"} - {*TRAITS[config["solver"]].reads}
    shown = {key: value for key, value in config.items() if key not in unread and value is not None}
    settings = ", ".join(f"{key}={value}" for key, value in shown.items())
    heading = f"{name}: {settings}" if config["steps"] else "The stock layers"
    for number, cases in enumerate(in_groups(record["cases"], _CASES_IN_A_TABLE)):
        yield Section("", ["" if number else heading, _table(cases)])


def document(record: Record) -> Document:
    sections = [*_setting("The connection", record)]
    if "unrolled" in record:
        sections += _setting("The unrolled gradient loop", record["unrolled"])
    key = ["Times are medians. eager: the same by autograd. floor: the matrix products alone."]
    if record["config"]["steps"]:
        key.append("stock: with no IM connections. To choose how to serve: imkern bench MODEL")
    precision = f", inference in {record['precision']}" if record["precision"] else ""
    title = (
        f"{record['model']!r}, {record['dtype']}{precision}, {record['backend']!r} back end, "
        f"{record['hardware']}, {counted(record['threads'], 'threads')}"
    )
    return Document(title, [*sections, Section("", key)])
