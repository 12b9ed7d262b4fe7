"""Capturing, ordering and timing CUDA graphs on one device."""

import ctypes
import gc
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import torch

Work = Callable[[], object]
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process
_FAILED: list[Any] = []  # torch's allocators may still point to a graph whose capture broke off
_MODE = "thread_local"  # so that other threads can go on serving


class CaptureError(RuntimeError):
    """Work that runs well could not be captured."""


def _unused_stream() -> Any:
    """On the current device. Those that torch hands out come from a pool, and may have been used.

    It is never destroyed, or a later stream could take its address and so its cuBLAS workspace.
    """
    if torch.version.hip:
        return torch.cuda.Stream()
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    torch.cuda.current_stream().synchronize()  # makes the device's context current in this thread
    handle, non_blocking = ctypes.c_void_p(), 1
    if status := driver.cuStreamCreate(ctypes.byref(handle), non_blocking):
        raise RuntimeError(f"CUDA could not create a stream: error {status}.")
    return torch.cuda.ExternalStream(handle.value)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector could free another graph, and that breaks a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass
class Turn:
    stream: Any
    end: Any = None  # an event, once the turn is over


class Recorder:
    """Captures graphs that share one memory pool, and so must replay in turns.

    torch keeps a cuBLAS workspace for each stream, and graphs hold its address. It drops all of
    them for a `reduce-overhead` compile, and a stream's when a graph of that stream is destroyed.
    So captures have a stream that nothing else runs on, not even their warm-up: its workspace is
    then allocated in the graphs' own pool, which outlives any such drop.

    Every change of stream happens with the device current. Elsewhere torch would then go back to
    a stream of device 0, and so make a context there.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: list[Any] = []  # the pool can be used only while one of them lives
        self._lock = threading.Lock()
        self._stream: Any = None
        self._last: Turn | None = None

    @torch.inference_mode(False)  # or later captures could not update the generator's tensors
    @torch.no_grad()
    def record(self, work: Work) -> Work:
        """Returns the replay of `work`, which must have run once in this thread.

        After a `CaptureError`, earlier graphs still replay, but no more may be recorded.
        """
        with _CAPTURING, _without_collection(), torch.cuda.device(self.device):
            try:
                self._stream = self._stream or _unused_stream()
                with torch.cuda.stream(self._stream):
                    self._graphs.append(graph := torch.cuda.CUDAGraph())
                    graph.capture_begin(self._pool, capture_error_mode=_MODE)
                    try:
                        work()
                    finally:
                        self._end(graph)
            except Exception as error:
                cause = error.__context__ or error  # the end only says that something went before
                said = str(cause).partition("\n")[0]
                raise CaptureError(f"{type(cause).__name__}: {said}") from error
        return graph.replay

    def _end(self, graph: Any) -> None:
        """If that fails, torch's allocator and generator would take the capture to be going on."""
        try:
            graph.capture_end()
        except RuntimeError:
            _FAILED.append(graph)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            _FAILED.append(empty := torch.cuda.CUDAGraph())
            empty.capture_begin(capture_error_mode=_MODE)
            torch.cuda._sleep(1)  # or torch would warn that the graph is empty
            empty.capture_end()
            raise

    @contextmanager
    def turn(self) -> Iterator[Turn]:
        """The block's work follows that of the last turn, on any stream."""
        with self._lock, torch.cuda.device(self.device.index):
            turn, last = Turn(torch.cuda.current_stream(self.device.index)), self._last
            if last and last.stream != turn.stream:
                turn.stream.wait_event(last.end)
            try:
                yield turn
            finally:
                turn.end = torch.cuda.Event()
                turn.end.record(turn.stream)
                self._last = turn


def recorder(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


class ColdTimer:
    """Times a few layers as they run within a model, whose weights are not in the L2 cache.

    It replays graphs, so the host's time is left out. Reading a large buffer empties the cache,
    and the time of that alone is subtracted.
    """

    _MARKS = 8
    _MILLISECONDS = 0.5  # about the least between two marks, since events are coarse

    def __init__(self, device: torch.device) -> None:
        self._recorder = Recorder(device)
        size = 2 * torch.cuda.get_device_properties(device).L2_cache_size
        self._buffer = torch.zeros(size // 4, dtype=torch.float32, device=device)
        self._emptying = self._with_emptying(lambda: None)

    def _with_emptying(self, work: Work) -> float:
        def both() -> None:
            self._buffer.sum()
            work()

        with torch.cuda.device(self._recorder.device):
            both()
            replay = self._recorder.record(both)
            repeats = math.ceil(self._MILLISECONDS / _milliseconds(replay, 2, 1))
            return _milliseconds(replay, self._MARKS, repeats) / 1000

    def __call__(self, work: Work) -> float:
        """The median seconds of one call."""
        return max(self._with_emptying(work) - self._emptying, 0.0)


def _milliseconds(replay: Work, count: int, repeats: int) -> float:
    """The median for one replay, between `count` marks that are `repeats` replays apart."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count)]
    for mark in marks:
        for _ in range(repeats):
            replay()
        mark.record()
    marks[-1].synchronize()
    return float(median(a.elapsed_time(b) for a, b in pairwise(marks))) / repeats
