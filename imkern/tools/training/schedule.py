"""Which rows each step sees. It is a function of the seed alone, so a run can resume anywhere."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from imkern.errors import ImkernError

_WARM_UP = 0.1  # of the steps


class MicroBatch(NamedTuple):
    step: int
    rows: list[int]
    share: float  # of its step's rows
    seed: int  # makes dropout and an adversary's noise independent of the number of processes


def subset(count: int, size: int | None, seed: int) -> list[int]:
    """`size` of `count` row numbers. With one seed, a smaller subset lies within a larger one."""
    if size is not None and size > count:
        raise ImkernError(f"A subset of {size} rows was asked for, and the data has {count}.")
    return sorted(np.random.default_rng(seed).permutation(count)[:size].tolist())


@dataclass(frozen=True)
class Schedule:
    rows: int
    epochs: int
    batch_size: int
    parts: int  # micro-batches in a step
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def rate(self, step: int) -> float:
        """The learning rate's factor: a linear rise, then a linear fall."""
        rise = int(_WARM_UP * self.steps)
        return min((step + 1) / (rise + 1), (self.steps - step) / (self.steps - rise))

    def micro_batches(self, start: int, rank: int, processes: int) -> Iterator[MicroBatch]:
        """The micro-batches that process `rank` runs, from step `start` on."""
        for step in range(start, self.steps):
            epoch, within = divmod(step, self.steps_per_epoch)
            if step == start or within == 0:
                order = np.random.default_rng([self.seed, epoch + 1]).permutation(self.rows)
            batch = order[within * self.batch_size :][: self.batch_size].tolist()
            for part in range(rank, self.parts, processes):
                rows = batch[part :: self.parts]
                seed = int(np.random.SeedSequence([self.seed, step, part]).generate_state(1)[0])
                # A process with no rows still has to join the others' all-reduce.
                yield MicroBatch(step, rows or batch[:1], len(rows) / len(batch), seed)
