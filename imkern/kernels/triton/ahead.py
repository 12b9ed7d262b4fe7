"""Compiling for a GPU that is not there."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from imkern.kernels.contract import UnavailableError
from imkern.kernels.triton.launch import INTERPRETED, has_tensor_cores


@dataclass
class Compiled:
    kernels: dict[str, Any] = field(default_factory=dict)  # by hash
    launches: list[tuple[int, ...]] = field(default_factory=list)  # their grids


@contextmanager
def compiling_for(architecture: int) -> Iterator[Compiled]:
    """Within the block, a launch on meta tensors compiles its kernel into Triton's cache.

    Triton's own launcher specialises each call, so a GPU later asks for just these binaries.
    """
    if INTERPRETED:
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
    has_tensor_cores.cache_clear()
    with (
        patch.object(triton.JITFunction, "run", warm_up),
        patch.object(triton.runtime.driver, "_active", absent),
    ):
        yield compiled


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
