"""An attribute that is computed when it is first read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class lazy(Generic[_Value]):  # noqa: N801
    """As `cached_property`, whose lock in Python 3.11 could hang a forked child.

    Threads that read it at once may each compute it.
    """

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
