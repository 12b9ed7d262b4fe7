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
    """Over the rows of all seeds. `model` is 0 for the original, and 1 for the hardened one."""
    if line == "disguises":
        return fmean(_mean(runs, kind, model) for kind in _FORESEEN)
    seeds = [run[part][line] for run in runs]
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


def summary(tasks, lines):
    def cell(runs, line):
        if line not in _lines(runs):
            return ""
        return " → ".join(f"{_mean(runs, line, model):.0f}" for model in (0, 1))

    rows = [[name, *(cell(runs, line) for line in lines)] for name, runs in tasks.items()]
    return markdown(["", *map(str.capitalize, lines)], rows)
