"""Which requests are taken on: the limits on their size, and the places in the queue."""

from collections.abc import Sequence

from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.protocol import RefusalError, Source, check_count

_PLACE_CHARACTERS = 4096  # a long text takes a place in the queue for each so many
_SHARES = 16  # one request takes at most one share of the places


class Places:
    """Each process of a server counts those that its requests hold, where all can read them."""

    def __init__(self, limits: Limits, counts: memoryview | None = None, own: int = 0) -> None:
        """`own` is this process's index in `counts`."""
        self._room, self._counts, self._own = limits.max_concurrent_requests, counts or [0], own
        self._share = max(self._room // _SHARES, 1)

    @property
    def held(self) -> int:
        return self._counts[self._own]

    def take(self, texts: int, characters: int) -> int:
        """Returns how many to give back."""
        count = min(texts + characters // _PLACE_CHARACTERS, self._share)
        self._counts[self._own] += count  # first, so that another process sees them as it checks
        if sum(self._counts) > self._room:
            self.give_back(count)
            raise RefusalError("overloaded", "Model is overloaded")
        return count

    def give_back(self, count: int) -> None:
        self._counts[self._own] -= count


def sizes_of(sources: Sequence[Source], limits: Limits) -> list[int]:
    """In characters. An id counts as one."""
    sizes = [len(parts) if isinstance(parts, list) else sum(map(len, parts)) for parts in sources]
    if not (sizes and all(sizes)):
        raise RefusalError("empty", "The request has no text, or an empty one. Leave that out.")
    check_count(len(sizes), limits)
    return sizes


def check_total(size: int, limits: Limits) -> None:
    """A body's size does not bound this, since a query is read again with each text."""
    if size > (most := 2 * limits.payload_limit):
        raise RefusalError(
            "payload",
            f"The texts have {size} characters, if any query is counted once for each. Send at "
            f"most {most} at a time.",
        )


def check_whole(size: int, what: str, limits: Limits) -> None:
    """For what is tokenized without being cut."""
    if size > (most := limits.max_text_characters):
        raise RefusalError(
            "payload", f"A {what} has a length of {size}. Send it in parts of at most {most}."
        )
