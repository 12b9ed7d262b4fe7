"""Timing every setting, and finding the best one within the user's limits."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, median
from typing import Any, Self

from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.progress import progress_bar
from imkern.tools.bench import timing
from imkern.tools.bench.serving.changes import Changes, changes, texts_to_compare
from imkern.tools.bench.serving.traffic import Traffic, answers

P99_RUNS = timing.runs_for(99)
_TURNS = 10  # into which a setting's time is divided
_MOST_RUNS = 10 * P99_RUNS
_CONFIRMING = 15  # times a setting's seconds, for the best one's p99 to get its runs


@dataclass(frozen=True)
class Contender:
    runtime: str
    precision: str
    # It is called with torch's threads set, since some runtimes fix theirs as they load.
    load: Callable[[], TextModel]

    @classmethod
    def of(cls, runtime: str, precision: str, model: TextModel) -> Self:
        """For a model that takes whatever threads are set when it is called."""
        return cls(runtime, precision, lambda: model)

    @property
    def name(self) -> str:
        return f"{self.runtime}, {self.precision}"


@dataclass(frozen=True)
class Limits:
    p99_s: float
    changed: float  # a share of the answers


@dataclass(eq=False)
class Setting:
    contender: Contender
    threads: int
    batch_size: int
    model: TextModel
    changes: Changes
    seconds: list[float] = field(default_factory=list)  # of each batch
    tokens: list[int] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        return timing.summary(self.seconds, fmean(self.tokens), self.batch_size, samples=True)

    @property
    def rate(self) -> float:
        """In texts a second."""
        return self.batch_size / fmean(self.seconds)

    def is_too_slow(self, limits: Limits) -> bool:
        """That can be known from fewer runs than p99 itself needs."""
        late = sum(seconds > limits.p99_s for seconds in self.seconds)
        return late > max(len(self.seconds), P99_RUNS) // 100 or median(self.seconds) > limits.p99_s

    def changes_too_much(self, limits: Limits) -> bool:
        return self.changes.share > limits.changed


def fastest(settings: Iterable[Setting]) -> Setting | None:
    return max(settings, key=lambda setting: setting.rate, default=None)


def best(settings: Iterable[Setting], limits: Limits) -> Setting | None:
    return fastest(
        setting
        for setting in settings
        if not (setting.is_too_slow(limits) or setting.changes_too_much(limits))
    )


def settings_of(
    contenders: Sequence[Contender],
    reference: TextModel,
    traffic: Traffic,
    thread_counts: Sequence[int],
    batch_sizes: Sequence[int],
) -> list[Setting]:
    """Every combination, not yet timed, with how its answers differ from those of `reference`."""
    texts, settings = texts_to_compare(traffic), []
    truth, most_tokens = answers(reference, texts), max(batch_sizes) * max(traffic.tokens)
    for contender in progress_bar("Comparing answers", unit="model", iterable=contenders):
        models = {}
        for threads in thread_counts:
            with timing.on_threads(threads):
                models[threads] = contender.load()
        (model := models[max(models)]).runner.warm_up(min(model.batch_tokens, most_tokens))
        found = changes(reference.head, truth, answers(model, texts))
        settings += [
            Setting(contender, threads, size, model, found)
            for threads, model in models.items()
            for size in batch_sizes
        ]
    return settings


def _turns(setting: Setting, traffic: Traffic, runs: int, seconds: float) -> Iterator[None]:
    """Each step times at least `runs` more batches, and goes on for `seconds`."""
    batches, shortest = traffic.batches(setting.batch_size), traffic.shortest
    warming = next(traffic.batches(setting.batch_size))[0]  # its workspace is made then
    while True:
        with timing.on_threads(setting.threads):
            time.sleep(timing.SETTLE_SECONDS)
            answers(setting.model, warming)
            warming, spent = [shortest], 0.0  # which brings its weights back into the cache
            for done, (texts, tokens) in enumerate(batches, 1):
                setting.seconds.append(timing.seconds_of(partial(answers, setting.model, texts)))
                setting.tokens.append(tokens)
                spent += setting.seconds[-1]
                if done >= runs and (spent >= seconds or done >= _MOST_RUNS // _TURNS):
                    break
        yield


def measure(
    settings: Sequence[Setting], traffic: Traffic, limits: Limits, runs: int, seconds: float
) -> None:
    """Times each setting for `seconds` and at least `runs` batches, in turns with the others.

    The best one then goes on until its p99 is known. If that proves too slow, the next one does.
    """
    one_turn = math.ceil(runs / _TURNS), seconds / _TURNS
    turns = {setting: partial(next, _turns(setting, traffic, *one_turn)) for setting in settings}
    with progress_bar("Timing", _TURNS * len(settings), "turn") as bar:

        def stays(setting: Setting, samples: object) -> bool:
            bar.update()
            has_time = sum(setting.seconds) < seconds and len(setting.seconds) < _MOST_RUNS
            return has_time or len(setting.seconds) < runs

        timing.take_turns(turns, seconds=math.inf, stays=stays)
    left = _CONFIRMING * seconds
    with progress_bar("Confirming p99", P99_RUNS, "run") as bar:
        while left > 0 and (leader := best(settings, limits)) and len(leader.seconds) < P99_RUNS:
            bar.update(len(leader.seconds) - bar.n)
            left -= timing.seconds_of(turns[leader])
