"""The benchmarks' harness, on a clock that moves only when a contender says so."""

import math
from functools import partial
from types import SimpleNamespace

import pytest

from imkern.tools.bench import timing
from imkern.tools.bench.timing import noise, percentile, summary, take_turns, timers


@pytest.fixture
def spent(monkeypatch):
    """A call takes time by appending it."""
    seconds = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    return seconds


def lasting(spent, **seconds):
    return timers({name: partial(spent.append, own) for name, own in seconds.items()})


def test_everyone_has_a_turn_in_each_round_and_the_order_changes(spent):
    samples = take_turns(lasting(spent, a=1, b=2, c=3), rounds=60)
    assert samples == {"a": [1] * 60, "b": [2] * 60, "c": [3] * 60}
    rounds = {tuple(spent[start : start + 3]) for start in range(0, 180, 3)}
    assert {tuple(sorted(order)) for order in rounds} == {(1, 2, 3)}
    assert len(rounds) > 1


@pytest.mark.parametrize(("rounds", "seconds", "runs"), [(1, 0, 1), (1, 11, 3), (5, 11, 5)])
def test_a_further_round_starts_only_if_it_should_end_in_time(spent, rounds, seconds, runs):
    assert take_turns(lasting(spent, a=1, b=2), rounds, seconds)["a"] == [1] * runs


def test_a_contender_that_drops_out_leaves_its_time_to_the_others(spent):
    turns = lasting(spent, fast=1, slow=5)
    samples = take_turns(turns, seconds=10.5, stays=lambda name, _: name == "fast")
    assert samples == {"fast": [1] * 5, "slow": [5]}
    samples = take_turns(turns, seconds=math.inf, stays=lambda name, so_far: sum(so_far[name]) < 7)
    assert samples == {"fast": [1] * 7, "slow": [5] * 2}


@pytest.mark.parametrize(
    ("runs", "percent", "expected"),
    [(29, 90, None), (30, 90, 27), (299, 99, None), (300, 99, 297), (1001, 99, 991)],
)
def test_a_percentile_needs_runs_enough(runs, percent, expected):
    assert percentile(range(runs, 0, -1), percent) == expected


def test_noise_shows_drift_and_not_single_slow_runs():
    assert noise([10, 10, 90] * 5) == 0
    assert noise([8] * 3 + [10] * 9 + [12] * 3) == 0.2
    assert noise([1, 2, 3, 4]) is None


def test_a_rate_counts_the_slow_runs_too():
    found = summary([1, 1, 4], tokens=10, texts=2, samples=True)
    assert (found["median_s"], found["tokens_per_s"], found["texts_per_s"]) == (1, 5, 1)
    assert (found["runs"], found["samples_s"], found["p99_s"]) == (3, [1, 1, 4], None)
