"""Compiling for a GPU that is not there."""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from imkern.errors import UnavailableError
from imkern.on_torch.kernels.triton import launch
from imkern.runtime.compiled.native import cxx

_DRIVER = "libcuda.so.1"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


@dataclass
class Compiled:
    kernels: dict[str, Any] = field(default_factory=dict)  # by hash
    launches: list[tuple[int, ...]] = field(default_factory=list)  # their grids


@contextmanager
def compiling_for(architecture: int) -> Iterator[Compiled]:
    """Within the block, a launch on meta tensors compiles its kernel into Triton's cache.

    Triton's own launcher specialises each call, so a GPU later asks for just these binaries.
    """
    if launch.INTERPRETED:
        raise UnavailableError("Triton compiles nothing while TRITON_INTERPRET is set.")
    compiled, run = Compiled(), triton.JITFunction.run

    def warm_up(self: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled.kernels[kernel.hash] = kernel
        compiled.launches.append(grid)

    absent = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",  # Triton keeps kernels by this
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    launch.architecture.cache_clear()
    with (
        patch.object(triton.JITFunction, "run", warm_up),
        patch.object(triton.runtime.driver, "_active", absent),
    ):
        yield compiled


@contextmanager
def stand_in_driver(
    status: int = _NO_DEVICE, definitions: Mapping[str, str] = {}
) -> Iterator[None]:
    """Within the block, the linker finds a libcuda.so.1 that belongs to this process alone.

    Its functions return `status`, unless `definitions` has their parameters and body in C.
    It stays loaded, so the process cannot use a GPU afterwards.
    """
    header = Path(driver.include_dirs[0], "cuda.h").read_text(encoding="utf-8")
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    empty = f"() {{ return {status}; }}"
    source = "".join(f'extern "C" int {name}{definitions.get(name, empty)}\n' for name in names)
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, _DRIVER))
        options = ["-shared", "-fPIC", f"-Wl,-soname,{_DRIVER}", "-xc++", "-", "-o", library]
        subprocess.run([*cxx(), *options], input=source, text=True, check=True)
        ctypes.CDLL(library)
        searched = filter(None, (folder, os.environ.get("LIBRARY_PATH")))
        with patch.dict(os.environ, LIBRARY_PATH=os.pathsep.join(searched)):
            yield


def build_launchers(compiled: Compiled) -> None:
    """The host code that Triton would compile at a first launch. Call it while `compiling_for`.

    Triton keys it by the driver's folder, so TRITON_LIBCUDA_PATH must be the same when it is used.
    Without that variable, it needs the real driver.
    """
    folder = triton.knobs.nvidia.libcuda_path
    with stand_in_driver() if folder and not Path(folder, _DRIVER).exists() else nullcontext():
        triton.runtime.driver.active.utils = driver.CudaUtils()
        for kernel in compiled.kernels.values():
            driver.CudaLauncher(kernel.src, kernel.metadata)


def resources(kernel: Any) -> dict[str, int]:
    """Registers, bytes spilled and bytes of shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": kernel.metadata.shared,
    }
