"""The compiled module, for the architecture of a GPU."""

from functools import cache
from types import ModuleType

import torch

from imkern.errors import UnavailableError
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
    device = Command(nvcc, ("-std=c++17", "-O3", target, "-Xcompiler=-fPIC,-fvisibility=hidden"))
    sources = [(BINDINGS, Command(cxx, (*HOST_FLAGS, "-O1"))), *((cu, device) for cu in KERNELS)]
    # nvcc links its runtime statically, so only the driver is needed to load the result.
    return Extension(f"imkern_sm_{architecture}", sources, Command(nvcc, (target,)))


def architecture_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def _load(architecture: int) -> ModuleType:
    return extension(architecture).load()


@cache
def library(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        raise UnavailableError("it needs a model on a CUDA device.")
    return _load(architecture_of(device))
