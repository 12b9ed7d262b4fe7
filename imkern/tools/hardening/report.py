"""A hardening's record as a document."""

from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from imkern.tools.evaluation import certify, filler
from imkern.tools.evaluation.attack import BUT_FILLER, CHARACTERS, WORST
from imkern.tools.evaluation.report import (
    STAR_NOTE,
    attack_notes,
    examples_section,
    plot_scores,
    score,
    starred,
)
from imkern.tools.hardening.judge import DECIDING, EQUAL, baseline, lost
from imkern.tools.reports import html
from imkern.tools.reports.document import QUOTES_ROWS, Document, Figure, Items, Section, Table

FILE, PAGE = "hardening.json", "hardening.html"
_HEADLINE = "typos", CHARACTERS, "dotted letters", "clean"
_MAIN = *_HEADLINE, EQUAL, "synonyms", filler.AROUND, BUT_FILLER, WORST, certify.KIND
Record = dict[str, Any]


def upgraded(report: Record) -> Record:
    """A report of format 1 has its final scores in its stages, with no interval for a change."""
    if "scores" in report:
        return report
    kept = [stage for stage in report["stages"] if stage["kept"]]
    scores = {
        line: {
            "rows": original["rows"],
            "values": [stage["accuracy"][line]["value"] for stage in (kept[0], kept[-1])],
            "intervals": [stage["accuracy"][line]["interval"] for stage in (kept[0], kept[-1])],
            "change": None,
        }
        for line, original in kept[0]["accuracy"].items()
    }
    notices = [*report["notices"], "An earlier release scored the rows that chose the stages."]
    unknown: Record = {"false_positives": {}, "spelling": None, "flag": None}
    found = {"examples": kept[-1]["examples"], "scores": scores, "notices": notices}
    return report | unknown | found


def _name(line: str) -> str:
    return "certified: every typo" if line == certify.KIND else starred(line)


def _rise(scores: Record) -> str:
    (before, after), change = scores["values"], scores["change"]
    interval = f" ({100 * change[0]:+.1f} to {100 * change[1]:+.1f})" if change else ""
    return f"{100 * (after - before):+.1f}{interval}"


def _fell(scores: Record) -> bool:
    """Whether it fell by more than chance explains."""
    return bool(scores["change"]) and scores["change"][1] < 0


def _measure(report: Record) -> str:
    return f"recall of {report['flag']['label']}" if report["flag"] else "accuracy"


def verdict(report: Record) -> tuple[str, bool]:
    """The report's headline, and whether it is good news. A gain that may be chance is none."""
    scores = report["scores"]
    if report["repair"] == "refused":
        return "Repairing the rows that must hold would cost too much", False
    if report["repair"] not in (None, "repaired"):
        return "The rows that must hold could not be repaired", False
    if not any(stage["kept"] for stage in report["stages"][1:]):
        return "No stage helped within its cost, so the model is as it was", False
    lines = [line for line in _HEADLINE if line in scores]
    rises = ", ".join(f"{line} {_rise(scores[line])}" for line in lines)
    changes = [scores[line]["change"] for line in lines]
    if any(_fell(scores[line]) for line in lines[:-1]):  # the last is clean, which may cost
        return f"Weaker under some attacks, in points of {_measure(report)}: {rises}", False
    if any(not change or change[0] > 0 for change in changes):
        return f"Hardened, in points of {_measure(report)}: {rises}", True
    return f"These rows are too few to show a gain, in points of {_measure(report)}: {rises}", False


def _outcome(stage: Record, report: Record) -> str:
    if stage is report["stages"][0]:
        return ""
    if stage["kept"]:
        return "kept"
    cost = lost(baseline(report["stages"]), stage["accuracy"]["clean"]["value"])
    if stage.get("weaker"):
        return "dropped: weaker under the search"
    return "dropped: no gain" if stage["gain"] <= 0 else f"dropped: cost {cost:.1f}"


def _stages(report: Record) -> Table:
    lines = [line for line in report["stages"][0]["accuracy"] if line in ("clean", *DECIDING)]
    rows = [
        [
            *(stage["name"], _outcome(stage, report)),
            *(f"{100 * stage['accuracy'][line]['value']:.1f}" for line in lines),
            *(f"{1e3 * stage[key]:.1f}" for key in ("batched_s", "alone_s")),
        ]
        for stage in report["stages"]
    ]
    return Table(["stage", "", *lines, "ms a row, batched", "ms alone"], rows)


