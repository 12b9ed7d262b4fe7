"""Fast kernels for hardening text encoders: IM connections, and WARP repair."""

from importlib import import_module
from typing import TYPE_CHECKING

from imkern.solvers.config import IMConfig

if TYPE_CHECKING:
    from imkern.models.connection import IMConnection
    from imkern.models.optimized import optimize
    from imkern.models.patch import apply, remove
    from imkern.models.saving import from_pretrained
    from imkern.tasks.diagnosis.diagnose import diagnose
    from imkern.tasks.hardening.harden import harden
    from imkern.warp.patch import Patch
    from imkern.warp.repair import repair

__version__ = "0.1.0"
__all__ = [
    "IMConfig",
    "IMConnection",
    "Patch",
    "apply",
    "diagnose",
    "from_pretrained",
    "harden",
    "optimize",
    "remove",
    "repair",
]

# Imported on first use, so that the command line starts without waiting for torch.
_HOMES = {
    "IMConnection": "models.connection",
    "Patch": "warp.patch",
    "repair": "warp.repair",
    "diagnose": "tasks.diagnosis.diagnose",
    "harden": "tasks.hardening.harden",
    "apply": "models.patch",
    "optimize": "models.optimized",
    "remove": "models.patch",
    "from_pretrained": "models.saving",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'imkern' has no attribute {name!r}")
    return getattr(import_module(f"imkern.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
