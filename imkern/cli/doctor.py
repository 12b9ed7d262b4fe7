"""Show versions, devices and which back ends work; fail if one that should does not."""

import argparse
import platform
import sys
from importlib import metadata
from typing import TYPE_CHECKING, Any

import imkern
from imkern.cli import options
from imkern.errors import UnavailableError
from imkern.runtime import backends
from imkern.runtime.blocks.block import LayerSettings
from imkern.runtime.blocks.post_norm import PostNorm
from imkern.runtime.compiled import native, processor
from imkern.runtime.solvers import solver_for
from imkern.runtime.solvers.config import IMConfig

if TYPE_CHECKING:
    import torch

_PACKAGES = ("torch", "triton", "transformers", "pybind11", "ninja", "peft", "onnxruntime")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _try(name: str, device: "torch.device") -> str:
    """Builds the back end if need be, and runs a small connection forward and backward."""
    import torch

    from imkern.on_torch.autograd import first_use
    from imkern.on_torch.autograd.layer import Layer
    from imkern.on_torch.engine.checks import inference, inference_in_int8

    shapes = [(64, 64), (64,)] * 6 + [(64,)] * 4
    tensors = [torch.empty(shape, device="meta") for shape in shapes]
    settings = LayerSettings(1, (1e-12, 1e-12), (0, 0, 0))
    solver = solver_for(IMConfig(solver="polyak", steps=1))
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    layer = Layer(PostNorm, settings, tensors, solver, name, dtype)
    try:
        kernels = backends.load(name, device)
        if device.type == "cpu" and name == "triton":
            return "runs in Triton's interpreter"
        for use in (inference, first_use.backward, *[inference_in_int8] * (device.type == "cuda")):
            if problem := first_use.mismatch(layer, kernels, device, use):
                return f"gives a wrong answer: {problem}"
    except Exception as error:  # whatever it is, showing it is this command's job
        return str(error)
    return "works"


def _should_work(name: str, device: "torch.device") -> bool:
    """True for `torch`, the device's own back end, and `cuda` given nvcc and a recent card."""
    import torch

    if device.type == "cpu":
        return name in ("torch", "cpu")
    if name != "cuda":
        return name == "torch" or (name == "triton" and sys.platform == "linux")
    try:
        native.nvcc()
    except UnavailableError:
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor >= native.OLDEST_GPU


def run(args: argparse.Namespace) -> int:
    import torch

    from imkern.tools.training.machine import hardware

    versions = {"imkern": imkern.__version__, "python": platform.python_version()}
    versions |= {package: _version(package) for package in _PACKAGES}
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    found = {
        device: {name: _try(name, device) for name in backends.NAMES}
        for device in (torch.device("cpu"), *gpus)
    }
    devices = {f"{device}: {hardware(device)}": states for device, states in found.items()}
    broken = [
        f"{name} on {device}"
        for device, states in found.items()
        for name, state in states.items()
        if state != "works" and _should_work(name, device)
    ]
    if broken:
        print(f"These back ends should work, and do not: {', '.join(broken)}.", file=sys.stderr)
    setup = {
        "cache": str(native.cache_root()),
        "threads": torch.get_num_threads(),
        "gpus": len(gpus),
    }
    if next(iter(devices.values()))["cpu"] == "works":
        setup |= {f"frozen {name}": processor.best(name) for name in processor.INSTRUCTIONS}
    record = {"format": 1, "versions": versions, **setup, "devices": devices, "broken": broken}
    sections: dict[str, Any] = {"Versions": versions, "Set-up": setup, **devices}
    lines = []
    for title, rows in sections.items():
        lines += [title, *(f"  {name:<14}{value}" for name, value in rows.items())]
    options.show(args, record, "\n".join(lines))
    return int(bool(broken))
