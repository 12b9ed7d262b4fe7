"""Nested named tuples of tensors as the flat lists that an op can return."""

from collections.abc import Iterator
from typing import Any, TypeVar, cast, get_args

from torch import Tensor

Record = TypeVar("Record")


def flatten(record: tuple[Any, ...]) -> Iterator[Tensor]:
    for item in record:
        if isinstance(item, tuple):
            yield from flatten(item)
        elif item is not None:
            yield item


def rebuild(kind: type[Record], backwards: Iterator[Tensor], *, optional: bool = False) -> Record:
    """Undo `flatten`, reading from the end. `optional` says if `X | None` fields were present."""
    if kind is Tensor:
        return cast(Record, next(backwards))
    if union := get_args(kind):
        return cast(Record, rebuild(union[0], backwards) if optional else None)
    fields = reversed(kind.__annotations__.values())
    return kind(*reversed([rebuild(field, backwards, optional=optional) for field in fields]))
