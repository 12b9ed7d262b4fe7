"""A repair's report, in words and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from imkern import plots, text
from imkern.warp.requirements import ROLES

Record = dict[str, Any]
_LISTED = 10  # report.json has them all


def _named(row: Record) -> str:
    return f"{row['where']} ({text.quoted([row['text'], *filter(None, [row['text_pair']])])})"


def _listing(title: str, lines: Sequence[str]) -> list[str]:
    shown = text.some([text.printable(line) for line in lines], _LISTED, "\n  ")
    return [f"{title} ({len(lines)}):\n  {shown}"] if lines else []


def _guarantees(rows: Sequence[Record]) -> str:
    def both(kind: str, pick: Any, among: Sequence[Record]) -> str:
        if among[0][f"{kind}_after"] is None:
            return "none"
        before, after = (
            pick([row[f"{kind}_{when}"] for row in among]) for when in ("before", "after")
        )
        return f"{before:.3g} -> {after:.3g}"

    lines = []
    for role in ROLES:
        if among := [r for r in rows if r["role"] == role and r["status"] != "overridden"]:
            holding = sum(row["status"] == "holds" for row in among)
            measures = both("gap", min, among), both("radius", statistics.median, among)
            lines.append([role, len(among), holding, *measures])
    return text.table(["rows", "count", "margin holds", "least gap", "median radius"], lines)


def _effects(effects: Record | None) -> list[str]:
    if effects is None:
        return ["Side effects were not measured. Give holdout rows, or twenty or more remain rows."]
    source = "Side effects on the holdout rows"
    if effects["source"] == "remain":
        source = (
            "Side effects, estimated by a trial repair without a fifth of the remain rows. If the "
            "model was\ntrained on those, this flatters it: prefer holdout rows"
        )
    if effects["left_out"]:
        source += f", but for {effects['left_out']} that the repair saw"
    if not effects["rows"]:
        return [f"{source}: no row is left."]
    lines = [
        [
            one.get("label", "all"),
            one["rows"],
            f"{one['accuracy_before']:.1%} -> {one['accuracy_after']:.1%}",
            f"{one['confidence_before']:.3f} -> {one['confidence_after']:.3f}",
        ]
        for one in (effects, *effects["classes"])
    ]
    flips = [
        f"{row['where']} ({text.quoted(row['text'])}): {row['before']} -> {row['after']}, "
        f"and its label is {row['label']}"
        for row in effects["flipped"]
    ]
    header = ["class", "rows", "accuracy", "confidence in the label"]
    return [
        f"{source}:\n{text.table(header, lines)}\n"
        f"{effects['broken']} became wrong and {effects['fixed']} became right "
        f"(McNemar's p = {effects['p']:.2g}).",
        *_listing("Predictions that flipped", flips),
    ]


def summary(report: Record) -> str:
    rows, options = report["rows"], report["options"]
    where = f"{options['layer']}, after {report['rounds']} rounds, in {report['dtype']}"
    title = {
        "repaired": f"Repaired: every margin holds. Layer {where}.",
        "partial": f"Repaired in part: the unmet rows below are not certified. Layer {where}.",
        "failed": f"Not repaired: the solve stalled on {where}. The model is as it was.\n"
        "Check the labels of the rows below, or try another layer, a smaller margin or a partial "
        "repair.",
    }[report["status"]]
    unmet = [
        f"{_named(row)} reached {row['gap_after']:.3g}, and needs {row['margin']:.3g} "
        f"with a cushion of {report['cushion']:.2g}"
        + (f". It pulls against {'; '.join(row['opposed_by'])}" if row["opposed_by"] else "")
        for row in rows
        if row["status"] == "unmet"
    ]
    weak = [
        f"{_named(row)}: {row['gap_before']:.3g} -> {row['gap_after']:.3g}"
        for row in rows
        if row["role"] == "remain" and row["status"] != "overridden"
        if row["gap_before"] < options["remain_margin"]
    ]
    notes = [
        "This head has no certified radius: it is not a Linear, or two around tanh, ReLU or GELU."
    ]
    if report["radius_around"]:
        notes = [
            f"A radius is an L2 ball around the input of {report['radius_around']}. "
            "It says nothing directly about changed words."
        ]
    if report["truncated"]:
        notes.append(f"Texts truncated to {report['max_length']} tokens: {report['truncated']}.")
    if raised := report["preprocessing"]:
        notes.append(
            f"Preprocessing took the sensitivity from {raised['before']:.3g} to "
            f"{raised['after']:.3g}, in {raised['steps']} steps."
        )
    return "\n\n".join(
        [
            title,
            _guarantees(rows),
            *_listing("Unmet", unmet),
            *_listing(
                "Remain rows that began below their margin, and must only not get worse", weak
            ),
            *_listing("Notices", report["notices"]),
            *(_effects(report["side_effects"]) if report["status"] != "failed" else []),
            "\n".join(notes),
        ]
    )


def plot_gaps(rows: Sequence[Record], path: Path) -> None:
    with plots.figure(path, height=4.5) as (axes,):
        for role, colour in zip(ROLES, ("tab:red", "tab:blue", "tab:gray"), strict=True):
            if among := [r for r in rows if r["role"] == role and r["status"] != "overridden"]:
                gaps = ([row[f"gap_{when}"] for row in among] for when in ("before", "after"))
                axes.scatter(*gaps, s=10, alpha=0.6, color=colour, label=f"{role} ({len(among)})")
                axes.axhline(max(row["margin"] for row in among), color=colour, lw=0.8, ls="--")
        axes.axline((0, 0), slope=1, color="black", lw=0.5)
        axes.set(xlabel="gap before", ylabel="gap after", title="Dashed lines are the margins")
        axes.legend()
