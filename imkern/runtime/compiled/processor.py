"""This processor: the compiled module for its vectors, and the instructions of its products."""

import ctypes
import os
import platform
import warnings
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from imkern.runtime.compiled import extensions

# For each precision, best first, with the processor's capabilities that each needs, as torch names
# them. The last of each runs anywhere. Winograd's rule needs adders that are idle while the
# multipliers work. Zen has those, and only AMD's processors have SSE4a.
_ZEN = "sse4a avx512_vnni"
INSTRUCTIONS = {
    "fp32": {"winograd_fp32": _ZEN, "fp32": ""},
    "bf16": {"amx_bf16": "amx_bf16", "avx512_bf16": "avx512_bf16", "portable_bf16": ""},
    "int16": {
        "winograd_int16": _ZEN,
        "avx512_vnni_int16": "avx512_vnni",
        "avx_vnni_int16": "avx_vnni",
        "avx2_int16": "avx2",
        "portable_int16": "",
    },
    "int8": {
        "amx_int8": "amx_int8",
        "winograd_int8": _ZEN,
        "avx512_vnni": "avx512_vnni",
        "avx_vnni": "avx_vnni",
        "avx2": "avx2",
        "dot": "dot",
        "portable_int8": "",
    },
}
WINOGRAD_WIDTH = 256  # with fewer inputs or outputs, the rule saves less than its rows cost
_OMP_PAUSE_SOFT = 1


@cache
def capabilities() -> set[str]:
    """Linux lists them. Elsewhere torch is asked."""
    if platform.system() != "Linux":
        import torch

        return {name for name, present in torch.cpu.get_capabilities().items() if present}
    with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return set(listed.replace("asimddp", "dot").split())


def own_target() -> str:
    """The widest vectors that run here, unless torch's ATEN_CPU_CAPABILITY names narrower ones."""
    widest = os.environ.get("ATEN_CPU_CAPABILITY") or "avx512"
    names = [*extensions.TARGETS]
    return next(
        name
        for name in names[names.index(widest) if widest in names else -1 :]
        if {flag.removeprefix("-m") for flag in extensions.TARGETS[name]} <= capabilities()
    )


@cache
def library() -> ModuleType:
    # The first libgomp that is loaded serves both torch and us. torch was tested with its own, and
    # the system may have none.
    if (torch := find_spec("torch")) and torch.origin:
        for own in Path(torch.origin).parent.glob("lib/libgomp.so.1"):
            ctypes.CDLL(str(own))
    module = extensions.kernels(own_target()).load()
    # A forked child has none of OpenMP's threads, and GNU's runtime would wait for them for ever.
    # Paused, it ends them, and both processes start new ones when they need them.
    if pause := getattr(ctypes.CDLL(module.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _OMP_PAUSE_SOFT))
    return module


def usable(precision: str) -> list[str]:
    """The kinds of instruction that this build has and this processor runs, best first."""
    kinds, built = INSTRUCTIONS[precision], library().packed
    found = (name for name, needs in kinds.items() if capabilities().issuperset(needs.split()))
    return [n for n in found if hasattr(built, n) and ("amx" not in n or built.enable_amx())]


@cache
def native_instructions(precision: str, winograd: bool = True) -> str | None:
    """The best that gives a small product's right answer here. Being cached, it warns once."""
    for name in usable(precision)[:-1]:
        if "winograd" in name and not winograd:
            continue
        if getattr(library().packed, name).trial_error(35, 250, 70) < 1e-5:
            return name
        _warn(f"imkern's {name} product gives a wrong answer on this processor, and is not used.")
    return None


@cache
def best(precision: str, winograd: bool = True) -> str:
    if (native := native_instructions(precision, winograd)) is None and precision != "fp32":
        _warn(f"imkern has no {precision} instructions for this processor, and emulates them.")
    return native or usable(precision)[-1]


def for_attention(precision: str, position_tables: bool = False) -> str:
    """Attention's instructions: any native 16 bits that are as exact as the products.

    DeBERTa's position tables are multiplied only in floats.
    """
    in_bf16 = precision in ("bf16", "int8") and native_instructions("bf16")
    in_int16 = "int" in precision and not position_tables and native_instructions("int16", False)
    return in_bf16 or in_int16 or "fp32"


def _warn(problem: str) -> None:
    warnings.warn(f"{problem} That is slower.", RuntimeWarning, stacklevel=1)
