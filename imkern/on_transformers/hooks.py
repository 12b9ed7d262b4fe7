"""Wrapping functions of transformers and peft, which have no hook where a model is built or saved.

A state_dict hook comes too late: `save_pretrained` has written the config by then. It also never
learns of the head or the peft wrapper around its module.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from imkern.errors import ImkernError

Call = Callable[..., Any]
FAMILIES_TAUGHT: set[str] = set()
"""Those whose IM models transformers can build and save in this process."""


def wrap(owner: object, name: str, wrapper: Call) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`. A second time changes nothing."""
    found = vars(owner)[name]
    original = found.__func__ if isinstance(found, classmethod) else found
    if hasattr(original, "wrapped_by_imkern"):
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["wrapped_by_imkern"] = True
    setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)


def check_not_dispatched(layer: nn.Module) -> None:
    if "forward" in vars(layer):
        raise ImkernError(
            "A layer has its forward method replaced, as device_map does. "
            "Load the model on one device, without it."
        )


def has_peft() -> bool:
    return importlib.util.find_spec("peft") is not None


def when_peft_is_used(action: Callable[[], None]) -> None:
    """Call `action` now, or else whenever peft builds a module. Importing peft here is slow."""
    if sys.modules.get("peft"):
        action()
    elif has_peft():
        _watch_peft(action)


@functools.cache
def _watch_peft(action: Callable[[], None]) -> None:
    def watch(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if type(parent).__module__.startswith("peft."):
            action()

    nn.modules.module.register_module_module_registration_hook(watch)
