"""Replacing modules of a model for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


class _Substitute(nn.Module):
    """Calls `function`. It has the original's attributes, since a parent module may read them."""

    def __init__(self, original: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.original, self.function = original, function

    def __getattr__(self, name: str) -> Any:
        original = self._modules["original"]
        return original if name == "original" else getattr(original, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@contextmanager
def substituted(
    model: nn.Module, names: Iterable[str], function: Callable[..., Any]
) -> Iterator[None]:
    """The model calls `function` in place of these modules. A hook could not skip their work."""
    with ExitStack() as undo:
        for name in names:
            original = model.get_submodule(name)
            undo.callback(model.set_submodule, name, original)
            model.set_submodule(name, _Substitute(original, function))
        yield
