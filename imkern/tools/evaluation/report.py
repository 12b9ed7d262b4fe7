"""An evaluation's record as a document, and as a plot."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any

from imkern.runtime import display
from imkern.runtime.data.other_heads import MULTI_LABEL, RERANKER, TAGGER
from imkern.runtime.data.rows import Text
from imkern.runtime.text.disguises import DISGUISES
from imkern.tools import plots
from imkern.tools.evaluation.attack import UNSEEN
from imkern.tools.reports.document import QUOTES_ROWS, Document, Figure, Items, Section, Table

Record = Mapping[str, Any]
STAR_NOTE = "* is a kind of change that no stage of imkern harden is built for."
_SCREEN = 16  # rows of tables. With more, the scores of each class are detail.
_MATRIX = 12  # classes
_RIGHT = {
    MULTI_LABEL: "A row is right if all its labels are. F1 is over all labels of all rows.",
    RERANKER: "A row is right if its positive ranks above its negative.",
    TAGGER: "A row is right if all its words' tags are. F1 is over whole entities.",
}


def _percent(share: float | None) -> str:
    return "none" if share is None else f"{100 * share:.1f}"


def score(accuracy: float, interval: Sequence[float]) -> str:
    return f"{100 * accuracy:5.1f} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def _cells(group: Record) -> list[object]:
    scores = list(map(score, group["accuracy"], group["interval"]))
    for number, f1 in enumerate(group.get("f1", ())):
        scores[number] += f", F1 {_percent(f1)}"
    tests = [f"{pair['p']:.2g}" for pair in group["paired"] if pair["models"][0] == 0]
    majority = _percent(group["majority"])
    return [group["task"], starred(group["kind"]), group["rows"], majority, *scores, *tests]


def starred(kind: str) -> str:
    """The kind of change, with a star if no stage of hardening is built for it."""
    return f"{kind}*" if kind in UNSEEN else kind


def attack_notes(attack: Record) -> list[str]:
    return [
        f"A search changes up to {attack['words']} words of a row, against each model itself, in "
        f"{attack['queries']} queries. Its synonyms: {attack['synonyms']}.",
        f"Under any character, it makes up to {attack['words']} edits anywhere, with that many "
        "queries for each.",
        "A disguise changes every word of four letters or more. Filler is made of other rows, and "
        "is longer than the model's limit.",
        "An attack's accuracy is an upper bound: a stronger attack can lower it.",
    ]


def difference(before: Text, after: Text) -> str:
    """The changed text, with [was → is] for each change. Characters outside ASCII are spelt out."""

    def marked(old: list[str], new: list[str]) -> Iterator[str]:
        for kind, i, j, k, n in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            was, now = " ".join(old[i:j]), ascii(" ".join(new[k:n]))[1:-1]
            yield was if kind == "equal" else f"[{was} → {now}]"

    parts = zip(map(str.split, before), map(str.split, after), strict=True)
    return " | ".join(" ".join(marked(*part)) for part in parts)


def _share(scores: Record, name: str) -> str:
    return "none" if scores[name] is None else score(scores[name], scores[f"{name}_interval"])


def _confusion(cells: Sequence[Sequence[Any]]) -> Table:
    """The whole matrix for a few classes, and for many the commonest mistakes."""
    names = [*dict.fromkeys(name for cell in cells for name in cell[:2])]
    if len(names) > _MATRIX:
        wrong = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
        return Table(["label", "predicted as", "count"], wrong[:_MATRIX])
    counts = {(label, guess): count for label, guess, count in cells}
    rows = [[label, *(counts.get((label, guess), 0) for guess in names)] for label in names]
    return Table(["label", *(f"predicted {name}" for name in names)], rows)


def _titles(record: Record) -> list[str]:
    """Each model's folder or hub name, with as much of its path as tells it from the others."""
    paths = [Path(model["name"]).parts for model in record["models"]]
    for depth in range(1, max(map(len, paths)) + 1):
        if len({*(short := [str(Path(*parts[-depth:])) for parts in paths])}) == len(paths):
            return short
    return [f"model {number}" for number in range(1, len(paths) + 1)]


def _by_class(record: Record) -> list[Section]:
    tables = {}
    for group in record["groups"]:
        for name, own in zip(_titles(record), group.get("by_class", ()), strict=False):
            rows = [
                [line["label"], line["rows"], _share(line, "recall"), _share(line, "precision")]
                for line in own["classes"]
            ]
            scores = Table(["label", "count", "recall", "precision"], rows)
            heading = f"{name}, on the clean rows of {group['task']}"
            tables[heading] = scores, _confusion(own["confusion"])
    size = len(record["groups"]) + sum(
        2 + len(table.rows) for pair in tables.values() for table in pair
    )
    return [Section(heading, pair, detail=size > _SCREEN) for heading, pair in tables.items()]