def _compared(measure: str, scores: Record, detail: Container[int] = ()) -> Table:
    rows = [
        [
            *(_name(line), pair["rows"]),
            *(shown.strip() for shown in map(score, pair["values"], pair["intervals"])),
            _rise(pair),
        ]
        for line, pair in scores.items()
    ]
    return Table([measure, "rows", "original", "hardened", "change"], rows, detail)


def _scores(report: Record) -> Table:
    """A line that fell is never detail."""
    lines = enumerate(report["scores"].items())
    detail = [index for index, (line, pair) in lines if line not in _MAIN and not _fell(pair)]
    return _compared(_measure(report), report["scores"], detail)


def _findings(report: Record) -> Iterator[str]:
    first, *stages = report["stages"]
    if stages:
        outcomes = (f"{stage['name']} ({_outcome(stage, report)})" for stage in stages)
        yield f"Stages: {', '.join(outcomes)}."
    for stage in stages:
        if stage.get("unclear"):
            yield (
                f"The stage “{stage['name']}” gained {stage['gain']:+.1f} points on "
                f"{stage['attacked']:,} attacked rows, which may be chance."
            )
        if stage["name"] == "IM connections":
            yield (
                f"Beside the best model without them, IM connections added {stage['gain']:+.1f} "
                f"points under attack and {0.0 - stage['cost']:+.1f} on clean text. A text takes "
                f"{stage['alone_s'] / first['alone_s']:.1f} times as long."
            )
    if spelling := report["spelling"]:
        yield (
            f"Spelling changes {spelling['rows_changed']:.1%} of the clean rows, and "
            f"{spelling['words_changed']:.2%} of their words. The full report lists candidates for "
            "--keep."
        )
    if not report["labelled"]:
        yield "The rows have no labels, so accuracy is agreement with the original model."


def _method(report: Record) -> Iterator[str]:
    yield f"No stage learnt from the rows that are scored. {STAR_NOTE}"
    if flag := report["flag"]:
        yield (
            f"The thresholds are for {100 * flag['false_positives']:g}% of false positives, and "
            f"were chosen on other rows. The original's is {flag['thresholds'][0]:.6g}. The "
            f"hardened model stores {flag['thresholds'][1]:.6g}, and reads a text in windows of "
            f"{flag['window']} tokens. The line “{EQUAL}” sets both thresholds on the scored rows."
        )
    yield (
        "A stage is attacked on more rows until its gain is clear or they are spent, and the table "
        "has the first round. It is kept if it gains, and leaves the clean score at "
        f"most {report['max_cost']:g} below the original's. Windows are always kept. A repair is "
        "judged by its cost to each class, as imkern repair judges it."
    )
    yield from attack_notes(report["attack"])


def _facts(report: Record) -> Table:
    facts = {
        "Model": report["model"] or "one that was built in memory",
        "Texts to learn from": f"{report['rows']:,}",
        "Scored in": report["precision"] or "the model's own precision",
        "Date": report["date"],
    }
    if report["repair"] == "repaired":
        facts["Rows that must hold"] = "Repaired. report.html says what is guaranteed."
    return Table((), [*facts.items()])


def _plot(report: Record, path: Path) -> None:
    scores = report["scores"].items()
    series = [
        (name, {_name(line): (pair["values"][i], pair["intervals"][i]) for line, pair in scores})
        for i, name in enumerate(("original", "hardened"))
    ]
    plot_scores(series, path)


def document(report: Record) -> Document:
    title, good = verdict(report)
    flagged = _compared("false positives", report["false_positives"])
    changes = Table(["was", "is", "count"], (report["spelling"] or {}).get("commonest", []))
    candidates = Table(["word", "is read as", "rows"], report.get("candidates", []))
    sections = [
        Section("", [*_findings(report)]),
        Section("", [_facts(report)], detail=True),
        Section("Before and after, in percent, with 95% intervals", [_scores(report)]),
        Section("Honest texts that are flagged", [flagged]),
        Section("Notices", [Items(report["notices"])]),
        Section("", [Figure("The scores before and after", partial(_plot, report))], detail=True),
        Section("The stages, on the rows that chose them", [_stages(report)], detail=True),
        Section("Spelling's commonest changes to clean rows", [changes], detail=True),
        Section("Candidates for --keep, which publishes them", [candidates], detail=True),
        examples_section(report["examples"]),
        Section("How to read this", [Items([*_method(report)])], detail=True),
        QUOTES_ROWS,
    ]
    return Document(title, sections, good)


def write_page(report: Record, folder: Path) -> None:
    html.write(document(report), folder / PAGE)
