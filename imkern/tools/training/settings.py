"""Everything that decides what a run learns, besides its model and its rows."""

import math
from dataclasses import dataclass, replace

from imkern.errors import ImkernError
from imkern.runtime.solvers.config import THIRDS, IMConfig
from imkern.runtime.storage.formats import added

ADVERSARIES = ("freelb", "smart", "words")
PLACEMENTS = (*THIRDS, "all")
_UNPLACED = IMConfig.recipe(layers=None)
MAX_ROWS = 5_000_000  # they are held in memory


@dataclass(frozen=True)
class Training:
    """The defaults are the recipe. docs/study.md has the measurements behind it."""

    connection: IMConfig | None = _UNPLACED  # None for the stock model
    placement: str = str(IMConfig.recipe().layers)  # if `connection.layers` is None
    warm_start: float = 0.0  # the share of the steps that are taken as a stock model
    adversary: str | None = None
    rows: int | None = None  # a subset, drawn by the seed
    seed: int = 0
    epochs: int = 3
    batch_size: int = 32  # over all processes
    micro_batches: int | None = None  # by default, one for each process, and two on a CPU
    learning_rate: float | None = None  # by default, 1e-4 at width 384, and less for wider models
    dropout: float | None = None  # by default, the model's own
    max_length: int | None = None
    bf16: bool = False
    set_aside: float = added(0.0, before=0.0)  # the share of the rows that it never learns

    def __post_init__(self) -> None:
        for name in ("rows", "epochs", "batch_size", "micro_batches", "max_length"):
            value = getattr(self, name)
            unset = value is None and getattr(Training, name) is None
            if not (unset or (isinstance(value, int) and value >= 1)):
                raise ImkernError(f"{name}={value!r} must be a whole number, 1 or more.")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**31:
            raise ImkernError(f"seed={self.seed!r} must be a whole number from 0 to 2^31 - 1.")
        if self.adversary not in (None, *ADVERSARIES):
            raise ImkernError(f"adversary={self.adversary!r} must be one of {ADVERSARIES}.")
        if self.bf16 not in (True, False, None):
            raise ImkernError(f"bf16={self.bf16!r} must be true or false.")
        if self.placement not in PLACEMENTS:
            raise ImkernError(f"placement={self.placement!r} must be one of {PLACEMENTS}.")
        if not 0 <= self.warm_start < 1:
            raise ImkernError(f"warm_start={self.warm_start} must be at least 0 and below 1.")
        if not 0 <= self.set_aside <= 0.5:
            raise ImkernError(f"set_aside={self.set_aside} must be a share from 0 to 0.5.")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ImkernError(f"learning_rate={self.learning_rate} must be finite and above 0.")
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise ImkernError(f"dropout={self.dropout} must be at least 0 and below 1.")

    def placed(self, depth: int, first_normed: int = 0) -> IMConfig | None:
        """The connection, as `IMConfig.placed` gives it."""
        connection = self.connection
        if connection and not connection.layers and self.placement != "all":
            connection = replace(connection, layers=self.placement)
        return connection and connection.placed(depth, first_normed)


def default_learning_rate(hidden_size: int) -> float:
    return min(1e-4, 1e-4 * 384 / hidden_size)
