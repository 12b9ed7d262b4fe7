"""A study's tables and plots, from its saved predictions alone."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from imkern.runtime.solvers.config import PRESETS, IMConfig
from imkern.runtime.storage.files import staged_text
from imkern.tools import plots
from imkern.tools.reports import markdown as in_markdown
from imkern.tools.reports.document import Document, Section, Table
from imkern.tools.statistics import mean_interval
from imkern.tools.study.grid import Cell
from imkern.tools.study.runner import FORMAT, result_of

Record = dict[str, Any]
SCORES = {
    "dev": "clean dev",
    "advglue": "AdvGLUE",
    "attack/clean": "attack's rows",
    "attack/synonyms": "synonyms",
    "attack/typos": "typos",
}
_COMPARED = ("dev", "advglue")
AVERAGE, PAGE = "the average over tasks", "report.md"


def _accuracy(run: Record, score: str) -> float | None:
    if run["diverged"] or (rows := run["predictions"].get(score)) is None:
        return None
    return statistics.fmean(a == b for a, b in zip(rows["label"], rows["prediction"], strict=True))


def _by_method(runs: Sequence[Record]) -> dict[str, tuple[int, float]]:
    """The rows and the accuracy under each of AdvGLUE's attacks, for runs that record them."""
    marks = defaultdict(list)
    named = [rows for run in runs if "method" in (rows := run["predictions"].get("advglue", {}))]
    for rows in named:
        for method, *pair in zip(rows["method"], rows["label"], rows["prediction"], strict=True):
            marks[method].append(pair[0] == pair[1])
    return {m: (len(marks[m]) // len(named), statistics.fmean(marks[m])) for m in sorted(marks)}


def _attack(run: Record | None) -> tuple[int, str]:
    """The version and the synonyms of a run's attack. Scores compare only if both are equal."""
    attack = (run or {}).get("attack", {"version": 1, "synonyms": "built-in"})
    return attack["version"], attack["synonyms"]


def _traits(cell: Cell) -> Record:
    """The settings by which a table's lines can differ."""
    fields = asdict(cell)
    training, connection = fields.pop("training"), cell.training.connection
    del training["seed"], training["connection"], fields["task"]
    if connection is None:
        del training["placement"], training["warm_start"]
    else:
        if connection.layers:  # which leaves the placement unused
            del training["placement"]
        names = vars(PRESETS[cell.setting]).items()
        training |= {
            k: getattr(connection, k) for k, usual in names if getattr(connection, k) != usual
        }
    return dict(fields | training) | {"model": cell.model.rpartition("/")[2]}


def _label(cell: Cell, among: Sequence[Cell]) -> str:
    others = [_traits(other) for other in among]
    words = [cell.setting]
    for name, value in _traits(cell).items():
        always = name in vars(IMConfig()) or (name == "placement" and value != "all")
        varies = len({str(other[name]) for other in others if name in other}) > 1
        if name != "setting" and value and (always or varies):
            plain = name if value is True else value
            words.append(plain if isinstance(plain, str) else f"{name}={value}")
    return ", ".join(words)


def _line(name: str, cells: Sequence[Cell], folder: Path, attack: tuple[int, str]) -> Record:
    """One line, from cells that differ only in their seeds. Only scores under `attack` count."""
    found = {cell.training.seed: run for cell in cells if (run := result_of(folder, cell))}
    sound = [run for run in found.values() if not run["diverged"]]
    residuals = [run["residual"] for run in sound if run["residual"] is not None]
    return {
        "name": name,
        "planned": len(cells),
        "finished": len(found),
        "diverged": len(found) - len(sound),
        "accuracy": {
            score: {
                seed: accuracy
                for seed, run in found.items()
                if score in _COMPARED or _attack(run) == attack
                if (accuracy := _accuracy(run, score)) is not None
            }
            for score in SCORES
        },
        "by_method": _by_method(sound),
        "flops": next((run["flops"] for run in sound if run.get("flops")), None),
        "majority": {
            score: max(Counter(rows["label"]).values()) / len(rows["label"])
            for run in sound[:1]
            for score, rows in run["predictions"].items()
            if score in _COMPARED
        },
        "residual": statistics.median(residuals) if residuals else None,
    }


def _averaged(lines: Sequence[Record]) -> Record:
    """The mean of one setting's lines over the tasks. A seed counts if every task has its score."""
    seeds = {
        score: set.intersection(*({*line["accuracy"][score]} for line in lines)) for score in SCORES
    }
    residuals = [line["residual"] for line in lines if line["residual"] is not None]
    return lines[0] | {
        **{key: sum(line[key] for line in lines) for key in ("planned", "finished", "diverged")},
        "accuracy": {
            score: {
                s: statistics.fmean(line["accuracy"][score][s] for line in lines) for s in shared
            }
            for score, shared in seeds.items()
        },
        "by_method": {},
        "majority": {
            score: statistics.fmean(line["majority"][score] for line in lines)
            for score in _COMPARED
            if all(score in line["majority"] for line in lines)
        },
        "residual": statistics.median(residuals) if residuals else None,
    }


def _table(title: str, task: str, lines: list[Record]) -> Record:
    """Adds each line's difference from the first line, paired by seed."""
    for line in lines[1:]:
        line["difference"] = {}
        for score in _COMPARED:
            ours, base = line["accuracy"][score], lines[0]["accuracy"][score]
            if steps := [ours[seed] - base[seed] for seed in ours if seed in base]:
                line["difference"][score] = mean_interval(steps)
    return {"title": title, "task": task, "lines": lines}


def tabulate(tables: Mapping[str, Sequence[Cell]], folder: Path) -> Record:
    """A table for each title and task, and for the average of a title's tasks."""
    found = []
    for title, everything in tables.items():
        attack = max(_attack(result_of(folder, cell)) for cell in everything)
        tasks, by_name = [*dict.fromkeys(cell.task for cell in everything)], defaultdict(list)
        for task in tasks:
            cells = [cell for cell in everything if cell.task == task]
            groups = defaultdict(list)
            for cell in cells:
                groups[replace(cell, training=replace(cell.training, seed=0))].append(cell)
            lines = [_line(_label(k, cells), same, folder, attack) for k, same in groups.items()]
            found.append(_table(title, task, lines))
            for line in lines:
                by_name[line["name"]].append(line)
        shared = [_averaged(same) for same in by_name.values() if len(same) == len(tasks) > 1]
        found += [_table(title, AVERAGE, shared)] if shared else []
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
    flops = f"{line['flops'] / 1e6:.0f}" if line["flops"] else ""
    return [line["name"], runs, *compared, *map(mean, list(SCORES)[2:]), residual, flops]


def _methods(lines: Sequence[Record]) -> list[Table]:
    if not (known := [line for line in lines if line["by_method"]]):
        return []
    methods = known[0]["by_method"]
    header = ["AdvGLUE, by attack", *(f"{name} ({rows})" for name, (rows, _) in methods.items())]
    rows = [
        [line["name"], *(f"{100 * line['by_method'][name][1]:.0f}" for name in methods)]
        for line in known
    ]
    return [Table(header, rows)]


def document(record: Record) -> Document:
    """Only the last table of the first title is no detail: its average, if it has several tasks."""
    names = list(SCORES.values())
    header = ["", "runs", names[0], "difference", names[1], "difference", *names[2:], "residual"]
    header.append("MFLOP a token")
    first = [table for table in record["tables"] if table["title"] == record["tables"][0]["title"]]
    sections = []
    for table in record["tables"]:
        rows = [_cells(line) for line in table["lines"]]
        for majority in [line["majority"] for line in table["lines"] if line["majority"]][:1]:
            shares = [f"{100 * majority[s]:.1f}" if s in majority else "" for s in _COMPARED]
            rows.append(["the majority class", "", shares[0], "", shares[1], *[""] * 6])
        tables = [Table(header, rows), *(_methods(table["lines"]) if table in first else [])]
        sections.append(
            Section(f"{table['title']}: {table['task']}", tables, table is not first[-1])
        )
    title = (
        "Accuracy in percent, as a mean over seeds. A difference is from the table's first line, "
        "seed by seed, with Student's 95% interval."
    )
    return Document(title, sections)


def markdown(record: Record) -> str:
    return in_markdown.render(document(record).sections)


def plot(record: Record, path: Path) -> None:
    """Clean against adversarial accuracy, for each task of the first table."""
    first = record["tables"][0]["title"]
    tables = [t for t in record["tables"] if t["title"] == first and t["task"] != AVERAGE]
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


def write(record: Record, folder: Path) -> None:
    plot(record, folder / "report.svg")
    figure = "![Clean against adversarial accuracy](report.svg)"
    with staged_text(folder / PAGE) as file:
        file.write(f"{document(record).title}\n\n{figure}\n\n{markdown(record)}\n")
