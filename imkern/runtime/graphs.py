"""An encoder as CUDA graphs, one for each capacity of tokens and of sequences."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from imkern.blocks.block import Packing
from imkern.kernels.contract import Rotary, Sequences
from imkern.runtime.buffers import copy_positions, empty_packing
from imkern.runtime.encoder import Encoder

MAX_TOKENS = 16384
"""Bounds the graphs' memory. Past it, a request's launches are long hidden by its arithmetic."""

Replay = Callable[[], None]


def cuda_recorder() -> Callable[[Callable[[], None]], Replay]:
    """Records on the current stream, into one memory pool for all graphs."""
    pool = torch.cuda.graph_pool_handle()

    def record(work: Callable[[], None]) -> Replay:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return record


def recorder(device: torch.device) -> Callable[[Callable[[], None]], Replay] | None:
    return cuda_recorder() if device.type == "cuda" else None


def _token_capacities(limit: int) -> Iterator[int]:
    """16, 24, 32, 48, ...: above 16, at most a third of a graph's rows are spare."""
    size = 16
    while size < limit:
        yield size
        size += size // 2 if size.bit_count() == 1 else size // 3
    yield limit


class Graphs:
    """Captures everything when it is made. Its memory is that of the largest graph."""

    def __init__(
        self,
        encoder: Encoder,
        like: Tensor,
        max_batch: int,
        max_length: int,
        record: Callable[[Callable[[], None]], Replay],
    ) -> None:
        self.encoder, self._max_length = encoder, max_length
        self._devices: Any = torch.get_device_module(like.device)
        self._lock, self._stream = threading.Lock(), self._new_stream(like.device)
        limit = min(max_batch * max_length, MAX_TOKENS)
        self._packing = empty_packing(encoder, like, limit)
        slots = max_batch + self._spare_sequences(limit) + 1
        self._x, self._h = (like.new_zeros(max(limit, slots), like.shape[1]) for _ in range(2))
        self._offsets = torch.zeros(slots, dtype=torch.int64, device=like.device)
        self._steps = torch.arange(1, slots + 1, device=like.device) * max_length
        sequence_capacities = sorted({min(8, max_batch), max_batch})
        buckets = [
            (tokens, count)
            for tokens in _token_capacities(limit)
            for count in sequence_capacities
            if tokens < 2 * count * max_length + 16
        ]
        self._replays: dict[tuple[int, int], Replay] = {}
        current = self._devices.current_stream(like.device)
        self._stream.wait_stream(current)
        with self._devices.stream(self._stream):
            for bucket in reversed(buckets):  # largest first, so that the others reuse its memory
                self._write_offsets(self._offsets.new_zeros(1), 0, bucket)
                work = self._work(*bucket)
                work()  # compiles the kernels and lets cuBLAS allocate, which a capture forbids
                self._replays[bucket] = record(work)
        current.wait_stream(self._stream)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor | None:
        """The encoder's result in a new tensor, or None if no graph can take this request."""
        tokens, count, length = x.shape[0], packing.sequences.count, packing.sequences.max_length
        bucket = min((b for b in self._replays if b[0] >= tokens and b[1] >= count), default=None)
        alike = (x.dtype, x.device, x.shape[1]) == (self._x.dtype, self._x.device, self._x.shape[1])
        if bucket is None or length > self._max_length or not alike:
            return None
        h = x.new_empty(count if self.encoder.first_only else tokens, x.shape[1])
        current = self._devices.current_stream(x.device)
        # The graphs share buffers. The lock orders the threads' work on the one stream, and
        # nothing waits on the host.
        with self._lock:
            self._stream.wait_stream(current)
            with self._devices.stream(self._stream):
                self._x[:tokens] = x
                self._write_offsets(packing.sequences.offsets, tokens, bucket)
                copy_positions(packing, self._packing)
                self._replays[bucket]()
                h.copy_(self._h[: len(h)])
            current.wait_stream(self._stream)
        return h

    def _new_stream(self, device: torch.device) -> Any:
        return self._devices.Stream() if device.type == "cpu" else self._devices.Stream(device)

    def _spare_sequences(self, tokens: int) -> int:
        return -(-tokens // self._max_length)

    def _write_offsets(self, offsets: Tensor, tokens: int, bucket: tuple[int, int]) -> None:
        """Spare rows form sequences of their own, so whatever they hold reaches no real token."""
        used = offsets.shape[0]
        self._offsets[:used] = offsets
        self._offsets[used:] = (self._steps[: len(self._steps) - used] + tokens).clamp(
            max=bucket[0]
        )

    def _work(self, tokens: int, count: int) -> Callable[[], None]:
        offsets = self._offsets[: count + self._spare_sequences(tokens) + 1]
        places, rotaries = self._packing.places, self._packing.rotaries

        def work() -> None:
            packing = Packing(
                Sequences(offsets, tokens, min(tokens, self._max_length)),
                None if places is None else places[:tokens],
                {kind: Rotary(cos[:tokens], sin[:tokens]) for kind, (cos, sin) in rotaries.items()},
            )
            h = self.encoder(self._x[:tokens], packing)
            self._h[: len(h)] = h

        return work
