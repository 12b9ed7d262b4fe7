"""One process's part of the forward passes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from imkern.runtime.predict.decisions import Values

Item = TypeVar("Item")


@dataclass(frozen=True)
class Shard:
    """All processes must make the same calls in the same order. This class is for a lone one."""

    rank: int = 0
    count: int = 1

    def of(self, items: Iterable[Item]) -> Iterator[Item]:
        return islice(items, self.rank, None, self.count)

    def merged(self, part: Values) -> Values:
        """Adds up all processes' parts, in place. That is exact, as only one fills each entry."""
        return part

    def first(self, own: Values) -> Values:
        """The first process's value, since another device may round the same work differently."""
        return own


ALONE = Shard()
