"""Fast kernels for hardening text encoders: IM connections, and WARP repair."""

from importlib import import_module
from typing import TYPE_CHECKING

from imkern.errors import ImkernError, advising_installs
from imkern.runtime.solvers.config import IMConfig

if TYPE_CHECKING:
    from imkern.on_torch.reference.module import IMConnection
    from imkern.on_transformers.optimized import optimize
    from imkern.on_transformers.patch import apply, fuse, remove
    from imkern.on_transformers.saving import from_pretrained
    from imkern.runtime.loading import load
    from imkern.tools.diagnosis.diagnose import diagnose
    from imkern.tools.hardening.harden import harden
    from imkern.tools.warp.patch import Patch
    from imkern.tools.warp.repair import repair

__version__ = "0.1.0"
__all__ = [
    "IMConfig",
    "IMConnection",
    "ImkernError",
    "Patch",
    "apply",
    "diagnose",
    "from_pretrained",
    "fuse",
    "harden",
    "load",
    "optimize",
    "remove",
    "repair",
]

# Imported on first use, so that the command line starts without waiting for torch.
_HOMES = {
    "IMConnection": "on_torch.reference.module",
    "Patch": "tools.warp.patch",
    "repair": "tools.warp.repair",
    "diagnose": "tools.diagnosis.diagnose",
    "harden": "tools.hardening.harden",
    "apply": "on_transformers.patch",
    "fuse": "on_transformers.patch",
    "load": "runtime.loading",
    "optimize": "on_transformers.optimized",
    "remove": "on_transformers.patch",
    "from_pretrained": "on_transformers.saving",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'imkern' has no attribute {name!r}")
    with advising_installs():
        return getattr(import_module(f"imkern.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
