"""Each row's gap against its own margin, before and after."""

from pathlib import Path

from imkern.tools import plots
from imkern.tools.warp.reports.findings import VERDICTS
from imkern.tools.warp.reports.record import Record, covers, of_role


def plot_gaps(report: Record, path: Path) -> None:
    worst = [cover for cover in covers(report) if cover["gap_after"] is not None]
    kinds = {
        "remain": (of_role(report, "remain"), "tab:blue", "o"),
        "inherited": (of_role(report, "inherited"), "tab:gray", "s"),
        "repair": (of_role(report, "repair"), "tab:orange", "o"),
        "worst variant of a row": (worst, "tab:purple", "^"),
    }
    with plots.figure(path, height=4.5) as (axes,):
        for name, (rows, colour, marker) in kinds.items():
            if rows:
                slack = (
                    [r[f"gap_{when}"] - r["margin"] for r in rows] for when in ("before", "after")
                )
                label = f"{name} ({len(rows):,})"
                axes.scatter(*slack, s=10, alpha=0.6, color=colour, marker=marker, label=label)
        axes.axhline(0, color="black", lw=0.8, ls="--", label="each row's own margin")
        axes.axline((0, 0), slope=1, color="black", lw=0.5, label="no change")
        axes.set(xlabel="gap less margin, before", ylabel="gap less margin, after")
        axes.set_title(VERDICTS[report["status"]], fontweight="bold")
        axes.figure.legend(loc="outside lower center", ncols=3)
