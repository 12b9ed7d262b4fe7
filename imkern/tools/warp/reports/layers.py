"""A ranking of layers, and the reason for the one that a repair chose."""

from collections.abc import Sequence

from imkern.tools.reports import terminal
from imkern.tools.reports.document import Section, Table
from imkern.tools.warp.reports.record import Record

FORMAT = 2
NOTHING_SHORT = "No row of a sample lacks its margin, so the layers cannot be compared."
_PREDICTED, _TRIED = ("sensitivity", "change", "predicted_drift"), ("shortfall", "drift")
_ENDS = {"partial": "held only some", "failed": "stalled", "refused": "cost too much"}
_LEGEND = """\
From a sample of the rows; best first. The first three are linear predictions. sensitivity: the
mean norm of a gap's Jacobian. change: the step's norm over the weight's. predicted drift: the RMS
change of other rows' gaps. The best few and the default layer were also tried on the real model.
shortfall: the share of it that a short repair left. drift: the RMS change of other rows' gaps."""


def _table(scores: Sequence[Record], names: Sequence[str]) -> Table:
    rows = [
        [score["layer"], *("" if score[name] is None else f"{score[name]:.3g}" for name in names)]
        for score in scores
    ]
    return Table(["layer", *(name.replace("_", " ") for name in names)], rows)


def ranking(scores: Sequence[Record]) -> str:
    table = _table(scores, _PREDICTED + _TRIED)
    return f"{terminal.table(table.header, table.rows)}\n\n{_LEGEND}"


def why(report: Record) -> list[Section]:
    """It is empty unless the layer was chosen by "auto"."""
    if not (choice := report.get("layer_choice")):
        return []
    tried, passed = choice["tried"], choice["passed_over"]
    own = next(score for score in tried if score["layer"] == report["options"]["layer"])
    first, held = own is tried[0], own["layer"] in choice["holding"]
    reason = "came nearest to holding the rows" if first else "is the default, and was taken last"
    if held:
        reason = "held the rows, and moved the gaps of others least"
        reason += "" if first else " of those that were left"
    sentences = [
        f"Of {choice['ranked']} layers, the {len(tried)} below were tried on a sample. "
        f"{own['layer']} {reason}."
    ]
    sentences += [f"On all rows, {layer} {_ENDS[status]}." for layer, status in passed.items()]
    legend = "shortfall is the share left unmet, and drift the RMS change of other rows' gaps."
    return [Section("Why this layer", [" ".join(sentences), _table(tried, _TRIED), legend])]
