"""A repair's report as a document."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from imkern.runtime.certificates.certificate import text_of
from imkern.runtime.display import counted
from imkern.tools.reports import html
from imkern.tools.reports.document import (
    QUOTES_ROWS,
    Block,
    Document,
    Figure,
    Items,
    Section,
    Table,
)
from imkern.tools.warp.reports import findings, layers, plot
from imkern.tools.warp.reports.record import Record, covers, holding, of_role

PAGE, _PLOT = "report.html", "gaps.png"
_WIDTH = 400  # characters of each part of a row's text
_FLIPS = 5  # that the terminal shows of a refused repair, which gets no page
_ADVICE = {
    "failed": "Check the labels of the rows below, or try another layer, a smaller margin or a "
    "partial repair.",
    "refused": "--allow-partial leaves out the rows that cost most.",
}


def _shown(parts: Sequence[str]) -> str:
    return " | ".join(part if len(part) <= _WIDTH else f"{part[:_WIDTH]}…" for part in parts)


def _facts(report: Record) -> Table:
    facts = {
        "Model": report["model"] or "one that was built in memory",
        "Head": report.get("head"),
        "Saved as": f"{report['dtype']}, for texts of up to {report['max_length']} tokens",
        "Date": report.get("date"),
        "Fingerprint of the weights": report.get("fingerprint"),
    }
    return Table((), [(name, value) for name, value in facts.items() if value])


def _notices(report: Record) -> list[str]:
    found = [*report["notices"]]
    if report["truncated"]:
        found.append(f"Texts truncated to {report['max_length']} tokens: {report['truncated']}.")
    if raised := report["preprocessing"]:
        found.append(
            f"Preprocessing took the sensitivity from {raised['before']:.3g} to "
            f"{raised['after']:.3g}, in {counted(raised['steps'], 'steps')}."
        )
    return found


def _guaranteed(report: Record) -> list[str]:
    options, unit = report["options"], report.get("unit", "rows")
    claims = {
        "repair": f"to repair: right, by a gap in logits of at least {options['margin']:g}.",
        "remain": f"to keep: a gap of at least {options['remain_margin']:g}, or no worse "
        f"for the {len(findings.began_below_margin(report)):,} that began below that.",
        "inherited": "of earlier repairs: still above the margin.",
    }
    held = {role: holding(report, role) for role in claims}
    found = [f"{counted(len(held[role]), unit)} {claims[role]}" for role in claims if held[role]]
    return found + findings.wider_guarantees(report)


def _not_guaranteed(report: Record) -> list[str]:
    other = "a text with two changes" if covers(report) else "a typo"
    named = "other than those above" if report.get("precisions") else "such as int8"
    return [
        f"Any other text. A paraphrase of a repaired row, or {other}, can still fail.",
        "That other predictions stay as they were.",
        f"The model after more training, or in a precision {named}.",
        "That the files are genuine. Nothing is signed: “imkern verify” detects only accidents.",
    ]


def _effects(effects: Record | None, has_page: bool) -> list[Section]:
    source = findings.effects_source(effects)
    if not (effects and effects["rows"]):
        return [Section("Side effects", [source])]
    flips = [
        [row["where"], _shown(row["text"]), row["label"], row["before"], row["after"]]
        for row in sorted(effects["flipped"], key=lambda row: row["before"] != row["label"])
    ]
    flipped = Table(["row", "text", "label", "before", "after"], flips, range(_FLIPS, len(flips)))
    test = (
        f"{effects['broken']} became wrong and {effects['fixed']} became right "
        f"(McNemar's p = {effects['p']:.2g}). Intervals are Wilson's, at 95%."
    )
    return [
        Section("Side effects", [source, findings.accuracies(effects), test]),
        Section(f"Predictions that flipped ({len(flips):,})", [flipped], detail=has_page),
    ]


def _to_repair(report: Record) -> Section:
    rows = []
    for row in sorted(of_role(report, "repair"), key=lambda row: row["gap_before"]):
        gaps = f"{row['gap_before']:.2f}", f"{row['gap_after']:.2f}"
        rows.append([row["where"], _shown(text_of(row)), row["label"], *gaps])
    table = Table(["row", "text", "label", "gap before", "gap after"], rows)
    return Section(f"To repair ({len(rows):,})", [table], detail=True)


def document(report: Record, folder: Path = Path()) -> Document:
    """`folder` has the plot, which only a page needs."""
    status, rounds = report["status"], counted(report["rounds"], "rounds")
    title = (
        f"{findings.VERDICTS[status]}. Layer {report['options']['layer']}, after {rounds}, in "
        f"{report['dtype']}."
    )
    written = status not in _ADVICE
    advice = [] if written else [f"The model is as it was. {_ADVICE[status]}"]
    guarantees = [
        Section("What is guaranteed", [Items(_guaranteed(report))]),
        Section("What is not", [Items(_not_guaranteed(report))], detail=True),
    ]
    gaps: list[Block] = [
        "A gap is the right answer's logit less the largest other. Above 0 it wins.",
        Figure("Gaps before and after", partial(shutil.copy, folder / _PLOT)),
    ]
    weak = "Remain rows that began below their margin, and must only not get worse"
    sections = [
        Section("", [*findings.headline(report), *advice]),
        Section("", [_facts(report)], detail=True),
        *(guarantees if written else []),
        *layers.why(report),
        Section("Unmet", [Items(findings.unmet(report))]),
        Section("Notices", [Items(_notices(report))]),
        *([] if status == "failed" else _effects(report["side_effects"], written)),
        Section("Margins", [findings.margins(report), findings.radius_note(report)]),
        Section("", gaps, detail=True),
        Section(weak, [Items(findings.began_below_margin(report), brief=3)]),
        _to_repair(report),
        QUOTES_ROWS,
    ]
    return Document(title, sections, good=status == "repaired")


def write_page(report: Record, folder: Path) -> None:
    plot.plot_gaps(report, folder / _PLOT)
    html.write(document(report, folder), folder / PAGE)
