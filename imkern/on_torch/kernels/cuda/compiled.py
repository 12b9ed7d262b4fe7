"""The compiled module, for the architecture of a GPU."""

from contextlib import suppress
from functools import cache
from types import ModuleType

import torch

from imkern.errors import UnavailableError
from imkern.on_torch.kernels.triton.launch import EARLY_START
from imkern.runtime.compiled.native import (
    CSRC,
    HOST_FLAGS,
    OLDEST_GPU,
    Command,
    Extension,
    cxx,
    nvcc,
)

KERNELS = tuple(sorted(f"cuda/{file.name}" for file in CSRC.glob("cuda/*.cu")))
BINDINGS = "cuda/bind.cpp"


def extension(architecture: int) -> Extension:
    if architecture < OLDEST_GPU:
        raise UnavailableError(f"it needs sm_{OLDEST_GPU} or later, not sm_{architecture}.")
    target = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    early = f"-DIMKERN_STARTS_EARLY={int(architecture >= EARLY_START)}"
    flags = "-std=c++17", "-O3", target, early, "-Xcompiler=-fPIC,-fvisibility=hidden"
    device = Command(nvcc, flags)
    sources = [(BINDINGS, Command(cxx, (*HOST_FLAGS, "-O1"))), *((cu, device) for cu in KERNELS)]
    # nvcc links its runtime statically, so only the driver is needed to load the result.
    return Extension(f"imkern_sm_{architecture}", sources, Command(nvcc, (target,)))


def architecture_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def is_offered(device: torch.device) -> bool:
    """Whether this card's module has been built, or nvcc is there to build it."""
    if device.type != "cuda" or torch.version.hip:
        return False
    with suppress(UnavailableError):
        return extension(architecture_of(device)).path.exists() or bool(nvcc())
    return False


@cache
def _load(architecture: int) -> ModuleType:
    return extension(architecture).load()


@cache
def library(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        raise UnavailableError("it needs a model on a CUDA device.")
    return _load(architecture_of(device))
