"""The manual's figures on repairs, from their records."""

from statistics import fmean

from imkern.tools.bench.records import duration
from imkern.tools.reports.markdown import table as markdown

_METHODS = {
    "before": "No repair",
    "published": "WARP as published",
    "head": "imkern, in the head",
    "auto": "imkern, with --layer auto",
    "fine-tuning": "Fine-tuning",
    "LoRA": "LoRA",
}
_WAYS = {
    "default": "Training rows",
    "no anchors": "Training rows, without anchors",
    "unseen": "Training rows and unseen rows",
}


def _counted(runs, score):
    """The rows that were right in all runs together, and all their rows."""
    return [sum(counts) for counts in zip(*(run[score] for run in runs), strict=True)]


def _published_cells(runs, method):
    """Of the rates that the first half tried, only the one that the second half took counts."""
    own = [run for run in runs if run["method"] == method]
    (rate,) = (run.get("rate") for run in own if run["half"] == 1)
    halves = [run for run in own if run.get("rate") == rate]
    held, remain, clean, attacks = (
        _counted(halves, score) for score in ("held", "remain", "clean", "attacks")
    )
    return [
        _METHODS[method] + (f", at {rate:.0e}".replace("e-0", "e-") if rate else ""),
        f"{held[0]} of {held[1]}",
        remain[1] - remain[0],
        *(f"{100 * right / rows:.1f}" for right, rows in (clean, attacks)),
        "" if method == "before" else f"{fmean(run['seconds'] for run in halves):.0f} s",
    ]


def published(tasks):
    rows = [
        [task, *_published_cells(runs, method)]
        for task, runs in tasks.items()
        for method in _METHODS
    ]
    scores = "Mistakes held", "Remain rows lost", "Clean accuracy", "Held-out attacks"
    return markdown(["Task", "Method", *scores, "CPU time"], rows)


def _changes(runs, score):
    points = [100 * (run["after"][score] - run["before"][score]) for run in runs]
    each = ", ".join(f"{own:+.1f}" for own in points)
    return f"{fmean(points):+.2f} ({each})" if points else ""


def _days_cells(sms, sst2):
    made, tried = (sum(run[count] for run in sms + sst2) for count in ("repaired", "repairs"))
    scores = (sms, "false_positives"), (sms, "recall"), (sst2, "accuracy")
    return [*(_changes(*score) for score in scores), f"{made} of {tried}"]


def days(sms, sst2):
    rows = [
        [title, *_days_cells(*([run for run in own if run["way"] == way] for own in (sms, sst2)))]
        for way, title in _WAYS.items()
    ]
    scores = "SMS, false positives", "SMS, recall", "SST-2, accuracy"
    return markdown(["Remain rows", *scores, "Repairs made"], rows)


def speed(record):
    lines = [
        f"- {model}: ranking all layers takes {found['ranking']['units']:.1f} units, and a repair "
        f"in layer 6 takes {found['repair']['units']:.1f}. Jacobians are "
        f"{found['jacobians']['vmap_s'] / found['jacobians']['imkern_s']:.1f} times as fast as "
        "by `vmap`."
        for model, found in record["models"].items()
    ]
    ours, theirs = record["qp"]["imkern"], record["qp"]["OSQP"]
    lines.append(
        f"- A QP with {ours['active']:,} active constraints takes {duration(ours['seconds'])}, "
        f"and {duration(theirs['seconds'])} in OSQP."
    )
    return "\n".join(lines)
