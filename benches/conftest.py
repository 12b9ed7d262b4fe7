"""What the suites share: options, turn-taking, and the record that --benchmark-json saves."""

import statistics
from pathlib import Path

import pytest

from benches.machine import DEVICE, record
from imkern.tools.bench.meters import summary, timed


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, help="timed turns of each contender")
    parser.addoption("--data", type=Path, help="sst2/ and advglue/; or real rows are skipped")


@pytest.fixture(scope="session")
def data(pytestconfig):
    return pytestconfig.getoption("data") or pytest.skip("needs --data")


@pytest.fixture
def race(benchmark, pytestconfig):
    """Times `ours`. The rivals take a turn before each round, so a slow spell hits all alike."""

    def run(ours, rivals, rounds):
        samples, order = {name: [] for name in rivals}, list(rivals)

        def turns():
            for name in order:
                samples[name].append(timed(rivals[name], DEVICE)[1])
            order.reverse()

        rounds = pytestconfig.getoption("rounds") or rounds
        benchmark.pedantic(timed, (ours, DEVICE), setup=turns, rounds=rounds)
        benchmark.extra_info["samples"] = {"imkern": benchmark.stats["data"]} | samples
        return {n: statistics.median(s) for n, s in benchmark.extra_info["samples"].items()}

    return run


def pytest_benchmark_update_json(config, benchmarks, output_json):
    """In place of the plugin's record, which has no version of ours and names the host."""
    cases = []
    for case in benchmarks:
        info = dict(case.extra_info)
        times = {name: summary(seconds) for name, seconds in info.pop("samples").items()}
        cases.append({"name": case.name.removeprefix("test_"), **info, "contenders": times})
    output_json.clear()
    output_json.update(record(cases=cases))
