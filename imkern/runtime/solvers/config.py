"""The settings of an IM connection."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

from imkern.errors import ImkernError
from imkern.runtime.storage.formats import restored


class Traits(NamedTuple):
    """What the settings must know of a solver."""

    reads: tuple[str, ...]  # which of `lr` and `tol` have an effect
    needs_norm: bool = False  # whether it diverges in a layer whose attention has none


TRAITS = {
    "gradient": Traits(("lr",)),
    "polyak": Traits(("lr",)),
    "anderson": Traits(("tol",), True),
}
MAX_STEPS = 1000
THIRDS = ("lower", "middle", "upper")
CHOICES = {
    "solver": tuple(TRAITS),
    "phi": ("increment", "layer"),
    "backward": ("unrolled", "first_order"),
}


class _Unstated(float):
    """An `lr` from a default, a preset or a stored file. A solver that has none may ignore it."""


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ImkernError(f"{name}={value!r} must be a finite number above 0.")
    return value if isinstance(value, _Unstated) else float(value)


def _layers(given: object) -> tuple[int, ...] | str:
    if isinstance(given, str) and given in THIRDS:
        return given
    layers = list(given) if isinstance(given, Iterable) else []
    if not layers or not all(map(_is_count, layers)):
        raise ImkernError(
            f"layers={given!r} must list one or more layer numbers, counting from 0, "
            f"such as [0, 1] or range(6, 12), or be one of {THIRDS}. None means all layers."
        )
    if len(set(layers)) < len(layers):
        raise ImkernError(f"layers={given!r} names a layer twice.")
    return tuple(sorted(map(int, layers)))


@dataclass(frozen=True)
class IMConfig:
    """Which layers solve h = x + step_size * φ(h), and how.

    Attributes:
        layers: The layers to change, counting from 0, or the "lower", "middle" or "upper" third of
            any model. None means all.
        steps: Steps on the residual r = h - x - f(h), after the explicit start h = x + f(x).
        solver: "anderson" mixes the last five iterates. "gradient" steps against the gradient g by
            `lr`, and "polyak" by min(lr, ‖r‖² / ‖g‖²), for each sequence.
        lr: For those two, the size of a step or its cap. It is not the optimiser's learning rate.
        step_size: The Euler step, which scales φ.
        phi: "increment" is Layer(h) - h; "layer" is Layer(h).
        backward: "unrolled" is exact, or for "anderson" exact at convergence. "first_order" treats
            each step as a constant.
        tol: For "anderson": a sequence stops early once ‖r‖ ≤ tol ‖h‖.
    """

    layers: Sequence[int] | str | None = None
    steps: int = 5
    solver: str = "anderson"
    lr: float = _Unstated(0.005)
    step_size: float = 1.0
    phi: str = "increment"
    backward: str = "unrolled"
    tol: float | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ImkernError(f"{name}={getattr(self, name)!r} must be one of {choices}.")
        if not _is_count(self.steps) or self.steps > MAX_STEPS:
            raise ImkernError(f"steps={self.steps!r} must be a whole number from 0 to {MAX_STEPS}.")
        if self.tol is not None and "tol" not in TRAITS[self.solver].reads:
            raise ImkernError(
                f"tol={self.tol!r} has no effect with solver={self.solver!r}, which always takes "
                "`steps` steps. Leave tol as None, or use solver='anderson'."
            )
        if not isinstance(self.lr, _Unstated) and "lr" not in TRAITS[self.solver].reads:
            raise ImkernError(
                f"lr={self.lr!r} has no effect with solver={self.solver!r}. It is the step of the "
                "inner loop, and not the optimiser's learning rate. Leave it out, or use "
                "solver='polyak'."
            )
        # Plain values, so that equal settings compare equal and can be saved as JSON.
        plain = {
            "layers": None if self.layers is None else _layers(self.layers),
            "steps": int(self.steps),
            "lr": _positive("lr", self.lr),
            "step_size": _positive("step_size", self.step_size),
            "tol": None if self.tol is None else _positive("tol", self.tol),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    def numbers(self, depth: int) -> Sequence[int]:
        """The layers to change in a model that has `depth`."""
        if isinstance(self.layers, str):
            start = THIRDS.index(self.layers) * depth
            return range(start // 3, -(-(start + depth) // 3))
        numbers = range(depth) if self.layers is None else self.layers
        if beyond := [number for number in numbers if number >= depth]:
            raise ImkernError(
                f"layers {beyond} are out of range: this model has layers 0 to {depth - 1}."
            )
        return numbers

    def placed(self, depth: int, first_normed: int = 0) -> Self:
        """Returns the config with a named third replaced by layer numbers, as a model stores it.

        `first_normed` is the model's lowest layer that normalises its attention's input or output.
        """
        if not isinstance(self.layers, str):
            return self
        first = first_normed if TRAITS[self.solver].needs_norm else 0
        if first >= depth:
            raise ImkernError(
                f"solver={self.solver!r} diverges in this model's only layer, so a third leaves "
                "it out. To connect it all the same, give layers=[0]."
            )
        return replace(self, layers=sorted({max(n, first) for n in self.numbers(depth)}))

    @classmethod
    def restored(cls, record: Mapping[str, Any], what: object) -> Self:
        """Undoes `formats.stored`, which writes an `lr` for every solver."""
        unstated = {"lr": _Unstated(_positive("lr", record["lr"]))} if "lr" in record else {}
        return restored(cls, {**record, **unstated}, what)

    @classmethod
    def recipe(cls, **overrides: Any) -> Self:
        """The recommended setting: Anderson's method, in the lower third of the layers."""
        return cls(**{"layers": "lower", **overrides})

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """IM-BERT's Algorithm 1, as we read it. It diverges on pretrained BERT."""
        preset = {"solver": "gradient", "phi": "layer", "lr": _Unstated(0.1)}
        return cls(**{**preset, **overrides})

    @classmethod
    def equation9(cls, **overrides: Any) -> Self:
        """Algorithm 1 with the Euler step of the paper's equation 9."""
        return cls.paper(**{"step_size": 0.1, **overrides})

    @classmethod
    def explicit(cls, **overrides: Any) -> Self:
        """EX-BERT: the explicit Euler step x + Layer(x), with no inner loop."""
        return cls(**{"solver": "polyak", "phi": "layer", "steps": 0, **overrides})


PRESETS = {
    "recipe": IMConfig.recipe(),
    "anderson": IMConfig(),
    "exact": IMConfig(steps=30, tol=1e-3),
    "polyak": IMConfig(solver="polyak"),
    "paper": IMConfig.paper(),
    "equation9": IMConfig.equation9(),
    "explicit": IMConfig.explicit(),
}
"""By the names that commands and studies use."""


def config_or_default(config: object, default: IMConfig = PRESETS["anderson"]) -> IMConfig:
    if config is not None and not isinstance(config, IMConfig):
        raise TypeError(f"config must be an imkern.IMConfig, not {config!r}.")
    return config or default
