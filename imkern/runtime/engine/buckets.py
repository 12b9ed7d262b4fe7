"""The sizes for which CUDA graphs are captured. Each serves the requests that it holds."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

MAX_SCORES = 2**22
"""For each head, where attention pads the texts and stores their scores, as `torch`'s does."""

_COMMON_LENGTHS = 8, 64  # tokens in the mean text of a common batch, at least


class Bucket(NamedTuple):
    """The sizes that a graph computes. Spare rows form texts of their own, and reach no others."""

    tokens: int
    texts: int  # an even number
    longest: int

    def holds(self, tokens: int, texts: int, longest: int) -> bool:
        room = (self.texts - texts) * self.longest
        return 0 <= self.tokens - tokens <= room and longest <= self.longest

    @property
    def is_too_square(self) -> bool:
        return self.texts * self.longest**2 > MAX_SCORES


def _power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _step(tokens: int) -> int:
    """Between the capacities near `tokens`. Above 128, at most a ninth of the rows are spare."""
    return max(_power_of_2(tokens) // 16, 16)


@lru_cache(maxsize=4096)
def bucket_for(tokens: int, texts: int, longest: int, pads: bool) -> Bucket:
    """The least that holds a request. `pads` says whether attention pads every text to `longest`.

    Otherwise a bound on the length costs nothing, and an empty text one program for each head.
    """
    step, bound = _step(tokens), 32 if pads else 128
    capacity = max(-(-tokens // step), 1) * step
    while bound < longest:
        bound *= 4
    spare_texts = 2 * -(-step // (2 * bound))
    return Bucket(capacity, _power_of_2(max(texts, 4)) + spare_texts, min(bound, capacity))


def common_buckets(batch_tokens: int, max_length: int, pads: bool) -> Iterator[Bucket]:
    """For each capacity, those for many texts and for few, with a long one and without.

    The largest come first, so that the others fit in the memory that those have left free.
    """
    capacity = bucket_for(batch_tokens, 1, 1, pads).tokens
    while capacity:
        for mean in _COMMON_LENGTHS:
            for longest in min(max_length, 32), max_length:
                texts = -(-capacity // (min(mean, longest) if pads else mean))
                yield bucket_for(capacity, texts, min(longest, capacity), pads)
        capacity -= _step(capacity)
