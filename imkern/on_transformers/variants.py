"""Subclasses of transformers' classes, made on demand, whose instances survive pickling."""

from importlib import import_module
from typing import Any, ClassVar, SupportsIndex

from imkern.on_transformers import hooks


class Variant:
    """A mixin that `variant_of` puts in front of a stock class."""

    stock_class: ClassVar[type]
    mixin: ClassVar[type["Variant"]]

    @classmethod
    def class_attributes(cls, stock: type) -> dict[str, Any]:
        return {}

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle finds classes by name, and these have none that can be imported.
        made_from = self.mixin, self.stock_class, tuple(hooks.FAMILIES_TAUGHT)
        return _blank, made_from, self.__getstate__()


_VARIANTS: dict[tuple[type, type], type] = {}


def variant_of(mixin: type[Variant], stock: type) -> Any:
    """The subclass of both. It keeps the stock name, by which libraries find layers."""
    if (mixin, stock) not in _VARIANTS:
        attributes = {"stock_class": stock, "mixin": mixin, "__module__": mixin.__module__}
        attributes |= mixin.class_attributes(stock)
        _VARIANTS[mixin, stock] = type(stock.__name__, (mixin, stock), attributes)
    return _VARIANTS[mixin, stock]


def _blank(mixin: type[Variant], stock: type, families: tuple[str, ...]) -> object:
    for family in families:  # this process needs the sender's hooks too, to save or rebuild
        if family not in hooks.FAMILIES_TAUGHT:
            import_module("imkern.on_transformers.patch").install(family)
    return object.__new__(variant_of(mixin, stock))
