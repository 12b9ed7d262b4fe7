"""An evaluation's record as tables."""

from typing import Any

from imkern import text
from imkern.data.other_heads import MULTI_LABEL, RERANKER, TAGGER
from imkern.tasks.evaluation.attack import MAX_CHANGES

_RIGHT = {
    MULTI_LABEL: "A row is right if all its labels are. F1 is over all labels of all rows.",
    RERANKER: "A row is right if its positive ranks above its negative.",
    TAGGER: "A row is right if all its words' tags are. F1 is over whole entities.",
}


def _percent(share: float | None) -> str:
    return "none" if share is None else f"{100 * share:.1f}"


def _cells(group: dict[str, Any]) -> list[object]:
    scores = [
        f"{100 * accuracy:5.1f} ({100 * low:.1f} to {100 * high:.1f})"
        for accuracy, (low, high) in zip(group["accuracy"], group["interval"], strict=True)
    ]
    if "f1" in group:
        scores = [f"{one}, F1 {_percent(f1)}" for one, f1 in zip(scores, group["f1"], strict=True)]
    tests = [f"{pair['p']:.2g}" for pair in group["paired"] if pair["models"][0] == 0]
    majority = _percent(group["majority"])
    return [group["task"], group["kind"], group["rows"], majority, *scores, *tests]


def table(record: dict[str, Any]) -> str:
    models, groups = record["models"], record["groups"]
    numbers = range(1, len(models) + 1)
    header = ["set", "kind", "rows", "majority", *(f"model {n}" for n in numbers)]
    header += [f"p, 1 against {n}" for n in numbers[1:]]
    speeds = [
        [n, m["name"], f"{1e3 * m['batched_s']:.1f}", f"{1e3 * m['alone_s']:.1f}", m["truncated"]]
        for n, m in zip(numbers, models, strict=True)
    ]
    notes = ["Accuracy is in percent, with Wilson's 95% interval."]
    if record["head"] in _RIGHT:
        notes.append(_RIGHT[record["head"]])
    if len(models) > 1:
        notes.append("p is McNemar's exact test, with no correction for the number of lines.")
    if any(group["task"] == "sample" for group in groups):
        notes.append(
            f"sample: clean rows, with up to {MAX_CHANGES} words changed against each model itself."
        )
    if any(group["kind"] == "adversarial" for group in groups):
        notes.append(
            "The adversarial rows were made against other models, and a worse classifier can score "
            "higher on them.\nSome share an original, so their intervals are too narrow."
        )
    notes += [f"Left out, {what}: {count:,}." for what, count in record["left_out"].items()]
    return "\n\n".join(
        [
            text.table(["model", "", "ms a row, batched", "ms alone", "rows truncated"], speeds),
            text.table(header, map(_cells, groups)),
            "\n".join(notes),
        ]
    )
