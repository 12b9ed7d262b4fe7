"""What the suites share: options, turn-taking, and the record that --record saves."""

from pathlib import Path

import pytest

from benches.machine import DEVICE, record, save
from imkern.tools.bench.timing import summary, take_turns, timers


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, help="timed turns of each contender")
    parser.addoption("--record", type=Path, help="a file for the times")


@pytest.fixture(scope="session")
def cases(pytestconfig):
    yield (found := [])
    if path := pytestconfig.getoption("record"):
        save(path, record(cases=[case for case in found if "contenders" in case]))


@pytest.fixture
def case(cases, request):
    """The test's entry in the record, to which it may add."""
    cases.append({"name": request.node.name.removeprefix("test_")})
    return cases[-1]


@pytest.fixture
def race(case, pytestconfig):
    """Times `ours` in turns with the rivals, and returns its median."""

    def run(ours, rivals, rounds):
        turns = timers({"imkern": ours} | rivals, DEVICE)
        samples = take_turns(turns, pytestconfig.getoption("rounds") or rounds)
        case["contenders"] = {name: summary(seconds) for name, seconds in samples.items()}
        return case["contenders"]["imkern"]["median_s"]

    return run
