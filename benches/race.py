"""Contenders that take turns on a CPU, and the records of their times.

A contender is named by its runtime, its precision and perhaps a variant: "OpenVINO, int8, dynamic".
"""

import ctypes
import re
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benches.machine import record, save
from imkern.tools.bench.floor import prepacked
from imkern.tools.bench.timing import SETTLE_SECONDS, seconds_of, summary, take_turns

CPU = torch.device("cpu")
CLOSE = 1.25  # a rival within this factor of the fastest at its width takes every turn
MOST_ROUNDS = 9  # in a run, so that short cases leave their time to long ones
PEAK = "the peak rate"
TURN_SECONDS = 0.03  # a shorter call is repeated, as if in use, and its first time is dropped
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def add_options(parser, seconds=None, runs=3):
    add = parser.add_argument
    add("data", type=Path, help="with train.tsv and dev.tsv in sst2/ and rte/")
    add("cache", type=Path, help="for the rivals' exported and compiled models")
    add("--prepare", action="store_true", help="fill the cache, and time nothing")
    add("--out", type=Path, help="a folder for the records")
    add("--runs", type=int, default=runs)
    if seconds:
        add(
            "--seconds", type=float, default=seconds, help="in all, if every run's first round fits"
        )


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
        seconds.append(seconds_of(call))
    return median(seconds[1:] or seconds)


def peak_gflops(size=768):
    """oneDNN's rate for an fp32 product in the cache. It falls when the machine is busy."""
    rows, weight = torch.randn(2, size, size)
    return 2e-9 * size**3 / turn(prepacked(weight, rows))


def _stays(name, samples, once):
    """After the first round, only the close contenders go on."""
    if name in once or len(samples[name]) >= MOST_ROUNDS:
        return False
    if name == PEAK or runtime_of(name) == "imkern":
        return True
    rivals = rivals_of(name, samples.keys() - {PEAK})
    return min(samples[name]) <= CLOSE * min(min(samples[rival]) for rival in rivals)


def race(cases, runs, deadline, once=()):
    """Times each case's calls, which are warm. Those named in `once` get one turn in a run.

    Returns a record's fields. Each list in them has one figure for each run.
    """
    found, rates, left = {case: [] for case in cases}, [], runs * len(cases)
    for _ in range(runs):
        measured = []
        for case, calls in cases.items():
            turns = {name: partial(turn, call) for name, call in calls.items()}
            share, stays = (deadline - time.monotonic()) / left, partial(_stays, once=once)
            samples = take_turns(turns | {PEAK: peak_gflops}, seconds=share, stays=stays)
            measured += samples.pop(PEAK)
            found[case].append(samples)
            left -= 1
        rates.append(median(measured))
    entries = [
        {"name": case, "contenders": {name: _entry([run[name] for run in own]) for name in own[0]}}
        for case, own in found.items()
    ]
    return {"peak_gflops": rates, "cases": entries}


def _entry(runs):
    turns = [seconds for run in runs for seconds in run]
    return summary(turns) | {"run_medians_s": [*map(median, runs)]}


def milliseconds_of(results):
    """For each case and contender, the median of each run."""
    return {
        case["name"]: {
            name: [1e3 * seconds for seconds in entry["run_medians_s"]]
            for name, entry in case["contenders"].items()
        }
        for case in results["cases"]
    }


def report(name, folder, **results):
    """Prints our least leads, and saves the record."""
    print(f"{name}: at {[*map(round, results['peak_gflops'])]} GFLOP/s")
    for case, times in milliseconds_of(results).items():
        leads = (
            f"{precision_of(ours)} {median(times[ours]):.4g} ms, "
            f"{least_lead(times, ours, rivals):.2f}×"
            for ours in times
            if ours == f"imkern, {precision_of(ours)}" and (rivals := rivals_of(ours, times))
        )
        print(f"  {case}: {'; '.join(leads)}", flush=True)
    if folder:
        save(folder / f"{name}.json", record(**results))
