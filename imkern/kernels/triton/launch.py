"""The one way that kernels are launched.

Nothing that changes from batch to batch is a constexpr or a specialised argument, and there is no
autotuning, so a new length never compiles anything. Offsets are 64-bit, and whatever grows with
the batch lies on the grid's first axis.
"""

from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from imkern.kernels.contract import Dropout, DualPrecision

INTERPRETED = bool(triton.knobs.runtime.interpret)
MAX_ROW = 8192


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, num_warps: int = 4, **options: Any
) -> None:
    """Launch on the device of args[0]. Triton itself takes the current device, and its stream."""
    # All the registers that a block may have: left to itself, ptxas spills to gain occupancy.
    options |= {"num_warps": num_warps, "maxnreg": min(255, 2048 // num_warps)}
    if grid[0]:
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, enable_fp_fusion=True, **options)


def launch_rows(kernel: Any, first: Tensor, *args: Any, **options: Any) -> None:
    """One program for each row of `first`, which it holds in registers."""
    rows, width = first.shape
    if width > MAX_ROW:
        raise ValueError(
            f"The 'triton' back end takes hidden sizes up to {MAX_ROW}, not {width}. "
            "Use backend='torch'."
        )
    block = next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)  # 8 elements a thread: one 16-byte load of operands
    launch(kernel, (rows,), first, *args, WIDTH=width, BLOCK=block, num_warps=warps, **options)


@cache
def has_tensor_cores(device: torch.device) -> bool:
    """Triton uses them from sm_80 on."""
    if INTERPRETED:
        return True
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return bool(triton.runtime.driver.active.get_current_target().arch >= 80)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def dropout_args(dropout: Dropout | None) -> tuple[Tensor | None, int, int, float]:
    """seed, site, threshold and boost. A seed of None compiles the mask away."""
    if dropout is None:
        return None, 0, 0, 1.0
    return dropout.seed, dropout.site, dropout.threshold, dropout.scale


def dual_args(value: DualPrecision) -> tuple[Tensor, Tensor | None]:
    return value.state, None if value.operand is value.state else value.operand
