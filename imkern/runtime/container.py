"""The limits that Linux's control groups set for this process, and the threads that suit them."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from types import ModuleType

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_PROCESSORS = Path("/sys/devices/system/cpu")
_TORCH_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS"


def _numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group from this process's upwards that sets a limit.

    Version 2 of control groups has one tree, whose controller is "".
    """
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    entries = (line.split(":", 2) for line in lines)
    own = next((path for _, names, path in entries if controller in names.split(",")), "/")
    for group in (start := PurePosixPath(own.lstrip("/"))), *start.parents:
        with suppress(OSError):
            words = " ".join((_ROOT / controller / group / file).read_text() for file in files)
            if all(map(str.isdecimal, words.split())):  # and not "max" or -1
                yield [*map(int, words.split())]


def memory_limit() -> int | None:
    found = *_numbers("", "memory.max"), *_numbers("memory", "memory.limit_in_bytes")
    return min((limit for (limit,) in found), default=None)


def cpu_quota() -> int | None:
    """The quota in cores, if it is below the machine's. It rounds down: waiting threads spin."""
    found = *_numbers("", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    cores = (max(quota // period, 1) for quota, period in found)
    return min((count for count in cores if count < len(os.sched_getaffinity(0))), default=None)


def use_threads(count: int) -> None:
    """Sets the threads of the kernels, torch and the tokenizers, loaded yet or not."""
    os.environ.update(dict.fromkeys((*_TORCH_VARIABLES, "RAYON_NUM_THREADS"), str(count)))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def quota_to_follow() -> int | None:
    """The CPU quota, which torch ignores. None if the environment sets the number of threads."""
    return None if any(map(os.environ.get, _TORCH_VARIABLES)) else cpu_quota()


@cache
def follow_quota(torch: ModuleType) -> None:
    """Lowers torch's threads to the quota, unless the program called `torch.set_num_threads`."""
    if (quota := quota_to_follow()) is None:
        return
    # torch keeps no record of that call, so any count of cores or hardware threads is its default.
    allowed = len(os.sched_getaffinity(0))
    unchosen = torch.get_num_interop_threads(), allowed, allowed // 2
    if quota < torch.get_num_threads() in unchosen:
        torch.set_num_threads(quota)


def threads() -> int:
    """For the CPU's kernels: torch's number once it is imported, and until then one like it."""
    if hasattr(torch := sys.modules.get("torch"), "get_num_threads") and torch:
        follow_quota(torch)
        return int(torch.get_num_threads())
    chosen = (os.environ.get(name, "").partition(",")[0].strip() for name in _TORCH_VARIABLES)
    return next(filter(None, map(int, filter(str.isdecimal, chosen))), 0) or _cores()


@cache
def _cores() -> int:
    """That this process may use, within its quota. A core's hardware threads count as one."""
    allowed = os.sched_getaffinity(0)
    lists = (_PROCESSORS / f"cpu{number}/topology/thread_siblings_list" for number in allowed)
    cores = len({file.read_text() if file.exists() else file for file in lists})
    return min(cores, cpu_quota() or cores)
