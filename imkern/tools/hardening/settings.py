"""Everything that decides what hardening does, besides its model and its rows."""

from dataclasses import dataclass

from imkern.errors import ImkernError
from imkern.runtime.solvers.config import IMConfig
from imkern.runtime.storage.formats import added
from imkern.tools.costs import check_max_cost
from imkern.tools.evaluation.limits import FALSE_POSITIVES, QUERIES, ROWS, check_limits, check_rate
from imkern.tools.training.settings import Training

TRAINING_ROWS, CERTIFIED = 6400, 50
_MOST_EPOCHS = 8


@dataclass(frozen=True)
class Hardening:
    """The options of `imkern.harden` and of the command."""

    spelling: bool = True
    training: bool = True
    connections: IMConfig | None = None
    cover: tuple[str, ...] = ("typos",)
    max_cost: float | None = None
    rows: int = TRAINING_ROWS
    epochs: int | None = None
    learning_rate: float | None = None
    attack: int = ROWS
    certify: int = CERTIFIED
    queries: int = QUERIES
    seed: int = 0
    precision: str | None = None
    flag: str | None = added(None, before=None)
    false_positives: float = added(FALSE_POSITIVES, before=FALSE_POSITIVES)
    keep: tuple[str, ...] = added((), before=())

    def __post_init__(self) -> None:
        check_limits(self.attack, self.certify, self.queries)
        check_rate(self.false_positives)
        self.of_training(self.rows)
        if self.keep and not self.spelling:
            raise ImkernError("--keep lists words for spelling to leave, so it needs spelling.")
        if not self.attack:
            raise ImkernError("--attack 0 leaves nothing to judge a stage by. Give 1 or more.")
        check_max_cost(self.max_cost)
        if self.connections is not None and not isinstance(self.connections, IMConfig):
            raise TypeError(f"connections must be an imkern.IMConfig, not {self.connections!r}.")
        if self.connections and not self.training:
            raise ImkernError("IM connections change what a model computes, so they need training.")

    def of_training(self, rows: int) -> Training:
        """The settings for training on that many rows. Fewer rows get more epochs."""
        checked = Training(None, "all", rows=rows)
        usual = min(max(1, round(TRAINING_ROWS / (checked.rows or 1))), _MOST_EPOCHS)
        return Training(
            *(None, "all"),
            adversary="words",
            seed=self.seed,
            epochs=usual if self.epochs is None else self.epochs,
            learning_rate=self.learning_rate,
        )
