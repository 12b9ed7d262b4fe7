"""The compiled module, for the vector instructions of this processor."""

from functools import cache
from types import ModuleType

import torch

from imkern.kernels.native import HOST_FLAGS, Command, Extension, cxx

# No -ffast-math: `exp` rounds by adding a large constant, and NaN must stay NaN.
FLAGS = (*HOST_FLAGS, "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp")
TARGETS = {
    "avx512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    "avx2": ("-mavx2", "-mfma"),
    "baseline": (),  # 128-bit vectors: NEON or SSE2
}


def own_target() -> str:
    name = torch.backends.cpu.get_cpu_capability().lower()
    return name if name in TARGETS else "baseline"


def extension(target: str) -> Extension:
    command = Command(cxx, FLAGS + TARGETS[target])
    sources = [(source, command) for source in ("cpu/bind_rows.cpp", "cpu/bind_others.cpp")]
    return Extension(f"imkern_{target}", sources, Command(cxx, ("-fopenmp",)))


@cache
def library() -> ModuleType:
    return extension(own_target()).load()
