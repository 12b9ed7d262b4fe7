"""The harness of every benchmark: contenders take turns, and their samples are summed up."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, pairwise
from statistics import fmean, median
from typing import Any, TypeVar

from imkern.runtime import container
from imkern.runtime.backends import Device, device_type

Name = TypeVar("Name")
Result = TypeVar("Result")
Call = Callable[[], object]

PERCENTILES = 90, 99
SETTLE_SECONDS = 0.01  # after a turn, until its threads have stopped spinning
# If this many runs are expected past a percentile, the chance of meeting none there is 5%.
_RUNS_PAST = 3
# The range of this many independent figures holds their true median with a chance of 94%.
_STRETCHES = 5


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """The tokenizers keep the threads that they started with."""
    before = container.threads()
    container.use_threads(count)
    try:
        yield
    finally:
        container.use_threads(before)


def timed(call: Callable[[], Result], device: Device = "cpu") -> tuple[Result, float]:
    """Returns the call's result and its seconds, with all the work that it leaves on `device`."""

    def now() -> float:
        if device_type(device) != "cpu":
            import torch

            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    result = call()
    return result, now() - start


def seconds_of(call: Call, device: Device = "cpu") -> float:
    return timed(call, device)[1]


def timers(calls: Mapping[Name, Call], device: Device = "cpu") -> dict[Name, Callable[[], float]]:
    """For `take_turns`: each turn is one call, and gives its seconds."""
    return {name: partial(seconds_of, call, device) for name, call in calls.items()}


def take_turns(
    turns: Mapping[Name, Callable[[], Result]],
    rounds: int = 1,
    seconds: float = 0,
    stays: Callable[[Name, dict[Name, list[Result]]], bool] = lambda name, samples: True,
) -> dict[Name, list[Result]]:
    """Returns what each contender's turns gave. Warm the contenders up first.

    A slow spell of the machine then hits all alike. Each round has a new order, so that none
    always inherits the same one's caches.

    Args:
        turns: For each contender, a function that takes one turn and returns its sample.
        rounds: At least this many are run,
        seconds: and more, while the next one is expected to end within this time.
        stays: After each round, whether a contender goes on, given everyone's samples so far.
    """
    samples: dict[Name, list[Result]] = {name: [] for name in turns}
    order, deadline, shuffler = [*turns], time.perf_counter() + seconds, random.Random()
    for done in count(1):
        shuffler.shuffle(order)
        took = {}
        for name in order:
            sample, took[name] = timed(turns[name])
            samples[name].append(sample)
        order = [name for name in order if stays(name, samples)]
        next_end = time.perf_counter() + sum(took[name] for name in order)
        if not order or (done >= rounds and next_end >= deadline):
            break
    return samples


def runs_for(percent: int) -> int:
    """The fewest runs that show a percentile."""
    return math.ceil(100 * _RUNS_PAST / (100 - percent))


def percentile(samples: Sequence[float], percent: int) -> float | None:
    """By the nearest rank. None if the runs are too few to show it."""
    if len(samples) < runs_for(percent):
        return None
    return sorted(samples)[math.ceil(percent * len(samples) / 100) - 1]


def noise(samples: Sequence[float]) -> float | None:
    """How far the median moved during the run, as a share of it. None for too few samples.

    It is half the range of the medians of five successive stretches. Neighbouring samples share
    the machine's load, so an interval from single samples would be far too narrow.
    """
    if len(samples) < _STRETCHES:
        return None
    ends = (len(samples) * number // _STRETCHES for number in range(_STRETCHES + 1))
    medians = [median(samples[start:end]) for start, end in pairwise(ends)]
    return (max(medians) - min(medians)) / 2 / median(samples)


def summary(
    seconds: Sequence[float],
    tokens: float | None = None,
    texts: float | None = None,
    *,
    samples: bool = False,
) -> dict[str, Any]:
    """One contender's entry in a record. `tokens` and `texts` are those of an average run."""
    counts = {"tokens_per_s": tokens, "texts_per_s": texts}
    return {
        "runs": len(seconds),
        "median_s": median(seconds),
        **{f"p{percent}_s": percentile(seconds, percent) for percent in PERCENTILES},
        "noise": noise(seconds),
        **{name: amount / fmean(seconds) for name, amount in counts.items() if amount},
        **({"samples_s": [*seconds]} if samples else {}),
    }
