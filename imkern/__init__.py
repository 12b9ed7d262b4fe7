"""Fast kernels for hardening text encoders: IM connections, and WARP repair."""

from importlib import import_module
from typing import TYPE_CHECKING

from imkern.errors import ImkernError, advising_installs
from imkern.solvers.config import IMConfig

if TYPE_CHECKING:
    from imkern.diagnosis.diagnose import diagnose
    from imkern.hardening.harden import harden
    from imkern.hf.optimized import optimize
    from imkern.hf.patch import apply, remove
    from imkern.hf.saving import from_pretrained
    from imkern.loading import load
    from imkern.reference.module import IMConnection
    from imkern.warp.patch import Patch
    from imkern.warp.repair import repair

__version__ = "0.1.0"
__all__ = [
    "IMConfig",
    "IMConnection",
    "ImkernError",
    "Patch",
    "apply",
    "diagnose",
    "from_pretrained",
    "harden",
    "load",
    "optimize",
    "remove",
    "repair",
]

# Imported on first use, so that the command line starts without waiting for torch.
_HOMES = {
    "IMConnection": "reference.module",
    "Patch": "warp.patch",
    "repair": "warp.repair",
    "diagnose": "diagnosis.diagnose",
    "harden": "hardening.harden",
    "apply": "hf.patch",
    "load": "loading",
    "optimize": "hf.optimized",
    "remove": "hf.patch",
    "from_pretrained": "hf.saving",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'imkern' has no attribute {name!r}")
    with advising_installs():
        return getattr(import_module(f"imkern.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
