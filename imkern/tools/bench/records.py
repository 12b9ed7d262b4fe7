"""The one form of a benchmark's record.

It names the machine, and has `cases`. Each case has a `name` and `contenders`, and each of those a
`timing.summary`. Any two such records can be compared.
"""

import platform
import re
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import imkern
from imkern.runtime.backends import Device, find_device
from imkern.runtime.compiled.processor import own_target
from imkern.runtime.container import threads

FORMAT = 1
Record = dict[str, Any]


def hardware(device: Device) -> str:
    """A processor under Linux is named without torch, which a serving machine may lack."""
    if str(device) != "cpu" or sys.platform != "linux":
        from imkern.tools.training import machine

        return machine.hardware(find_device(device))
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return f"{names[0] if names else platform.machine()} ({own_target().upper()})"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def record(device: Device, libraries: Iterable[str] = (), /, **results: object) -> Record:
    """`libraries` are those besides torch and transformers on which the results depend."""
    versions = {name: _version(name) for name in ("torch", "transformers", *libraries)}
    return {
        "format": FORMAT,
        "hardware": hardware(device),
        "threads": threads(),
        "versions": {"imkern": imkern.__version__, **versions},
        **results,
    }


def duration(seconds: float | None) -> str:
    """In three digits, or a dash for a time that is not known."""
    if seconds is None:
        return "-"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def spread(noise: float | None) -> str:
    return "-" if noise is None else f"±{noise:.1%}"
