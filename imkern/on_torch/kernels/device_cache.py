"""On-disk cache of each GPU's check and tuning results."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from imkern.runtime.compiled.native import CSRC, cache_root
from imkern.runtime.storage.files import write_json

FORMAT = 1


def card(device: torch.device) -> str | None:
    """The GPU's name, or None for another kind of device."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


@cache
def _software() -> str:
    """The kernels' sources, and the versions of what compiles them and stands beside them."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.cuda}".encode())
    with suppress(metadata.PackageNotFoundError):
        digest.update(metadata.version("triton").encode())
    kernels = Path(__file__).parent
    for file in sorted([*kernels.rglob("*.py"), *kernels.rglob("*.toml"), *CSRC.rglob("*.*")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _path(kind: str, device: torch.device, subject: str) -> Path:
    key = f"{card(device)} {_software()} {subject}"
    return cache_root() / kind / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def recall(kind: str, device: torch.device, subject: str) -> Any:
    """Returns a cached result, or None if there is none or its file is damaged or outdated."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(_path(kind, device, subject).read_text(encoding="utf-8"))
        return record["found"] if record["format"] == FORMAT else None
    return None


def remember(kind: str, device: torch.device, subject: str, found: Any) -> None:
    record = {"format": FORMAT, "card": card(device), "subject": subject, "found": found}
    with suppress(OSError):  # with a read-only cache, each process finds it out again
        write_json(_path(kind, device, subject), record)
