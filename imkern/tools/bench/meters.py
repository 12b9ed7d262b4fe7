"""The peak memory of a call."""

import ctypes
import gc
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def watch_memory(device: torch.device) -> Callable[[], int | None]:
    """Returns a function that gives the peak in bytes above the present level, if it is known.

    On a GPU that is torch's allocations; on Linux, the resident memory of the process.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        level = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - level
    if device.type != "cpu" or sys.platform != "linux":
        return lambda: None
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except (AttributeError, OSError):
        return lambda: None
    level = _resident("VmRSS")
    return lambda: _resident("VmHWM") - level
