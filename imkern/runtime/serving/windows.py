"""A request's tokens as bytes, which are quick to slice, to join and to send."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy

from imkern.runtime.engine.request import Request
from imkern.runtime.predict.text_model import Input

ID_BYTES = 4


class Windows(NamedTuple):
    """The sequences that the model reads, one after the other."""

    lengths: list[int]
    prompt_length: int
    every_token: bool
    ids: bytes
    types: bytes  # one for each token, or none if the model takes none

    @staticmethod
    def of(inputs: Sequence[Input]) -> "Windows":
        """They must differ only in their tokens."""
        lengths, ids, types = [], [], []
        for (own_ids, own_types), _, _ in inputs:
            lengths.append(len(own_ids))
            ids.append(struct.pack(f"{len(own_ids)}i", *own_ids))
            types.append(bytes(own_types or ()))
        _, prompt_length, every_token = inputs[0]
        return Windows(lengths, prompt_length, every_token, b"".join(ids), b"".join(types))

    @property
    def tokens(self) -> int:
        return len(self.ids) // ID_BYTES

    def part(self, first: int, end: int, first_token: int) -> "Windows":
        """The windows from `first` up to `end`. `first_token` counts the tokens before them."""
        end_token = first_token + sum(lengths := self.lengths[first:end])
        ids = self.ids[ID_BYTES * first_token : ID_BYTES * end_token]
        types = self.types[first_token:end_token]
        return Windows(lengths, self.prompt_length, self.every_token, ids, types)

    def each(self) -> list["Windows"]:
        starts = enumerate(accumulate(self.lengths[:-1], initial=0))
        return [self.part(number, number + 1, start) for number, start in starts]


def as_request(batch: Sequence[Windows]) -> Request:
    """They must agree in `every_token`."""
    lengths, prompt_lengths = [], []
    for windows in batch:
        lengths += windows.lengths
        prompt_lengths += [windows.prompt_length] * len(windows.lengths)
    ids = numpy.frombuffer(b"".join([windows.ids for windows in batch]), numpy.int32)
    types = numpy.frombuffer(b"".join([windows.types for windows in batch]), numpy.uint8)
    return Request(
        numpy.array([*accumulate(lengths, initial=0)]),
        ids.astype(numpy.int64),
        types.astype(numpy.int64) if len(types) else None,
        skipped=numpy.array(prompt_lengths),
        to_host=True,
        every_token=batch[0].every_token,
    )
