"""From the archives of benches/gpu.py to results, the table of tiles, and docs/gpu.md."""

import json
import re
import tarfile
import tomllib
from contextlib import suppress
from pathlib import Path

from imkern.tools.reports.markdown import table as markdown

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PAGE = ROOT / "benches" / "results", ROOT / "docs" / "gpu.md"
TILES = ROOT / "imkern" / "on_torch" / "kernels" / "triton" / "tiles.toml"
REHEARSAL = "rehearsal"  # stands for the card in a run without one
MODELS = "polyak", "stock", "recipe", "deberta"
TIMINGS = "table", *(f"table-{name}" for name in MODELS), "training", "repair"  # later ones replace
GRAPH, RIVAL = "imkern, graph", "compile, graph"
CONTENDERS = "imkern", GRAPH, "int8, graph", "eager", "eager, graph", RIVAL
# A target's case, its figure and any that divides it, and the least or the most that they may give.
# A contender's name stands for its milliseconds.
TARGETS = {
    "The loop at 1 × 128: speed over compile": ("polyak, one", RIVAL, GRAPH, "≥ 2"),
    "The loop at 1 × 128: error over compile's": (
        "polyak, one",
        "imkern error",
        f"{RIVAL} error",
        "≤ 1",
    ),
    "The loop at 32 × 128: speed over compile": ("polyak, batch", RIVAL, GRAPH, "≥ 2"),
    "The loop at 32 × 128: error over compile's": (
        "polyak, batch",
        "imkern error",
        f"{RIVAL} error",
        "≤ 1",
    ),
    "Stock at 1 × 128, in ms": ("stock, one", GRAPH, None, "≤ 0.25"),
    "Stock at 32 × 128, in ms": ("stock, batch", GRAPH, None, "≤ 1.35"),
    "Stock at 32 × 128 in int8, in ms": ("stock, batch", "int8, graph", None, "≤ 1"),
    "Stock on real lengths: speed over compile": ("stock, real", RIVAL, GRAPH, "≥ 2"),
    "The loop on real lengths: speed over compile": ("polyak, real", RIVAL, GRAPH, "≥ 2"),
    "The loop's training step, in ms": ("training", "imkern", None, "≤ 70"),
    "That step: speed over compile": ("training", RIVAL, "imkern", "≥ 1"),
    "That step: speed over no graphs": ("training", "imkern, no graphs", "imkern", "≥ 1"),
    "A repair of 500 and 8,000 rows, in ms": ("repair", "imkern", None, "≤ 5000"),
    "The server's share of the engine's rate": ("server-card", "share", None, "≥ 0.8"),
    "The server's time for a request, over a bare route's": (
        "server-cost",
        "request_ratio",
        None,
        "≤ 3",
    ),
    "The same for each text of 32": ("server-cost", "text_ratio", None, "≤ 1.2"),
    "Batches that a short query waits for": ("server-cost", "batches_waited", None, "≤ 1"),
}


def _records(texts):
    """Those that a part finished."""
    found = []
    for text in texts:
        with suppress(ValueError):
            found.append(json.loads(text))
    return [record for record in found if isinstance(record, dict) and record.get("format") == 1]


def _text(file):
    return file.read_text() if file.exists() else ""


def _lines(file):
    return _records(_text(file).splitlines())


def _cards():
    return sorted({status.parent for status in RESULTS.glob("*/status-*.json")})


def _cases(card):
    return {case["name"]: case for part in TIMINGS for case in _lines(card / f"{part}.json")}


def _figures(card, name):
    if name.startswith("server"):  # one record, which has them by name
        return next(iter(_records([_text(card / f"{name}.json")])), {})
    case = _cases(card).get(name, {})
    times = {name: 1000 * own["median_s"] for name, own in case.get("contenders", {}).items()}
    figures = times | {f"{name} error": error for name, error in case.get("errors", {}).items()}
    return {name: value for name, value in figures.items() if name not in case.get("failed", ())}


def _measured(card, case, above, below, limit):
    figures = _figures(card, case) | {None: 1}
    if not {above, below} <= figures.keys():
        return "not measured"
    ratio, bound = figures[above] / figures[below], float(limit[2:])
    met = ratio >= bound if "≥" in limit else ratio <= bound
    return f"{ratio:.2f}" + ("" if met else ", missed")


