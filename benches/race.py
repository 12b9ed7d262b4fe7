"""Contenders that take turns on a CPU, and the records of their times.

A contender is named by its runtime, its precision and perhaps a variant: "OpenVINO, int8, dynamic".
"""

import ctypes
import json
import re
import time
from pathlib import Path
from statistics import median

import torch

from benches.machine import record
from imkern.tools.bench.floor import prepacked
from imkern.tools.bench.meters import timed

CPU = torch.device("cpu")
CLOSE = 1.25  # a rival within this factor of the fastest at its width takes every turn
SETTLE_SECONDS = 0.01  # until the last contender's threads have stopped spinning
TURN_SECONDS = 0.03  # a shorter call is repeated, as if in use, and its first time is dropped
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def add_options(parser, seconds):
    add = parser.add_argument
    add("data", type=Path, help="with train.tsv and dev.tsv in sst2/ and rte/")
    add("cache", type=Path, help="for the rivals' exported and compiled models")
    add("--prepare", action="store_true", help="fill the cache, and time nothing")
    add("--out", type=Path, help="a folder for the records")
    add("--runs", type=int, default=3)
    add("--seconds", type=float, default=seconds, help="in all, if every run's first round fits")


def runtime_of(name):
    return name.split(", ")[0]


def precision_of(name):
    return name.split(", ")[1]


def bits(precision):
    return int(re.sub(r"\D", "", precision))


def rivals_of(name, names):
    """The other runtimes' settings of the same width, so that int16 meets bf16."""
    same = [other for other in names if bits(precision_of(other)) == bits(precision_of(name))]
    return [other for other in same if runtime_of(other) != "imkern"]


def least_lead(times, ours, rivals):
    """The fastest rival's time over ours, in the run where that is least."""
    fastest = [min(run) for run in zip(*(times[name] for name in rivals), strict=True)]
    return min(theirs / own for theirs, own in zip(fastest, times[ours], strict=True))


def keep_freed_memory():
    """torch's guide advises an allocator that does. Without it, rivals pay for page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def turn(call):
    time.sleep(SETTLE_SECONDS)
    seconds = []
    while sum(seconds) < TURN_SECONDS:
        seconds.append(timed(call, CPU)[1])
    return median(seconds[1:] or seconds)


def peak_gflops(size=768):
    """oneDNN's rate for an fp32 product in the cache. It falls when the machine is busy."""
    rows, weight = torch.randn(2, size, size)
    return 2e-9 * size**3 / turn(prepacked(weight, rows))


def _contending(samples, once):
    least = {name: min(seconds) for name, seconds in samples.items()}

    def is_close(name):
        return least[name] <= CLOSE * min(least[rival] for rival in rivals_of(name, least))

    return [
        name
        for name in least
        if name not in once and (runtime_of(name) == "imkern" or is_close(name))
    ]


def _run(cases, deadline, once):
    """A round of everyone, and then as many rounds of the close contenders as there is time for."""
    samples = {case: {name: [] for name in calls} for case, calls in cases.items()}
    orders, rates = {case: list(calls) for case, calls in cases.items()}, []
    while True:
        for case, order in orders.items():
            rates.append(peak_gflops())
            for name in order:
                samples[case][name].append(turn(cases[case][name]))
        step = (-1) ** len(rates[:: len(cases)])  # so that none always follows the same one
        orders = {case: _contending(samples[case], once)[::step] for case in cases}
        needed = sum(
            SETTLE_SECONDS + max(samples[case][name][-1], TURN_SECONDS)
            for case, order in orders.items()
            for name in order
        )
        if time.monotonic() + needed > deadline:
            return samples, median(rates)


def race(cases, runs, deadline, once=()):
    """Times each case's calls, which are warm. Those named in `once` get one turn in a run.

    Returns a record's fields. Each list in them has one figure for each run.
    """
    times = {case: {name: [] for name in calls} for case, calls in cases.items()}
    rates, rounds = [], []
    for left in range(runs, 0, -1):
        now = time.monotonic()
        samples, rate = _run(cases, now + (deadline - now) / left, once)
        for case, found in samples.items():
            for name, seconds in found.items():
                times[case][name].append(1e3 * median(seconds))
        rates.append(rate)
        rounds.append(max(map(len, found.values())))
    return {"peak_gflops": rates, "rounds": rounds, "ms": times}


def report(name, folder, **results):
    """Prints our least leads, and saves the record with four digits and a line for each list."""
    print(f"{name}: {results['rounds']} rounds at {[*map(round, results['peak_gflops'])]} GFLOP/s")
    for case, times in results["ms"].items():
        leads = (
            f"{precision_of(ours)} {median(times[ours]):.4g} ms, "
            f"{least_lead(times, ours, rivals):.2f}×"
            for ours in times
            if ours == f"imkern, {precision_of(ours)}" and (rivals := rivals_of(ours, times))
        )
        print(f"  {case}: {'; '.join(leads)}", flush=True)
    if folder:
        text = json.dumps(record(**results))
        rounded = json.loads(text, parse_float=lambda digits: float(f"{float(digits):.4g}"))
        lines = json.dumps(rounded, indent=1)
        folder.mkdir(parents=True, exist_ok=True)
        compact = re.sub(r"\[[^]]*]", lambda found: json.dumps(json.loads(found[0])), lines)
        (folder / f"{name}.json").write_text(compact + "\n")