def _flag_notes(flag: Record, titles: Sequence[str]) -> Iterator[str]:
    yield (
        f"Only rows of {flag['label']} are attacked, so their accuracy is recall. Each model has "
        f"the threshold that flags at most {100 * flag['false_positives']:g}% of the other clean "
        "rows."
    )
    for title, own in zip(titles, flag["models"], strict=True):
        for name, at in own.items():
            yield (
                f"{title}, at {'its stored' if name == 'stored' else 'the'} threshold "
                f"{at['threshold']:.6g}: recall {_percent(at['recall'])}, false positives "
                f"{_percent(at['false_positives'])}."
            )


def _accuracies(groups: Sequence[Record], titles: Sequence[str]) -> Table:
    """Each disguise is detail, and so is each attack of a file, since another line sums them up."""
    given = {group["task"] for group in groups if group["kind"] == "adversarial"}
    detail = [
        index
        for index, group in enumerate(groups)
        if group["kind"] in DISGUISES
        or (group["task"] in given and group["kind"] not in ("clean", "adversarial"))
    ]
    tests = (f"p for {title}" for title in titles[1:])
    return Table(
        ["set", "kind", "rows", "majority", *titles, *tests], [*map(_cells, groups)], detail
    )


def _notes(record: Record, titles: Sequence[str]) -> Iterator[str]:
    tasks, kinds = ({group[key] for group in record["groups"]} for key in ("task", "kind"))
    yield _RIGHT.get(record["head"], "")
    if len(titles) > 1:
        yield f"p is McNemar's exact test against {titles[0]}, with no correction for many lines."
    if "sample" in tasks:
        yield f"sample: clean rows, attacked. {STAR_NOTE}"
    if "certified" in tasks:
        yield "certified: clean rows, which count if no single typo makes them wrong."
    if "searched" in tasks:
        yield "searched: clean rows, under every edit in the two words that matter most."
    if record.get("flag"):
        yield from _flag_notes(record["flag"], titles)
    if "adversarial" in kinds:
        yield (
            "The adversarial rows were made against other models, and a worse classifier can score "
            "higher on them. Some share an original, so their intervals are too narrow."
        )
    yield from (f"Left out, {what}: {count:,}." for what, count in record["left_out"].items())


def examples_section(examples: Sequence[Record], titles: Sequence[str] = ()) -> Section:
    """With `titles`, each line names its model."""
    header, rows = ["model"] * bool(titles) + ["kind", "was", "is", "text"], []
    for example in examples:
        model = [titles[example["model"]]] if titles else []
        text = difference(example["text"], example["changed"])
        rows.append([*model, example["kind"], example["label"], example["prediction"], text])
    heading = "Some attacks that succeed. Judge whether the meaning held"
    return Section(heading, [Table(header, rows)], detail=True)


def document(record: Record) -> Document:
    titles, attacked = _titles(record), any(group["task"] == "sample" for group in record["groups"])
    speeds = [
        [title, f"{1e3 * own['batched_s']:.1f}", f"{1e3 * own['alone_s']:.1f}", own["truncated"]]
        for title, own in zip(titles, record["models"], strict=True)
    ]
    attack = attack_notes(record["attack"]) if attacked else []
    sections = [
        Section("", [_accuracies(record["groups"], titles)]),
        Section("", [*_notes(record, titles)]),
        Section("", [Figure("The accuracies", partial(plot, record))], detail=True),
        Section("", [Table(["model", "ms a row, batched", "ms alone", "rows truncated"], speeds)]),
        *_by_class(record),
        examples_section(record["examples"], titles),
        Section("The attack", [Items(attack)], detail=True),
        QUOTES_ROWS,
    ]
    return Document("Accuracy in percent, with Wilson's 95% interval", sections)


def plot_scores(series: Sequence[tuple[str, Mapping[str, Any]]], path: Path) -> None:
    """A series is a name, and an accuracy with its interval for each line that it has."""
    lines = list(dict.fromkeys(line for _, scores in series for line in scores))
    height = 1.4 + len(lines) * (0.14 + 0.11 * len(series))
    with plots.figure(path, height=height) as (axes,):
        for number, (name, scores) in enumerate(series):
            shift = 0.7 * ((number + 0.5) / len(series) - 0.5)
            style = {"color": f"C{number}", "marker": "osD^v"[number % 5], "markersize": 4}
            for line, (accuracy, (low, high)) in scores.items():
                at = lines.index(line) + shift
                axes.plot([100 * low, 100 * high], [at, at], color=style["color"], lw=1)
                axes.plot(100 * accuracy, at, **style)
            axes.plot([], [], label=display.printable(name), **style)
        axes.set_yticks(range(len(lines)), map(display.printable, lines))
        axes.set(xlabel="accuracy, %, with its 95% interval", xlim=(0, 100))
        axes.set_ylim(len(lines) - 0.5, -0.5)
        axes.grid(axis="x", lw=0.3)
        axes.figure.legend(loc="outside upper center", ncols=2)


def plot(record: Record, path: Path) -> None:
    groups = {f"{group['task']}, {starred(group['kind'])}": group for group in record["groups"]}
    series = []
    for i, model in enumerate(record["models"]):
        scores = {line: (own["accuracy"][i], own["interval"][i]) for line, own in groups.items()}
        series.append((f"{i + 1}: {Path(model['name']).name}", scores))
    plot_scores(series, path)
