"""Which tile of which sequence each of attention's programs owns.

Sequences of like lengths each get as many programs as the longest needs. In a ragged batch most of
those would have nothing to do, so a kernel lists the real tiles first. The host reads no offset,
and so a CUDA graph can replay both launches for other lengths.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from imkern.on_torch.kernels.triton.device import Pointer, Value, take_turn
from imkern.on_torch.kernels.triton.launch import launch
from imkern.runtime.contract import Sequences

_FIELDS = tl.constexpr(3)  # a sequence's first row, its length, and the tile's number within it
_BLOCK = 256  # sequences that are listed at a time


class Programs(NamedTuple):
    """`tiles` has the offsets of sequences with `each` programs or, if that is 0, the list."""

    number: int
    tiles: Tensor
    each: int


@triton.jit
def locate(Tiles: Pointer, each: Value, OWN: tl.constexpr) -> tuple[Value, ...]:
    """The sequence's first row and length, and where in it this program's tile starts."""
    take_turn()
    program = tl.program_id(0)
    if each > 0:
        start = tl.load(Tiles + program // each)
        length = tl.load(Tiles + program // each + 1) - start
        tile = program % each
    else:
        entry = Tiles + program.to(tl.int64) * _FIELDS
        start, length, tile = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2).to(tl.int32)
    return start, length.to(tl.int32), tile * OWN


@triton.jit(do_not_specialize=["count", "capacity", "own"])
def _list_tiles(
    Offsets: Pointer, Tiles: Pointer, count: tl.int64, capacity: tl.int64, own: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program lists the tiles of `own` tokens in [capacity, 3], and fills the rest with 0."""
    take_turn()
    listed = tl.zeros((), tl.int64)
    for first in range(0, count, BLOCK):
        sequences = first + tl.arange(0, BLOCK)
        start = tl.load(Offsets + sequences, mask=sequences < count, other=0)
        length = tl.load(Offsets + sequences + 1, mask=sequences < count, other=0) - start
        needed = tl.cdiv(length, own)
        before = listed + tl.cumsum(needed, 0) - needed
        for tile in range(tl.max(needed)):
            entries = Tiles + (before + tile) * _FIELDS
            tl.store(entries, start, mask=tile < needed)
            tl.store(entries + 1, length, mask=tile < needed)
            tl.store(entries + 2, tile, mask=tile < needed)
        listed += tl.sum(needed)
    for first in range(listed * _FIELDS, capacity * _FIELDS, BLOCK):
        spare = first + tl.arange(0, BLOCK)
        tl.store(Tiles + spare, 0, mask=spare < capacity * _FIELDS)


def programs_for(sequences: Sequences, own: int) -> Programs:
    """For tiles of `own` tokens. All attentions of a call share one list."""
    count, offsets = sequences.count, sequences.offsets
    each = -(-sequences.max_length // own)
    capacity = (sequences.tokens + count * (own - 1)) // own  # if each last tile has one token
    if count * each <= capacity:
        return Programs(count * each, offsets, each)
    if own not in sequences.tile_lists:
        tiles = offsets.new_empty(capacity, _FIELDS.value)
        launch(_list_tiles, (1,), offsets, tiles, count, capacity, own, BLOCK=_BLOCK)
        sequences.tile_lists[own] = tiles
    return Programs(capacity, sequences.tile_lists[own], 0)
