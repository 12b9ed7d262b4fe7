"""Finding a back end by name, and choosing one for a device."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from imkern.errors import ImkernError, UnavailableError
from imkern.runtime.compiled.processor import library
from imkern.runtime.contract import Choose, Kernels

if TYPE_CHECKING:  # only the back ends import torch, and a frozen model on the CPU needs none
    import torch

    from imkern.on_torch.kernels import cpu, triton
    from imkern.on_torch.kernels import torch as plain

    _EACH_MEETS_THE_CONTRACT: list[Kernels] = [plain, cpu, triton]  # `cuda` has no static names

Device: TypeAlias = "str | torch.device"

NAMES = ("torch", "cpu", "triton", "cuda")
FOR_GPUS = ("triton", "cuda")
# As a whole, "cuda" was slower on an H100. A frozen model times its kernels one by one.
_FASTEST = {"cpu": "cpu", "cuda": "triton"}
_GPU_DRIVERS = (
    "/dev/nvidiactl",
    "/dev/kfd",
    "/dev/dxg",
    "/dev/nvhost-gpu",
)


def check_name(name: str) -> None:
    if name != "auto" and name not in NAMES:
        raise ImkernError(f"backend={name!r} is unknown. Use 'auto' or one of {NAMES}.")


def module(name: str) -> Kernels:
    """The back end `name`, whether or not it can run here."""
    return cast(Kernels, importlib.import_module(f"imkern.on_torch.kernels.{name}"))


def product_of(kernels: Kernels, *, repeated: bool, tokens: int | None = None) -> Any:
    """The back end's `product`, or any that it has for a weight that one call uses many times.

    Only a backward pass gives its `tokens`, since no answer may depend on its batch.
    """
    own = getattr(kernels, "repeated_product", None) if repeated else None
    return partial(own, tokens=tokens) if own else kernels.product


def for_inference(
    kernels: Kernels, choose: Choose | None = None, with_cuda: bool = False, in_int8: bool = False
) -> Any:
    """The back end's kernels for a fused plan, if it has any. See `kernels.triton.inference`."""
    if (rows := getattr(kernels, "inference_rows", None)) is None:
        return None
    from imkern.on_torch.kernels.triton.inference import InferenceKernels

    cuda_rows = cast(Any, module("cuda")).inference_rows if with_cuda else None
    return InferenceKernels(kernels, rows, choose, cuda_rows, in_int8)


def device_type(device: Device) -> str:
    return str(device).partition(":")[0]


def check(name: str, device: Device) -> None:
    """Gets the back end ready for `device`, or raises `UnavailableError` with the reason."""
    try:
        if (name, device_type(device)) == ("cpu", "cpu"):
            library()
        else:
            module(name).check(importlib.import_module("torch").device(device))
    except (ImportError, UnavailableError) as error:
        raise UnavailableError(f"The {name!r} back end cannot run on {device}: {error}") from error


@cache
def load(name: str, device: Device) -> Kernels:
    """The back end `name`, after its `check`."""
    check(name := resolve(name, device), device)
    return module(name)


@cache
def resolve(name: str, device: Device) -> str:
    """`name` itself, or for "auto" the fastest back end that works. Being cached, it warns once."""
    if name != "auto":
        return name
    if not isinstance(device, str):
        return resolve(name, str(device))
    reason = f"imkern has no fused kernels for {device}."
    try:
        if fastest := _FASTEST.get(device_type(device)):
            check(fastest, device)
            return fastest
    except UnavailableError as error:
        if not find_spec("torch"):
            raise
        reason = str(error)
    warnings.warn(
        f"{reason}\nFalling back to the slower 'torch' back end. "
        "Pass backend='torch' to choose it without this warning.",
        RuntimeWarning,
        stacklevel=2,
    )
    return "torch"


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """It takes the meta device too, which has no autocast."""
    import torch

    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def default_device(name: Device | None = None) -> str:
    """`find_device` as a string. It imports torch only if that could find a GPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    driver = sys.platform != "linux" or any(map(os.path.exists, _GPU_DRIVERS))
    may_have_gpu = sys.modules.get("torch") or (driver and not hidden and find_spec("torch"))
    return "cpu" if name == "cpu" or not (name or may_have_gpu) else str(find_device(name))


def find_device(name: Device | None) -> torch.device:
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ImkernError(f"{name!r} is not a device. Give one such as cpu or cuda:1.") from error
    accelerator = torch.accelerator.current_accelerator()
    if device.type not in ("cpu", "cuda", accelerator and accelerator.type):
        raise ImkernError(f"There is no {device}: this build of torch does not support it.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ImkernError(f"There is no {device}: torch sees {torch.cuda.device_count()} GPUs.")
    return device
