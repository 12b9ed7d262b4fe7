"""A study's tables and plots, from its saved predictions alone."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from imkern import plots, text
from imkern.files import staged
from imkern.solvers.config import PRESETS
from imkern.statistics import mean_interval
from imkern.tasks.study.grid import Cell
from imkern.tasks.study.runner import FORMAT, result_of

Record = dict[str, Any]
SCORES = {
    "dev": "clean dev",
    "advglue": "AdvGLUE",
    "attack/clean": "attack's rows",
    "attack/synonyms": "synonyms",
    "attack/typos": "typos",
}
_COMPARED = ("dev", "advglue")


def _accuracy(run: Record, score: str) -> float | None:
    if run["diverged"] or (rows := run["predictions"].get(score)) is None:
        return None
    return statistics.fmean(a == b for a, b in zip(rows["label"], rows["prediction"], strict=True))


def _traits(cell: Cell) -> Record:
    """What can tell a table's lines apart."""
    fields = asdict(cell)
    training, connection = fields.pop("training"), cell.training.connection
    del training["seed"], training["connection"], fields["task"]
    if connection is None:
        del training["placement"], training["warm_start"]
    else:
        names = vars(PRESETS[cell.setting]).items()
        training |= {
            k: getattr(connection, k) for k, usual in names if getattr(connection, k) != usual
        }
    return dict(fields | training) | {"model": cell.model.rpartition("/")[2]}


def _label(cell: Cell, among: Sequence[Cell]) -> str:
    others = [_traits(other) for other in among]
    words = [cell.setting]
    for name, value in _traits(cell).items():
        always = name in vars(PRESETS["default"]) or (name == "placement" and value != "all")
        varies = len({str(other[name]) for other in others if name in other}) > 1
        if name != "setting" and value and (always or varies):
            words.append(value if isinstance(value, str) else f"{name}={value}")
    return ", ".join(words)


def _line(name: str, cells: Sequence[Cell], folder: Path) -> Record:
    """Cells that differ in their seeds alone."""
    found = {cell.training.seed: run for cell in cells if (run := result_of(folder, cell))}
    sound = [run for run in found.values() if not run["diverged"]]
    residuals = [run["residual"] for run in sound if run["residual"] is not None]
    return {
        "name": name,
        "planned": len(cells),
        "finished": len(found),
        "diverged": len(found) - len(sound),
        "accuracy": {
            score: {s: a for s, run in found.items() if (a := _accuracy(run, score)) is not None}
            for score in SCORES
        },
        "majority": {
            score: max(Counter(rows["label"]).values()) / len(rows["label"])
            for run in sound[:1]
            for score, rows in run["predictions"].items()
            if score in _COMPARED
        },
        "residual": statistics.median(residuals) if residuals else None,
    }


def tabulate(tables: Mapping[str, Sequence[Cell]], folder: Path) -> Record:
    """A table for each title and task. Differences are from its first line, seed by seed."""
    found = []
    for title, everything in tables.items():
        for task in dict.fromkeys(cell.task for cell in everything):
            cells = [cell for cell in everything if cell.task == task]
            groups = defaultdict(list)
            for cell in cells:
                groups[replace(cell, training=replace(cell.training, seed=0))].append(cell)
            lines = [_line(_label(k, cells), same, folder) for k, same in groups.items()]
            for line in lines[1:]:
                line["difference"] = {}
                for score in _COMPARED:
                    ours, base = line["accuracy"][score], lines[0]["accuracy"][score]
                    if steps := [ours[seed] - base[seed] for seed in ours if seed in base]:
                        line["difference"][score] = mean_interval(steps)
            found.append({"title": title, "task": task, "lines": lines})
    return {"format": FORMAT, "tables": found}


def _cells(line: Record) -> list[str]:
    def mean(score: str) -> str:
        values = line["accuracy"][score].values()
        return f"{100 * statistics.fmean(values):.1f}" if values else ""

    def difference(score: str) -> str:
        if (found := line.get("difference", {}).get(score)) is None:
            return ""
        return f"{100 * found[0]:+.1f}" + ("" if found[1] is None else f" ± {100 * found[1]:.1f}")

    runs = str(line["finished"])
    runs += f" of {line['planned']}" if line["finished"] < line["planned"] else ""
    runs += f", {line['diverged']} diverged" if line["diverged"] else ""
    compared = [cell for score in _COMPARED for cell in (mean(score), difference(score))]
    residual = "" if line["residual"] is None else f"{line['residual']:.2g}"
    return [line["name"], runs, *compared, *map(mean, list(SCORES)[2:]), residual]


def markdown(record: Record) -> str:
    names = list(SCORES.values())
    header = ["", "runs", names[0], "difference", names[1], "difference", *names[2:], "residual"]
    parts = []
    for table in record["tables"]:
        rows = [_cells(line) for line in table["lines"]]
        for majority in [line["majority"] for line in table["lines"] if line["majority"]][:1]:
            shares = [f"{100 * majority[s]:.1f}" if s in majority else "" for s in _COMPARED]
            rows.append(["the majority class", "", shares[0], "", shares[1], *[""] * 5])
        title = text.escaped(f"{table['title']}: {table['task']}")
        parts.append(f"### {title}\n\n{text.markdown(header, rows)}")
    return "\n\n".join(parts)


def plot(record: Record, path: Path) -> None:
    """Clean against adversarial accuracy, for each task of the first table."""
    tables = [t for t in record["tables"] if t["title"] == record["tables"][0]["title"]]
    with plots.figure(path, len(tables), 2) as axes:
        for table, pair in zip(tables, zip(axes[::2], axes[1::2], strict=True), strict=True):
            for panel, score in zip(pair, ("advglue", "attack/typos"), strict=True):
                for number, line in enumerate(table["lines"]):
                    clean, attacked = line["accuracy"]["dev"], line["accuracy"][score]
                    if attacked:
                        points = ([100 * of[seed] for seed in attacked] for of in (clean, attacked))
                        panel.scatter(*points, color=f"C{number}", label=line["name"])
                panel.set(xlabel="clean dev, %", ylabel=f"{SCORES[score]}, %")
                panel.set_title(f"{table['task']}: a point for each seed")
            if pair[1].collections:
                pair[1].legend(loc="center left", bbox_to_anchor=(1, 0.5))


def write(record: Record, folder: Path) -> str:
    """report.md and report.svg. Returns the tables."""
    tables = markdown(record)
    plot(record, folder / "report.svg")
    with staged(folder / "report.md") as draft:
        draft.write_text(
            "Accuracy in percent, as a mean over seeds. A difference is from the table's first "
            "line, seed by seed,\nwith Student's 95% interval.\n\n"
            f"![Clean against adversarial accuracy](report.svg)\n\n{tables}\n",
            encoding="utf-8",
        )
    return tables
