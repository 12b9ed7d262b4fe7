"""What a report says, as plain sentences and tables."""

import statistics
from collections.abc import Callable, Sequence

from imkern.runtime import display
from imkern.runtime.certificates.certificate import text_of
from imkern.tools.reports.document import Table
from imkern.tools.statistics import wilson
from imkern.tools.warp.certify.cost import wrong
from imkern.tools.warp.groups import ROLES
from imkern.tools.warp.reports.record import Record, covers, holding, of_role

Pick = Callable[[list[float]], float]  # such as the least or the median
VERDICTS = {
    "repaired": "Repaired: every margin holds",
    "partial": "Repaired in part: the unmet rows are not certified",
    "failed": "Not repaired: the solve stalled",
    "refused": "Not repaired: it would cost too much on other rows",
}
_CLASSES = 6  # that the first lines name
_SHRUNK = 0.5  # a median radius that falls below this share of what it was gets a notice


def _change(before: float, after: float, style: str = ".3g") -> str:
    return f"{before:{style}} -> {after:{style}}"


def _named(row: Record) -> str:
    return f"{row['where']} ({display.quoted(text_of(row))})"


def _before_and_after(rows: Sequence[Record], kind: str, pick: Pick) -> list[float]:
    """It is empty if no row has that measure."""
    rows = [row for row in rows if row[f"{kind}_after"] is not None]
    return [pick([row[f"{kind}_{when}"] for row in rows]) for when in ("before", "after") if rows]


def wrong_rows(scores: Record, since: str = "before") -> str:
    return f"{wrong(scores, since):,} -> {wrong(scores, 'after'):,} of {scores['rows']:,}"


def _by_class(effects: Record, since: str) -> str:
    """Those that lost most come first."""
    classes = sorted(
        effects["classes"], key=lambda scores: wrong(scores, since) - wrong(scores, "after")
    )
    if len(classes) > _CLASSES:
        moved = [scores for scores in classes if wrong(scores, since) != wrong(scores, "after")]
        classes = [effects | {"label": "all classes"}, *moved]
    named = [f"{scores['label']}, {wrong_rows(scores, since)}" for scores in classes]
    return display.some(named, _CLASSES)


def headline(report: Record) -> list[str]:
    """What was fixed, and what that cost each class."""
    status, unit, found = report["status"], report.get("unit", "rows"), []
    effects, cost = report["side_effects"], report.get("cost") or {}
    if status in ("repaired", "partial"):
        rows, held = of_role(report, "repair"), holding(report, "repair")
        found.append(
            f"Of {display.counted(len(rows), unit)} to repair, {len(held):,} now hold. Of those, "
            f"{sum(row['gap_before'] <= 0 for row in held):,} were wrong before."
            if rows
            else f"There were no new {unit} to repair. The earlier ones are certified again."
        )
        found += _relaxed(report) if report.get("relaxed") else []
    if status == "failed":
        return found
    if not (effects and effects["rows"]):
        return [*found, f"Its cost on other {unit} is unknown, since none were left to measure on."]
    where = "in the holdout" if effects["source"] == "holdout" else "in a trial on the remain rows"
    found.append(f"Wrong {unit} {where}, before and after: {_by_class(effects, 'before')}.")
    if "accuracy_first" in effects:
        found.append(f"The same, from the model before any repair: {_by_class(effects, 'first')}.")
    return found + _limit(report, cost) if cost else found


def _limit(report: Record, cost: Record) -> list[str]:
    found, limit = [], f"the limit of {display.counted(cost['limit'], 'points')}"
    if cost["over"]:
        found.append(
            f"The loss is over {limit} for: {display.some(cost['over'])}. --max-cost raises it."
        )
        if cost["costliest"]:
            found.append(
                f"These rows cost most, so check their labels: {display.some(cost['costliest'])}."
            )
    elif cost["over_since_first"]:
        classes = display.some(cost["over_since_first"])
        found.append(f"All repairs together are over {limit} for: {classes}. Consider retraining.")
    if cost["left_out"]:
        found.append(
            f"These rows were left out to stay within {limit}, so check their labels: "
            f"{display.some(cost['left_out'])}. They were chosen by the figures above, which "
            "therefore flatter the repair a little."
        )
    return found


def _relaxed(report: Record) -> list[str]:
    rows = (row for row in report["rows"] if row["status"] == "holds" and row["floor"] is not None)
    lower = sum(row["gap_after"] < min(row["floor"], row["gap_before"]) for row in rows)
    sentence = (
        f"The rows could not be repaired while every other kept {report['kept_share']:.0%} of its "
        f"gap, so that was relaxed for {display.counted(lower, report['unit'])}."
    )
    return [sentence] if lower else []


