"""Puts the results into the manual's tables and plots: python -m benches.pages

A table stands between <!-- name --> and <!-- end -->, where `name` is a function here.
"""

import json
import re
import statistics
from itertools import product
from pathlib import Path

from benches import guard_tables
from imkern.tools import plots
from imkern.tools.evaluation.report import score
from imkern.tools.reports.markdown import table as markdown
from imkern.tools.statistics import mean_interval
from imkern.tools.study import report
from imkern.tools.study.grid import read_grid

ROOT = Path(__file__).resolve().parents[1]
RESULTS, DOCS = ROOT / "benches" / "results", ROOT / "docs"
PAGES = ROOT / "README.md", DOCS / "benchmarks.md", RESULTS / "study" / "tables.md"
RUNTIMES = ("onnxruntime", "OpenVINO", "CTranslate2", "torch.compile")
PRECISIONS = ("fp32", "bf16", "int8")
MODELS = {"BERT-base": "", "MiniLM": "-minilm", "MPNet": "-mpnet", "DeBERTa": "-deberta"}
TABULATED = "1x16", "1x128", "8x128", "32xsst2"  # the plot has every batch
ZEN3, ZEN5 = "amd-epyc-zen3", "amd-epyc-zen5"


def read(name, machine=ZEN5):
    return json.loads((RESULTS / machine / f"{name}.json").read_text())


def seconds(case, name="imkern"):
    return case["contenders"][name]["median_s"]


def duration(value):
    return f"{value:.3g} s" if value >= 1 else f"{1e3 * value:.3g} ms"


def ahead(case, name):
    return f"{seconds(case, name) / seconds(case):.2f}×"


def shape(name):
    return name.replace("x", " × ").replace("sst2", "SST-2").replace("rte", "RTE")


def _frozen(precision, model="BERT-base"):
    return read(f"frozen-{precision}{MODELS[model]}")["cases"]


def _best(case, runtime):
    """A runtime's time in its faster set-up."""
    return min(
        (seconds(case, n) for n in case["contenders"] if n.startswith(runtime)), default=None
    )


def _fastest_rival(case):
    return min(filter(None, (_best(case, name) for name in RUNTIMES)))


def serving():
    rows = []
    for precision in PRECISIONS:
        for case in (case for case in _frozen(precision) if case["name"] in TABULATED):
            times = (_best(case, runtime) for runtime in RUNTIMES)
            ratios = (f"{time / seconds(case):.2f}×" if time else "" for time in times)
            ours, recipe = (duration(seconds(case, name)) for name in ("imkern", "imkern, recipe"))
            rows.append([precision, shape(case["name"]), ours, *ratios, recipe])
    return markdown(["Precision", "Batch", "imkern", *RUNTIMES, "The recipe"], rows)


def _error(cases, runtime):
    """The mean over the batches, in the runtime's more accurate set-up."""
    names = [name for name in cases[0]["difference"] if name.startswith(runtime)]
    return min(
        (statistics.fmean(case["difference"][n] for case in cases) for n in names), default=None
    )


def errors():
    rows = []
    for model, precision in product(MODELS, PRECISIONS[1:]):
        found = (_error(_frozen(precision, model=model), name) for name in ("imkern", *RUNTIMES))
        rows.append([model, precision, *(f"{error:.1%}" if error else "" for error in found)])
    return markdown(["Model", "Precision", "imkern", *RUNTIMES], rows)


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
        [case["model"], bits, f"{100 * found['accuracy']:.1f}", found["changed"]]
        for case in read("precision")["cases"]
        for bits, found in case["results"].items()
    ]
    return markdown(["Model", "Products", "Accuracy", "Predictions changed"], rows)


def floor():
    rows, found = {}, read("floor")["cases"]
    for case in found:
        rows.setdefault(case["work"], [case["work"]]).append(ahead(case, "eager"))
    return markdown(["", *dict.fromkeys(shape(case["name"]) for case in found)], [*rows.values()])


def bf16_training():
    rows = []
    for run in read("bf16-training")["cases"]:
        accuracy = score(run["accuracy"], run["interval"]).strip()
        rows.append([run["precision"], duration(run["seconds"]), accuracy])
    return markdown(["Products", "Time", "Accuracy on dev"], rows)