def targets(cards):
    rows = [
        [name, target[-1], *(_measured(card, *target) for card in cards)]
        for name, target in TARGETS.items()
    ]
    return markdown(["Figure", "Target", *(card.name for card in cards)], rows)


def _cell(case, name):
    if name in case["failed"]:
        return "failed"
    return f"{1000 * times['median_s']:.3f}" if (times := case["contenders"].get(name)) else ""


def _table(head, rows):
    """Without the columns that are empty."""
    columns = [column for column in zip(head, *rows, strict=True) if any(column[1:])]
    head, *rows = [*zip(*columns, strict=True)] or [()]
    return markdown(head, rows) if rows else ""


def _tables(card):
    cases, judged = _cases(card).values(), ("imkern", "int8", "eager", RIVAL, "correction")
    agreement = [
        [case["name"].removesuffix(", agreement")]
        + [f"{error:.1e}" if (error := case["errors"].get(name)) else "" for name in judged]
        for case in cases
        if "errors" in case
    ]
    latency = [
        [name, "real lengths" if size == "real" else "{} × {}".format(*case["shape"])]
        + [_cell(case, name) for name in CONTENDERS]
        for case in cases
        if "shape" in case
        for name, size in [case["name"].split(", ")]
    ]
    failures = [
        f"- {case['name']}: {name} failed. {' '.join(why.split())}"
        for case in cases
        for name, why in case.get("failed", {}).items()
    ]
    parts = [
        _table(["Relative error", *judged[:3], "compile", "imkern's steps"], agreement),
        _table(["Milliseconds", "Batch", *CONTENDERS], latency),
        "\n".join(failures),
    ]
    return "\n\n".join(filter(None, parts))


def so_far(card):
    """The tables of a folder of results, which may still be growing. Empty if it has none."""
    timed = any("contenders" in case for case in _cases(card).values())
    return "\n\n".join(filter(None, [_tables(card), timed and targets([card])]))


def latency():
    found = [f"On {card.name}:\n\n{_tables(card)}" for card in _cards()]
    return "\n\n".join(found)


def filled():
    def table(found):
        return f"<!-- gpu:{found[1]} -->\n{globals()[found[1]]()}\n<!-- gpu:end -->"

    pattern = r"<!-- gpu:(\w+) -->\n.*?<!-- gpu:end -->"
    return re.sub(pattern, table, PAGE.read_text("utf-8"), flags=re.S)


def _write_tiles(searches):
    table = tomllib.loads(text := TILES.read_text("utf-8"))
    for search in searches:
        table.setdefault(f"sm_{search['architecture']}", {})[search["name"]] = search["best"]
    sections = [
        "\n".join(
            [f"[{section}]", *(f'"{name}" = {json.dumps(sizes)}' for name, sizes in tiles.items())]
        )
        for section, tiles in table.items()
        if section != "format"
    ]
    TILES.write_text(text[: text.index("[default]")] + "\n\n".join(sections) + "\n", "utf-8")


def report(archives):
    """Logs stay in the archives. A run of some parts replaces the results of those alone."""
    for archive in archives:
        with tarfile.open(archive) as tar:
            wanted = [name for name in tar.getnames() if re.fullmatch(r"[\w-]+\.json", name)]
            files = {name: tar.extractfile(name).read() for name in wanted}
        record = next(json.loads(files[name]) for name in files if name.startswith("status-"))
        if record["format"] != 1:
            raise SystemExit(f"{archive} has format {record['format']}, and this reads format 1.")
        if record["card"] == REHEARSAL:
            raise SystemExit(f"{archive} is a rehearsal, and says nothing of a GPU.")
        (folder := RESULTS / Path(record["card"]).name).mkdir(exist_ok=True)
        if (earlier := folder / f"status-{record['run']}.json").exists():
            record["parts"] = json.loads(earlier.read_text())["parts"] | record["parts"]
            files[earlier.name] = json.dumps(record, indent=1).encode()
        for name, data in files.items():
            if data and name != "doctor.json":  # which names the machine's folders
                (folder / name).write_bytes(data)
        if "tiles.json" in files:
            _write_tiles(_lines(folder / "tiles.json"))
    PAGE.write_text(filled(), "utf-8")
    return 0
