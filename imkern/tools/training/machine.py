"""The machine that a run is carried out on, and how records describe it."""

import platform
from dataclasses import dataclass

import torch
import transformers

import imkern


@dataclass(frozen=True)
class Machine:
    """How a run is carried out. Apart from rounding, none of this changes what is learnt."""

    device: torch.device
    backend: str = "auto"
    recompute: bool | None = None
    checkpoint_seconds: float = 120
    tries_bf16: bool = False  # it is taken where it is faster, if a check against fp32 passes


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def versions() -> dict[str, str]:
    return {module.__name__: module.__version__ for module in (imkern, torch, transformers)}