def _hardenings(name):
    paths = sorted((RESULTS / ZEN5).glob(f"hardening-{name}-[0-9].json"))
    return [read(path.stem) for path in paths]


def hardening():
    return guard_tables.before_and_after({"Spam": _hardenings("sms"), "SST-2": _hardenings("sst2")})


def headline():
    models = {"SST-2 accuracy": _hardenings("sst2"), "Spam recall": _hardenings("sms")}
    lines = "clean", "disguises", "typos", "any character", "unseen synonyms", "filler around"
    return guard_tables.summary(models, lines)


def spelling():
    tasks = json.loads((RESULTS / "spelling.json").read_text())["tasks"]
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


def _repair_runs():
    tasks = {"SMS": "sms", "SST-2": "sst2", "Banking77": "banking77"}
    return {title: read(f"repair-days-{name}")["runs"] for title, name in tasks.items()}


def repair_days():
    unseen = {"SMS, with unseen remain rows": read("repair-unseen-sms")["runs"]}
    return guard_tables.days(_repair_runs() | unseen)


def repairs():
    rows = [
        [
            case["name"],
            *(f"{case[count]:,}" for count in ("repair", "remain", "texts")),
            *(duration(case["repair_s"]), f"{case['repair_s'] / case['forward_s']:.2f}"),
            f"{case['peak_bytes'] / 1e9:.1f} GB",
            " → ".join(f"{100 * x:.1f}" for x in case["accuracy"] if x),
        ]
        for case in read("repair-large", ZEN3)["cases"]
    ]
    header = ["Case", "To repair", "To keep", "Different texts", "Time", "In forward passes"]
    return markdown([*header, "Memory", "SST-2 dev"], rows)


def repair_effects():
    rows = []
    for model in ("DistilBERT", "MiniLM"):
        runs = read(f"repair-effects-{model.lower()}", ZEN3)["runs"]
        before = {run["seed"]: run for run in runs if run["method"] == "before"}
        for method in dict.fromkeys(run["method"] for run in runs):
            same = [run for run in runs if run["method"] == method]
            rows.append([model, method, len(same)])
            for part in ("dev", "held_out"):
                if method == "before":
                    rows[-1].append(f"{100 * statistics.fmean(run[part] for run in same):.1f}")
                    continue
                mean, half = mean_interval([r[part] - before[r["seed"]][part] for r in same])
                rows[-1].append(f"{100 * mean:+.1f} ± {100 * half:.1f}")
            unmet = [run["unmet"] for run in same]
            worst = "stalled" if None in unmet else max(unmet)
            rows[-1].append("" if method == "before" else worst)
    return markdown(
        ["Model", "Method", "Splits", "SST-2 dev", "Held-out AdvGLUE", "Most rows unmet"], rows
    )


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


def plot_speed(path):
    """A bar that ends below the line is a case that we lose."""
    with plots.figure(path, len(MODELS), height=2.2) as panels:
        for axes, model in zip(panels, MODELS, strict=True):
            for i, precision in enumerate(PRECISIONS):
                found = _frozen(precision, model=model)
                speeds = [_fastest_rival(case) / seconds(case) for case in found]
                ours = _error(found, "imkern")
                theirs = min(filter(None, (_error(found, name) for name in RUNTIMES)))
                apart = f": error {ours:.1%}, the best rival's {theirs:.1%}" * (precision != "fp32")
                places = [j + 0.27 * (i - 1) for j in range(len(found))]
                bars = axes.bar(places, speeds, 0.25, label=precision + apart)
                axes.bar_label(bars, fmt="%.2f", fontsize=6)
            axes.axhline(1, color="0.3", linewidth=0.8)
            axes.set_xticks(range(len(found)), [shape(case["name"]) for case in found])
            axes.set(ylabel="Speed over the fastest rival", title=f"{model}, two CPU cores")
            axes.margins(y=0.35)
            axes.legend(ncols=3, fontsize=6, loc="upper left")


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
    plot_speed(DOCS / "speed.svg")
    report.plot(_study(), DOCS / "study.svg")
