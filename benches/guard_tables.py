"""The manual's tables on hardening, from their runs' records."""

import re
from statistics import fmean

from imkern.runtime.text.disguises import DISGUISES, UNFORESEEN
from imkern.tools.evaluation import certify
from imkern.tools.evaluation.report import starred
from imkern.tools.reports.markdown import table as markdown

_FORESEEN = [kind for kind in DISGUISES if kind not in UNFORESEEN]
_TITLES = {
    certify.KIND: "every typo (certified)",
    "disguises": f"mean of {len(_FORESEEN)} disguises",
}


def _mean(runs, line, model, part="scores"):
    """Over the rows of the seeds that have it. `model` is 0 for the original."""
    if line == "disguises":
        return fmean(_mean(runs, kind, model) for kind in _FORESEEN)
    seeds = [run[part][line] for run in runs if line in run[part]]
    return 100 * fmean([seed["values"][model] for seed in seeds], [seed["rows"] for seed in seeds])


def _lines(runs, part="scores"):
    """The foreseen disguises are one line, which has their mean."""
    return ["disguises" if line in _FORESEEN else line for line in runs[0].get(part) or ()]


def before_and_after(tasks):
    """`tasks` has each one's runs."""
    rows = []
    for part, prefix in ("scores", ""), ("false_positives", "false positives: "):
        for line in dict.fromkeys(line for runs in tasks.values() for line in _lines(runs, part)):
            title = prefix + (_TITLES.get(line) or starred(line))
            scores = [
                f"{_mean(runs, line, model, part):.1f}" if line in _lines(runs, part) else ""
                for runs in tasks.values()
                for model in (0, 1)
            ]
            rows.append([title[0].upper() + title[1:], *scores])
    return markdown(["", *(f"{task}{when}" for task in tasks for when in ("", ", hardened"))], rows)


def single_edits(runs):
    """Each seed's hardened model at the default cost, and at a higher one if it has that."""

    def line(seed, model):
        share = re.search(r"\d+%(?= of training)", " ".join(model["notices"]))
        before, after = (_mean([model], "clean", which) for which in (0, -1))
        edits = (_mean([model], name, -1, "edits") for name in model["edits"])
        scores = (f"{s:.1f}" for s in (*edits, _mean([model], "worst word deleted", -1)))
        settings = str(seed), f"{model['max_cost']:g}", share[0] if share else "100%"
        return [*settings, f"{before:.1f} → {after:.1f}", *scores]

    seeds = [*enumerate(runs, 1)]
    seeds += [(seed, run["costlier"]) for seed, run in seeds if "costlier" in run]
    settings = "Seed", "Cost allowed", "Share of training"
    scores = "Clean", "Worst single edit", "In any word", "Worst word deleted"
    return markdown([*settings, *scores], [line(*each) for each in seeds])


def summary(tasks, lines):
    def cell(runs, line):
        if line not in _lines(runs):
            return ""
        return " → ".join(f"{_mean(runs, line, model):.0f}" for model in (0, 1))

    rows = [[name, *(cell(runs, line) for line in lines)] for name, runs in tasks.items()]
    return markdown(["", *map(str.capitalize, lines)], rows)
