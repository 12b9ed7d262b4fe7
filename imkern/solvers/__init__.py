"""The settings of a connection, and its solvers. docs/mathematics.md derives them."""

from imkern.solvers.anderson import Anderson
from imkern.solvers.config import IMConfig
from imkern.solvers.descent import Gradient, Polyak
from imkern.solvers.solver import STOCK, Iterative, Solver

SOLVERS: dict[str, type[Iterative]] = {kind.name: kind for kind in (Gradient, Polyak, Anderson)}


def solver_for(config: IMConfig | None) -> Solver:
    """Returns the config's solver. None gives the stock layer's."""
    return STOCK if config is None else SOLVERS[config.solver](config)
