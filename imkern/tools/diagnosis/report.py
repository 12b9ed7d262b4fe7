"""A diagnosis as a document, in plots and in plain words."""

import math
import statistics
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from imkern.runtime import display
from imkern.runtime.solvers.config import TRAITS
from imkern.tools import plots
from imkern.tools.reports.document import Document, Figure, Items, Section, Table

Record = dict[str, Any]
RIVALS = {"paper": "Algorithm 1", "equation9": "Equation 9", "anderson": "Anderson"}
_TITLES = RIVALS | {"chosen": "Your setting", "stock": "Stock", "explicit": "Explicit"}
_ENOUGH = 0.5  # a setting that leaves at most this share of the residual is good enough
_COLUMNS = {
    "sigma": "sigma",
    "stable lr": "stable_lr",
    "|J|": "lipschitz",
    "rate": "growth_rate",
    "distance": "distance",
}
_KEY = (
    "J is the field's Jacobian at the start of the loop. Its figures are for the worst text, and "
    "err low.",
    "sigma: the largest singular value of I - J. A fixed step is stable below 1 / sigma^2.",
    "|J|: plain iteration converges below 1.",
    "rate: the largest eigenvalue of J's symmetric part. The dynamics contract below 0.",
    "distance: to the exact solution, relative, or none if none was found.",
    "Residuals are relative to the start's.",
)


def _judged(record: Record, name: str) -> list[Record]:
    """The results of the setting `name`, in the layers that the chosen setting connects."""
    numbers = record["settings"]["chosen"]["layers"] or range(len(record["layers"]))
    return [record["layers"][number][name] for number in numbers]


def _left(record: Record, name: str) -> list[float]:
    return [layer["residuals"][-1] for layer in _judged(record, name)]


def recommend(record: Record) -> str:
    config, chosen = record["settings"]["chosen"], _judged(record, "chosen")
    left, rival = _left(record, "chosen"), _left(record, "anderson")
    typical, stable = statistics.median(left), min(layer["stable_lr"] for layer in chosen)
    rival_typical = statistics.median(rival)
    expanding = sum(layer["paper"]["growth_rate"] >= 0 for layer in record["layers"])
    words = [
        f"The dynamics contract, as IM-BERT assumes, in {len(record['layers']) - expanding} of "
        f"{len(record['layers'])} layers."
    ]
    if not config["steps"]:
        words.append("Your setting takes no steps, so it is an explicit model.")
    elif max(left) > 1:
        words.append(
            f"Your setting moves away from the solution in {sum(x > 1 for x in left)} of its "
            f"{len(left)} layers, leaving up to {max(left):.3g} times the residual."
        )
    else:
        words.append(f"Your setting leaves {typical:.2g} of the residual in its median layer.")
    if config["steps"] and "lr" in TRAITS[config["solver"]].reads and config["lr"] >= stable:
        words.append(f"Its lr of {config['lr']:g} is past the largest stable one, {stable:.2g}.")
    if config["steps"] and typical <= _ENOUGH and max(left) <= 1:
        words.append("It solves its equation well enough: keep it.")
    elif rival_typical <= _ENOUGH and max(rival) <= 1:
        words.append(
            f"Use solver='anderson' with phi='increment', which leaves {rival_typical:.2g} here "
            "(--preset anderson), or `IMConfig.recipe()`, and fine-tune with it."
        )
    else:
        words.append(
            f"Anderson's steps leave {rival_typical:.2g} in the median layer, and "
            f"{max(rival):.3g} in the worst: take more steps, or connect fewer layers."
        )
    ours, stock = (record["growth"][name][-1] for name in ("chosen", "stock"))
    words.append(
        f"A small change of the embeddings ends at {ours:.3g} times its size, against {stock:.3g} "
        "in stock layers. That is no measure of robustness to changed words: `imkern eval` is."
    )
    return " ".join(words)


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _setting(record: Record, name: str) -> Section:
    rows = []
    for index, layer in enumerate(record["layers"]):
        figures = (_number(layer[name][key]) for key in _COLUMNS.values())
        rows.append([index, *figures, " ".join(map(_number, layer[name]["residuals"][1:]))])
    config = record["settings"][name]
    shown = ", ".join(f"{key}={config[key]}" for key in ("solver", "lr", "phi", "step_size"))
    table = Table(["layer", *_COLUMNS, "residual after each step"], rows)
    return Section(f"{_TITLES[name]} ({shown})", [table], detail=name != "chosen")


def document(record: Record) -> Document:
    curves = enumerate(zip(*record["growth"].values(), strict=True))
    header = ["layer", *(_TITLES[name] for name in record["growth"])]
    growth = Table(header, [[index, *map(_number, sizes)] for index, sizes in curves])
    sections = [
        *(_setting(record, name) for name in record["settings"]),
        Section("Growth of a small change of the embeddings", [growth], detail=True),
        Section("", [Figure("These tables, plotted", partial(plot, record))], detail=True),
        Section("Key", [Items(_KEY)]),
        Section("Recommendation", [record["recommendation"]]),
    ]
    texts = display.counted(record["rows"], "texts")
    return Document(f"The inner loop, on {texts} of {record['tokens']} tokens in all", sections)


def plot(record: Record, path: Path) -> None:
    """Two settings may give the same curve, so each has its own marker, dashes and shift."""
    layers = record["layers"]
    dashes = "-", "--", ":", "-."
    styles: dict[str, Any] = {
        name: {"color": f"C{i}", "marker": "os^Dv"[i % 5], "ls": dashes[i % 4], "lw": 1}
        | {"markerfacecolor": "none", "markersize": 4}
        for i, name in enumerate(_TITLES)
    }

    def shifted(name: str, count: int) -> list[float]:
        return [at + 0.06 * ([*_TITLES].index(name) - len(_TITLES) / 2) for at in range(count)]

    with plots.figure(path, 2, 2) as (residuals, rates, distances, growth):
        for name in record["settings"]:
            style, across = styles[name], shifted(name, len(layers))
            steps = [
                sorted(value for value in step if value is not None) or [math.nan]
                for step in zip_longest(*(layer[name]["residuals"] for layer in layers))
            ]
            at = shifted(name, len(steps))
            residuals.plot(at, [statistics.median(step) for step in steps], **style)
            bounds = ([step[end] for step in steps] for end in (0, -1))
            residuals.vlines(at, *bounds, color=style["color"], lw=0.7)
            rates.plot(across, [layer[name]["stable_lr"] for layer in layers], **style)
            distances.plot(
                across, [layer[name]["distance"] or math.nan for layer in layers], **style
            )
        for name, curve in record["growth"].items():
            growth.plot(shifted(name, len(curve)), curve, label=_TITLES[name], **styles[name])
        rates.axhline(record["settings"]["paper"]["lr"], color="black", lw=0.8)
        residuals.set(title="Residual: the layers' median and range", xlabel="step")
        residuals.set(ylabel="‖r‖ over the start's")
        rates.set(title="Largest stable lr; the paper's is black", xlabel="layer", ylabel="lr")
        distances.set(title="Distance to the exact solution", xlabel="layer", ylabel="relative")
        growth.set(title="Growth of a small change of the embeddings", xlabel="layer")
        growth.set(ylabel="its size over the start's")
        growth.figure.legend(loc="outside lower center", ncols=5)
        for axes in (residuals, rates, distances, growth):
            plots.logarithmic(axes)
            axes.xaxis.get_major_locator().set_params(integer=True)
