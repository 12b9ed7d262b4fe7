"""How the native modules for a CPU are built. setup.py reads this too, so it needs no torch."""

import platform

from imkern.runtime.compiled.native import HOST_FLAGS, Command, Extension, cxx

# No -ffast-math: `exp` rounds by adding a large constant, and NaN must stay NaN.
FLAGS = (*HOST_FLAGS, "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp")
TARGETS = {
    "avx512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    "avx2": ("-mavx2", "-mfma"),
    "baseline": (),  # 128-bit vectors: NEON or SSE2
}


def kernels(target: str) -> Extension:
    command = Command(cxx, FLAGS + TARGETS[target])
    sources = [
        (f"cpu/bind_{part}.cpp", command) for part in ("rows", "others", "packed", "program")
    ]
    return Extension(f"imkern_{target}", sources, Command(cxx, ("-fopenmp",)))


def decoder() -> Extension:
    command = Command(cxx, (*HOST_FLAGS, "-O2"))
    return Extension("imkern_text", [("text/bind.cpp", command)], Command(cxx, ()))


def for_wheel() -> list[Extension]:
    """All that any processor of this machine's architecture needs."""
    targets = TARGETS if platform.machine().lower() in ("x86_64", "amd64") else ["baseline"]
    return [decoder(), *map(kernels, targets)]
