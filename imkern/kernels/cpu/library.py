"""The compiled module, for the vector instructions of this processor."""

from functools import cache
from types import ModuleType

import torch

from imkern.kernels import native

SOURCE = native.CSRC / "cpu" / "module.cpp"
# No -ffast-math: `exp` rounds by adding a large constant, and NaN must stay NaN.
FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp"),
    *("-shared", "-fPIC", "-fvisibility=hidden"),
)
# By torch's name for what the processor can do. Any other gets 128-bit vectors: NEON or SSE2.
TARGETS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}


@cache
def library() -> ModuleType:
    target = TARGETS.get(torch.backends.cpu.get_cpu_capability(), ())
    return native.load("imkern_cpu", SOURCE, FLAGS + target)
