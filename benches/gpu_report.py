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
TIMINGS = ("table.json", "training.json", "backends.json", "autotune.json", "profile.json")
CONTENDERS = ("imkern", "imkern, graph", "eager", "eager, graph", "compile, graph")
# A target's case, the two times that it divides, and the least or the most that their ratio may be.
# Without a second time, it is in milliseconds.
TARGETS = {
    "1 × 128: speed over eager": ("polyak, one", "eager", "imkern", "≥ 15"),
    "1 × 128: p99 over the median": ("polyak, one", "p99", "imkern", "≤ 1.1"),
    "32 × 128: speed over eager as a graph": ("polyak, batch", "eager, graph", "imkern", "≥ 1.7"),
    "32 × 128: time over the floor": ("polyak, batch", "imkern", "floor", "≤ 1.6"),
    "A stock model at 1 × 128, in ms": ("stock, one", "imkern", None, "≤ 0.5"),
    "A stock model at 32 × 128, in ms": ("stock, batch", "imkern", None, "≤ 2.2"),
    "A stock model: speed over `max-autotune`": ("autotune", "compile", "imkern", "≥ 1"),
    "The recipe: time over `max-autotune`'s stock": ("autotune", "recipe", "compile", "≤ 2.7"),
    "Training: speed over eager": ("training", "eager", "imkern", "≥ 2.5"),
}


def _lines(file):
    """The records that a part finished."""
    found = []
    for line in file.read_text().splitlines() if file.exists() else ():
        with suppress(ValueError):
            found.append(json.loads(line))
    return [record for record in found if isinstance(record, dict) and record.get("format") == 1]


def _cards():
    return sorted({status.parent for status in RESULTS.glob("*/status-*.json")})


def _cases(card):
    return {case["name"]: case for part in TIMINGS for case in _lines(card / part)}


def _measured(card, case, above, below, limit):
    times = _cases(card).get(case, {}).get("contenders", {})
    seconds = {name: summary["median_s"] for name, summary in times.items()}
    seconds |= {"p99": times["imkern"]["p99_s"], None: 0.001} if times else {}
    if not {above, below} <= seconds.keys():
        return "not measured"
    ratio, bound = seconds[above] / seconds[below], float(limit[2:])
    return f"{ratio:.2f}" + (
        "" if (ratio >= bound if "≥" in limit else ratio <= bound) else ", missed"
    )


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


def _tables(card):
    cases, errors = _cases(card).values(), ("imkern", "eager", "correction")
    agreement = [
        [case["name"].partition(",")[0]]
        + [f"{error:.1e}" if (error := case["errors"].get(name)) else "" for name in errors]
        for case in cases
        if "errors" in case
    ]
    latency = [
        [case["name"].partition(",")[0], "{} × {}".format(*case["shape"])]
        + [_cell(case, name) for name in CONTENDERS]
        for case in cases
        if "shape" in case
    ]
    failures = [
        f"- {case['name']}: {name} failed. {' '.join(why.split())}"
        for case in cases
        for name, why in case.get("failed", {}).items()
    ]
    parts = [
        agreement and markdown(["Relative error", "imkern", "eager", "imkern's steps"], agreement),
        latency and markdown(["Milliseconds", "Batch", *CONTENDERS], latency),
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
