"""The settings of a connection, and its solvers. docs/mathematics.md derives them."""

from imkern.runtime.solvers.anderson import Anderson
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.solvers.descent import Gradient, Polyak
from imkern.runtime.solvers.solver import STOCK, Iterative, Solver

SOLVERS: dict[str, type[Iterative]] = {kind.name: kind for kind in (Gradient, Polyak, Anderson)}


def solver_for(config: IMConfig | None) -> Solver:
    """Returns the config's solver. None gives the stock layer's."""
    return STOCK if config is None else SOLVERS[config.solver](config)