def margins(report: Record) -> Table:
    def cell(rows: Sequence[Record], kind: str, pick: Pick) -> str:
        pair = _before_and_after(rows, kind, pick)
        return _change(pair[0], pair[1]) if pair else "none"

    lines = []
    for role in ROLES:
        if rows := of_role(report, role):
            measures = cell(rows, "gap", min), cell(rows, "radius", statistics.median)
            lines.append([role, len(rows), len(holding(report, role)), *measures])
    if found := covers(report):
        held = sum(cover["variants"] for cover in found if cover["status"] == "holds")
        count = sum(cover["variants"] for cover in found)
        lines.append(["variants", count, held, cell(found, "gap", min), "none"])
    header = [report.get("unit", "rows"), "count", "margin holds", "least gap", "median radius"]
    return Table(header, lines)


def shrunk_radii(rows: Sequence[Record]) -> list[str]:
    """A notice for each kind of guarded row whose median radius fell sharply."""
    found = []
    for role in ROLES[1:]:
        pair = _before_and_after(of_role({"rows": rows}, role), "radius", statistics.median)
        if pair and pair[1] < _SHRUNK * pair[0]:
            found.append(
                f"The median radius of the {role} rows fell from {pair[0]:.3g} to {pair[1]:.3g}, "
                "so a much smaller change of the head's input may now flip them. Fewer rows to "
                "repair, a smaller margin or another layer may shrink it less."
            )
    return found


def unmet(report: Record) -> list[str]:
    def line(name: str, row: Record) -> str:
        reached = f"{row['gap_after']:.3g}" + "".join(
            f", and {row[key]:.3g} in {precision}"
            for precision in report.get("precisions", ())
            if (key := f"gap_{precision}") in row
        )
        against = (
            f". It pulls against {display.some(row['opposed_by'], 3)}" if row["opposed_by"] else ""
        )
        cushion = f"with a cushion of {report['cushion']:.2g}"
        return f"{name} reached {reached}, and needs {row['margin']:.3g} {cushion}{against}"

    return [
        *(line(_named(row), row) for row in report["rows"] if row["status"] == "unmet"),
        *(
            line(f"The variant {cover['worst']}", cover)
            for cover in covers(report)
            if cover["status"] == "unmet"
        ),
    ]


def began_below_margin(report: Record) -> list[str]:
    return [
        f"{_named(row)}: {_change(row['gap_before'], row['gap_after'])}"
        for row in of_role(report, "remain")
        if row["gap_before"] < report["options"]["remain_margin"]
    ]


def wider_guarantees(report: Record) -> list[str]:
    """Those over variants and precisions."""
    found = []
    if held := [cover for cover in covers(report) if cover["status"] == "holds"]:
        kinds = sorted({kind.removesuffix("s") for cover in held for kind in cover["kinds"]})
        count, wrong = (sum(cover[name] for cover in held) for name in ("variants", "wrong_before"))
        found.append(
            f"All {count:,} variants that are one {' or one '.join(kinds[::-1])} away from the "
            f"{display.counted(len(held), 'covered ' + report['unit'])} have the margin too. "
            f"Wrong before: {wrong:,}."
        )
        if excepted := sum(len(cover["exceptions"]) for cover in held):
            found.append(f"Variants that a newer label overrode, and are left out: {excepted:,}.")
    return found + [
        f"The margins also hold in the frozen encoder in {name}, as checked with {instructions}."
        for name, instructions in report.get("precisions", {}).items()
    ]


def radius_note(report: Record) -> str:
    if not report["radius_around"]:
        return (
            "This head has no certified radius: it is not a Linear, or two around tanh, ReLU or "
            "GELU."
        )
    return (
        f"A radius is an L2 ball around the input of {report['radius_around']}. "
        "It says nothing directly about changed words."
    )


def effects_source(effects: Record | None) -> str:
    """On which rows side effects were measured, or why they were not."""
    if effects is None:
        return "They were not measured. Give holdout rows, or twenty or more remain rows."
    source = "They were measured on the holdout rows."
    if effects["source"] == "remain":
        source = (
            "They were estimated by a trial repair without a fifth of the remain rows. If the "
            "model was trained on those, this flatters it: prefer holdout rows."
        )
    if effects["left_out"]:
        source += f" Rows that the repair saw, and are left out: {effects['left_out']:,}."
    return source


def accuracies(effects: Record) -> Table:
    """With Wilson's 95% intervals. Of many classes, those that moved most come first."""

    def accuracy(scores: Record, when: str) -> str:
        share, rows = scores[f"accuracy_{when}"], scores["rows"]
        low, high = wilson(round(share * rows), rows)
        return f"{share:.1%} ({100 * low:.1f} to {100 * high:.1f})"

    def moved(scores: Record) -> int:
        return abs(wrong(scores, "after") - wrong(scores, "before"))

    if len(classes := effects["classes"]) > _CLASSES:
        classes = sorted(classes, key=moved, reverse=True)
    lines = [
        [
            scores.get("label", "all"),
            scores["rows"],
            accuracy(scores, "before"),
            accuracy(scores, "after"),
            _change(scores["confidence_before"], scores["confidence_after"], ".3f"),
        ]
        for scores in (effects, *classes)
    ]
    header = ["class", "count", "accuracy before", "accuracy after", "confidence in the label"]
    return Table(header, lines, detail=range(1 + _CLASSES, len(lines)))
