"""The manual's tables on hardening, from their runs' records."""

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
    """The hardened model at the default cost, and at a higher one."""

    def line(models):
        clean, deleted = (_mean(models, name, -1) for name in ("clean", "worst word deleted"))
        edits = (_mean(models, name, -1, "edits") for name in models[0]["edits"])
        return [f"{models[0]['max_cost']:g}", *(f"{s:.1f}" for s in (clean, *edits, deleted))]

    titles = "`--max-cost`", "Clean", "Worst single edit", "In any word", "Worst word deleted"
    return markdown(
        titles, [line(runs), line([run["costlier"] for run in runs if "costlier" in run])]
    )


def summary(tasks, lines):
    def cell(runs, line):
        if line not in _lines(runs):
            return ""
        return " → ".join(f"{_mean(runs, line, model):.0f}" for model in (0, 1))

    rows = [[name, *(cell(runs, line) for line in lines)] for name, runs in tasks.items()]
    return markdown(["", *map(str.capitalize, lines)], rows)
