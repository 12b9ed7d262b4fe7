"""Show versions, devices, which back ends work and why the others do not."""

import argparse
import json
import platform
from importlib import metadata
from typing import TYPE_CHECKING, Any

import imkern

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
    """Builds the back end if need be, and runs one of its kernels."""
    import torch

    from imkern.kernels import backends

    try:
        z = torch.linspace(-3, 3, 64, device=device)[None]
        right = torch.allclose(
            backends.load(name, device).gelu(z), torch.nn.functional.gelu(z), atol=1e-6
        )
    except Exception as error:  # whatever it is, showing it is this command's job
        return str(error)
    return "works" if right else "gives a wrong answer"


def run(args: argparse.Namespace) -> int:
    import torch

    from imkern.kernels import backends, native
    from imkern.kernels.cpu import packed
    from imkern.tasks.bench.meters import hardware

    versions = {"imkern": imkern.__version__, "python": platform.python_version()}
    versions |= {package: _version(package) for package in _PACKAGES}
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = {
        f"{device}: {hardware(device)}": {name: _try(name, device) for name in backends.NAMES}
        for device in (torch.device("cpu"), *gpus)
    }
    setup = {
        "cache": str(native.cache_root()),
        "threads": torch.get_num_threads(),
        "gpus": len(gpus),
    }
    if next(iter(devices.values()))["cpu"] == "works":
        setup |= {f"frozen {name}": packed.best(name) for name in ("bf16", "int8")}
    if args.json:
        print(
            json.dumps({"format": 1, "versions": versions, **setup, "devices": devices}, indent=1)
        )
        return 0
    sections: dict[str, Any] = {"Versions": versions, "Set-up": setup, **devices}
    for title, rows in sections.items():
        print(title, *(f"  {name:<14}{value}" for name, value in rows.items()), sep="\n")
    return 0
