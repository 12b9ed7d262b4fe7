"""Puts the results into the manual's tables and plots: python -m benches.pages

A table stands between <!-- name --> and <!-- end -->, where `name` is a function here.
"""

import json
import re
from pathlib import Path

from benches import guard_tables, repair_tables, speed_tables
from benches.frozen import MODELS
from benches.race import precision_of
from imkern.tools.bench.records import duration
from imkern.tools.evaluation.report import score
from imkern.tools.reports.markdown import table as markdown
from imkern.tools.study import report
from imkern.tools.study.grid import read_grid

ROOT = Path(__file__).resolve().parents[1]
RESULTS, DOCS = ROOT / "benches" / "results", ROOT / "docs"
ZEN5 = "amd-epyc-zen5"
BUSY = f"{ZEN5}-busy"
PAGES = ROOT / "README.md", DOCS / "benchmarks.md", *sorted(RESULTS.glob("*/*.md"))


def read(name, folder=ZEN5):
    return json.loads((RESULTS / folder / f"{name}.json").read_text())


def _frozen(kind="frozen", machine=ZEN5):
    return {model: read(f"{kind}-{model.lower()}", machine) for model in MODELS}


def serving():
    return speed_tables.leads(_frozen(), _frozen("limits"))


def classifiers():
    return speed_tables.classifiers(_frozen())


def short_times():
    return speed_tables.short_times(_frozen("limits"))


def shares():
    return speed_tables.shares(_frozen("limits"))


def eighth_bit():
    return speed_tables.eighth_bit(_frozen(), _frozen("limits"))


def times():
    return speed_tables.times(_frozen())


def loop():
    return speed_tables.loop(read("loop"))


def busy():
    limits, steps = _frozen("limits", BUSY), read("loop", BUSY)
    parts = speed_tables.short_leads(_frozen(), limits), speed_tables.loop(steps)
    return "\n\n".join([speed_tables.peak_rates([*limits.values(), steps]), *parts])


def _once_measured(name, table, part=None):
    """The table of a record's cases, or of those of one part."""
    cases = read(name)["cases"] if (RESULTS / ZEN5 / f"{name}.json").exists() else []
    cases = [case for case in cases if case.get("part") == part]
    return table(cases) if cases else "It has not been measured yet."


def server():
    return _once_measured("serving", speed_tables.server_costs)


def training_step():
    return _once_measured("training", speed_tables.training_steps, "step")


def fine_tuning():
    return _once_measured("training", speed_tables.fine_tunings, "tuning")


def first_answer():
    record, rows = read("first-answer"), []
    for model, runtimes in record["models"].items():
        for runtime, run in runtimes.items():
            size = record["environments_mb"][runtime.partition(",")[0]]
            figures = duration(run["seconds"]), f"{run['peak_mib']:.0f} MiB", f"{size:.0f} MB"
            rows.append([model, runtime, *figures, f"{run['cosine']:.4f}"])
    return markdown(["Model", "Runtime", "Time", "Peak memory", "Installed", "Cosine"], rows)


def precision():
    rows = [
        [precision_of(name), f"{found['changed']} of {found['of']}"]
        for name, found in read("precision")["changes"].items()
    ]
    return markdown(["Products", "Labels changed"], rows)


def bf16_training():
    rows = []
    for run in read("bf16-training")["cases"]:
        accuracy = score(run["accuracy"], run["interval"]).strip()
        rows.append([run["precision"], duration(run["seconds"]), accuracy])
    return markdown(["Products", "Time", "Accuracy on dev"], rows)


def _hardenings(name):
    paths = sorted((RESULTS / "hardening").glob(f"{name}-[0-9].json"))
    return [read(path.stem, path.parent.name) for path in paths]


def hardening():
    return guard_tables.before_and_after({"Spam": _hardenings("sms"), "SST-2": _hardenings("sst2")})


def single_edits():
    return guard_tables.single_edits(_hardenings("sst2"))


def headline():
    models = {"SST-2 accuracy": _hardenings("sst2"), "Spam recall": _hardenings("sms")}
    lines = "clean", "disguises", "typos", "any character", "unseen synonyms", "filler around"
    return guard_tables.summary(models, lines)


def _spelling(part):
    return json.loads((RESULTS / "spelling.json").read_text())[part]


def _by_format(header, part):
    rows = [
        [f"{name[0].upper()}{name[1:]}" + "*" * own.get("unseen", False)]
        + [f"{100 * own[when]:.1f}" for when in ("before", "now")]
        for name, own in _spelling(part).items()
    ]
    return markdown([header, "Format 4", "Format 5"], rows)


def spared():
    return _by_format("Rows changed, in percent", "honest")


def alphabets():
    return _by_format("Accuracy, in percent", "alphabets")


def long_texts():
    rows = [
        [name, f"{own['megabytes']:.0f}"]
        + [f"{own[key]:.1f}" for key in ("seconds_for_a_tenth", "seconds")]
        for name, own in _spelling("long").items()
    ]
    return markdown(["Text", "Memory, MB", "Seconds for 0.2 MB", "For 2 MB"], rows)


def spelling():
    tasks = _spelling("tasks")
    rows = [
        [
            *(title, f"{task['rows']:,}", f"{task['rows_changed']:.1%}"),
            *(f"{task['words_changed']:.2%}", f"{task['time']:.1%}"),
        ]
        for name, title in (("sms", "SMS, without spam"), ("sst2", "SST-2"), ("rte", "RTE"))
        for task in [tasks[name]]
    ]
    header = ["Texts", "Rows", "Rows changed", "Words changed", "Time, over int8 MiniLM's"]
    return markdown(header, rows)


def repair_published():
    tasks = {"SST-2": "sst2", "RTE": "rte"}
    return repair_tables.published(
        {title: read(f"repair-published-{task}")["runs"] for title, task in tasks.items()}
    )


def repair_days():
    return repair_tables.days(*(read(f"repair-days-{task}")["runs"] for task in ("sms", "sst2")))


def repair_speed():
    return repair_tables.speed(read("repair-speed"))


def _study(grid="small"):
    return report.tabulate(read_grid(grid), RESULTS / "study")


def study_of_bert():
    return report.markdown(_study("bert"))


def study():
    return report.markdown(_study())


def filled(page):
    def table(found):
        return f"<!-- {found[1]} -->\n{globals()[found[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", table, page.read_text("utf-8"), flags=re.S)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
    speed_tables.plot(DOCS / "speed.svg", _frozen(), read("loop"))
    report.plot(_study(), DOCS / "study.svg")
