"""The one way that kernels are launched.

Nothing that changes from batch to batch is a constexpr or a specialised argument, and there is no
autotuning, so a new length never compiles anything. Offsets are 64-bit, and whatever grows with
the batch lies on the grid's first axis.
"""

import sys
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from imkern.errors import ImkernError
from imkern.runtime.contract import Dropout, DualPrecision

INTERPRETED = bool(triton.knobs.runtime.interpret)
MAX_ROW = 8192
EARLY_START = 90  # from this architecture on, a kernel may start early: see `take_turn`
_READY: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Any, programs: int = 1, **options: Any
) -> None:
    """Launch on the device of args[0], and its current stream. `options` has the constexprs.

    The registers are limited so that this many `programs` fit in a multiprocessor.

    Only a binary's first launch goes through Triton's dispatch, which takes longer than a small
    kernel runs. That specialises on what `key` holds, as no number in `args` is specialised.
    """
    if not grid[0]:
        return
    device = args[0].get_device()
    key, values = [id(kernel), device, programs, *options, *options.values()], list(args)
    for number, arg in enumerate(args):
        if arg is None:
            key.append(number)
        elif isinstance(arg, Tensor):
            values[number] = address = arg.data_ptr()
            key.append((arg.dtype,) if address % 16 else arg.dtype)
        elif type(arg) is TensorDescriptor:
            key.append((arg.base.dtype, *arg.block_shape))
    before = torch.cuda._exchange_device(device)  # as `torch.cuda.device` does, which is slow
    try:
        if ready := _READY.get(tuple(key)):
            _, run, stream, handles, constants = ready
            run(*(*grid, 1, 1)[:3], stream(device), *handles, *values, *constants)
            return
        binary = _dispatch(kernel, grid, args, programs, options)
    finally:
        torch.cuda._maybe_exchange_device(before)
    if isinstance(binary, CompiledKernel):  # and not interpreted, or only compiled
        handles = binary.function, binary.packed_metadata, None, None, None  # no launch hooks
        constants = [options[name] for name in kernel.arg_names[len(args) :]]
        stream = triton.runtime.driver.active.get_current_stream
        # Triton unloads a binary that nothing refers to, and its handle then points to nothing.
        _READY[tuple(key)] = binary, binary.run, stream, handles, constants


def _dispatch(
    kernel: Any,
    grid: tuple[int, ...],
    args: tuple[Any, ...],
    programs: int,
    options: dict[str, Any],
) -> Any:
    _settle_cache_keys()
    # All the registers that a block may have: left to itself, ptxas spills to gain occupancy.
    most = min(255, 256 // (programs * options.get("num_warps", 4)) * 8)
    early = architecture(args[0].device) >= EARLY_START
    return kernel[grid](*args, enable_fp_fusion=True, maxnreg=most, launch_pdl=early, **options)


@cache
def _settle_cache_keys() -> None:
    """Triton's key for a function depends on which of its callees were given theirs before.

    So a process that launched in another order would not find the binaries in Triton's cache.
    """
    for name in sorted(name for name in [*sys.modules] if name.startswith(f"{__package__}.")):
        for member in vars(sys.modules[name]).values():
            if isinstance(member, triton.JITFunction):
                hash(member)


def launch_rows(kernel: Any, first: Tensor, *args: Any, **options: Any) -> None:
    """One program for each row of `first`, which it holds in registers."""
    rows, width = first.shape
    if width > MAX_ROW:
        raise ImkernError(
            f"The 'triton' back end takes hidden sizes up to {MAX_ROW}, not {width}. "
            "Use backend='torch'."
        )
    block = next_power_of_2(width)
    warps = max(block // 1024, 1)  # a single warp sums a row with no barrier
    launch(kernel, (rows,), first, *args, WIDTH=width, BLOCK=block, num_warps=warps, **options)


@cache
def architecture(device: torch.device) -> int:
    """The device's number, such as 90 for sm_90. The interpreter stands for that one."""
    if INTERPRETED:
        return 90
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return int(triton.runtime.driver.active.get_current_target().arch)


def multiprocessors(device: torch.device) -> int:
    """Without a card, few enough that a persistent program takes several tiles."""
    on_a_card = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_a_card else 2


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def dropout_args(dropout: Dropout | None) -> tuple[Tensor | None, int, int, float]:
    """seed, site, threshold and boost. A seed of None compiles the mask away."""
    if dropout is None:
        return None, 0, 0, 1.0
    return dropout.seed, dropout.site, dropout.threshold, dropout.scale


def dual_args(value: DualPrecision) -> tuple[Tensor, Tensor | None]:
    return value.state, None if value.operand is value.state else value.operand
