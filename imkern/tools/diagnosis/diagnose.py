"""`imkern.diagnose`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_torch.autograd.layer import Layer
from imkern.runtime import backends
from imkern.runtime.data.rows import Text, built_in_rows, first_texts
from imkern.runtime.folders.families import family_name, placed, position_limit
from imkern.runtime.progress import progress_bar
from imkern.runtime.solvers.config import PRESETS, IMConfig, config_or_default
from imkern.tools.diagnosis import report
from imkern.tools.diagnosis.probe import Activations, embed, inputs, read_layers
from imkern.tools.diagnosis.residuals import residual_curve
from imkern.tools.diagnosis.spectra import spectrum
from imkern.tools.reports import terminal

FORMAT = 1
MAX_ROWS, MAX_LENGTH = 256, 128
_EXACT = {"solver": "anderson", "steps": 40, "tol": 1e-5}
_SOLVED = 1e-3  # ‖r‖ / ‖h‖ below which a solve stands for the exact one
_NUDGE = 1e-3  # the size of the random change, relative to the embeddings' norm


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Print it for its table and the recommendation. `report` has every figure as JSON values."""

    report: dict[str, Any] = field(repr=False)

    @property
    def recommendation(self) -> str:
        return str(self.report["recommendation"])

    def __str__(self) -> str:
        return terminal.render(report.document(self.report))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """As PNG, SVG or PDF, by the suffix."""
        report.plot(self.report, Path(path))


def diagnose(
    model: PreTrainedModel,
    tokenizer: Any,
    data: Any = None,
    *,
    config: IMConfig | None = None,
    rows: int = 4,
    backend: str = "auto",
) -> Diagnosis:
    """Measure whether the inner loop converges on this model. The model does not change.

    Args:
        model: A stock or IM model of a fused family. Each layer gets the input that it gets now.
        tokenizer: Its tokenizer.
        data: Rows as for `repair`, with no need of labels. By default, built-in sentences.
        config: The setting to judge. By default the model's own, or else the recipe.
        rows: How many of the first rows to use. Each is cut at 128 tokens.
        backend: As in `apply`.
    """
    check_rows(rows)
    texts = first_texts(built_in_rows() if data is None else data, None, rows)
    return examine(model, tokenizer, texts, config, backend)


def check_rows(rows: int) -> None:
    if not isinstance(rows, int) or not 1 <= rows <= MAX_ROWS:
        raise ImkernError(f"rows={rows!r} must be a whole number from 1 to {MAX_ROWS}.")


@torch.no_grad()
def examine(
    model: PreTrainedModel,
    tokenizer: Any,
    texts: Sequence[Text],
    config: IMConfig | None,
    backend: str,
) -> Diagnosis:
    family_name(model)
    backends.check_name(backend)
    stack = read_layers(model, backend)
    own = next(filter(None, (layer.solver.config for layer in stack)), None)
    config = placed(config_or_default(config or own, IMConfig.recipe()), model)
    config.numbers(len(stack))  # refuses layers that the model lacks
    if tokenizer.pad_token is None:
        raise ImkernError("The model's tokenizer has no pad_token, so it cannot make a batch.")
    batch = tokenizer(
        [text if len(text) > 1 else text[0] for text in texts],
        padding=True,
        truncation=True,
        max_length=min(MAX_LENGTH, position_limit(model)),
        return_tensors="pt",
    )
    first = embed(model, dict(batch.to(model.device)))
    settings = {name: replace(PRESETS[name], steps=max(config.steps, 1)) for name in report.RIVALS}
    settings["chosen"] = config
    walk = progress_bar("Diagnosing", len(stack), "layer", iterable=inputs(stack, first))
    compared = {"stock": None, "explicit": PRESETS["explicit"], **settings}
    record = {
        "format": FORMAT,
        "model": model.name_or_path,
        "rows": len(texts),
        "tokens": len(first.x),
        "settings": {name: asdict(setting) for name, setting in settings.items()},
        "layers": [_layer(layer, at, settings) for layer, at in walk],
        "growth": {name: _growth(stack, first, setting) for name, setting in compared.items()},
    }
    return Diagnosis(record | {"recommendation": report.recommend(record)})


def _layer(layer: Layer, at: Activations, settings: dict[str, IMConfig]) -> dict[str, Any]:
    """Settings with one field share an equation, and so its spectrum and its solution."""
    equations: dict[tuple[str, float], tuple[dict[str, float], torch.Tensor | None]] = {}
    found = {}
    for name, config in settings.items():
        if (key := (config.phi, config.step_size)) not in equations:
            h = at.through(layer, replace(config, **_EXACT)).x  # type: ignore[arg-type]
            equation = at.equation(layer, config)
            solved = bool((at.norms(equation.residual(h)) <= _SOLVED * at.norms(h)).all())
            start = equation.start(keep=False)[0].state
            equations[key] = spectrum(*equation.linearise(start), at), h if solved else None
        measures, exact = equations[key]
        distance = None
        if exact is not None:
            distance = _median(at.norms(at.through(layer, config).x - exact) / at.norms(exact))
        curve = [_finite(ratio) for ratio in residual_curve(layer, at, config)]
        found[name] = measures | {"residuals": curve, "distance": distance}
    return found


def _growth(stack: Sequence[Layer], first: Activations, config: IMConfig | None) -> list[float]:
    """A random change of the embeddings after each layer, relative to the state and the start."""
    noise = torch.randn(first.x.shape, generator=torch.Generator().manual_seed(1)).to(first.x)
    nudge = first.scaled(noise, _NUDGE * first.norms(first.x) / first.norms(noise))
    clean, moved, found = first, first._replace(x=first.x + nudge), []
    for number, layer in enumerate(stack):
        here = config if config and number in config.numbers(len(stack)) else None
        clean, moved = clean.through(layer, here), moved.through(layer, here)
        found.append(_median(first.norms(moved.x - clean.x) / first.norms(clean.x) / _NUDGE))
    return found


def _finite(value: float) -> float:
    """JSON has no infinity, so an overflow is given as 1e30."""
    return value if value < 1e30 else 1e30


def _median(values: torch.Tensor) -> float:
    return _finite(float(values.median()))
