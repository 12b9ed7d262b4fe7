"""What every solver offers, and the two simplest: the stock layer, and a loop with no gradient."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

from imkern.runtime.storage.formats import stored

if TYPE_CHECKING:
    from torch import Tensor

    from imkern.runtime.blocks.block import Rows
    from imkern.runtime.contract import DualPrecision
    from imkern.runtime.solvers.config import IMConfig
    from imkern.runtime.solvers.equation import Equation

# What a forward pass saves for the backward pass, which recomputes the rest.
NOTHING, ITERATES, EVERYTHING = "nothing", "iterates", "everything"


def take(kind: Any, saved: Iterator[Tensor]) -> Any:
    """The next named tuple among saved tensors."""
    return kind(*islice(saved, len(kind._fields)))


def last(iterates: Iterator[DualPrecision]) -> Tensor:
    return deque(iterates, maxlen=1)[0].state


class Solver(ABC):
    """A way to compute a layer's output. It holds only settings, so one serves every call."""

    config: IMConfig | None
    record: str  # the config as JSON, which is how an op takes it
    field: tuple[float, float]  # see `kernels.contract.Field`

    @property
    def stops_early(self) -> bool:
        """Whether the data decides how many passes run."""
        return False

    @abstractmethod
    def solve(self, equation: Equation, save: str) -> tuple[Tensor, list[Tensor]]:
        """h, and the tensors that `backward` needs."""

    @abstractmethod
    def backward(self, equation: Equation, dh: Tensor, saved: list[Tensor], save: str) -> Tensor:
        """Returns the gradient of x, and accumulates those of the weights."""

    def infer(self, equation: Equation, rows: Rows) -> Tensor:
        """These rows of h."""
        return rows(self.solve(equation, NOTHING)[0])

    def saved_like(self, equation: Equation, save: str) -> list[Tensor]:
        """Tensors in the shapes that `solve` saves. It is for tensors without data."""
        return list(equation.start(keep=True)[1]) if save == EVERYTHING else []

    def passes(self, save: str) -> Counter[str]:
        """How often all of the weights are applied, transposed and accumulated into.

        That is for `solve` and, if anything is saved, `backward`.
        """
        if save == NOTHING:
            return Counter(apply=1)
        return Counter(apply=1 + (save == ITERATES), transpose=1, accumulate=1)

    @staticmethod
    def _values_at_x(equation: Equation, saved: list[Tensor], save: str) -> Any:
        if save == EVERYTHING:
            return take(equation.block.values, iter(saved))
        return equation.block.forward(equation.block.dual(equation.x), keep=True)[1]


@dataclass(frozen=True)
class Stock(Solver):
    """No connection: h = Layer(x)."""

    config, record, field = None, "null", (1.0, 1.0)

    def solve(self, equation: Equation, save: str) -> tuple[Tensor, list[Tensor]]:
        block, keep = equation.block, save == EVERYTHING
        y, at = block.forward(block.dual(equation.x), keep=keep)
        return y, list(at) if keep else []

    def infer(self, equation: Equation, rows: Rows) -> Tensor:
        block = equation.block
        return block.forward(block.dual(equation.x), keep=False, rows=rows)[0]

    def backward(self, equation: Equation, dh: Tensor, saved: list[Tensor], save: str) -> Tensor:
        return equation.pull(self._values_at_x(equation, saved, save), dh, accumulate=True)


STOCK = Stock()


@dataclass(frozen=True)
class Iterative(Solver):
    """Steps from the explicit start. As it stands, the backward pass takes them for constants."""

    name: ClassVar[str]
    config: IMConfig

    def __post_init__(self) -> None:
        config = self.config
        vars(self)["record"] = json.dumps(stored(config) | {"layers": None})
        vars(self)["field"] = config.step_size, 1.0 if config.phi == "increment" else 0.0

    @property
    def lr(self) -> float:
        return float(self.config.lr)

    @property
    def differentiates_steps(self) -> bool:
        return self.config.backward == "unrolled" and self.config.steps > 0

    @abstractmethod
    def steps(self, equation: Equation, h: DualPrecision) -> Iterator[DualPrecision]:
        """h, and then h after each step."""

    @abstractmethod
    def step_passes(self) -> Counter[str]:
        """The passes that all the steps take together."""

    def solve(self, equation: Equation, save: str) -> tuple[Tensor, list[Tensor]]:
        h, at = equation.start(keep=save == EVERYTHING)
        saved = list(at) if save == EVERYTHING else []
        del at
        return last(self.steps(equation, h)), saved

    def backward(self, equation: Equation, dh: Tensor, saved: list[Tensor], save: str) -> Tensor:
        pulled = equation.pull(self._values_at_x(equation, saved, save), dh, accumulate=True)
        return equation.explicit_step(pulled, dh).state

    def passes(self, save: str) -> Counter[str]:
        return super().passes(save) + self.step_passes()
