"""Recording the kernels that a schedule calls, on memory of its own, to replay them from C++."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from imkern.kernels.cpu.compiled import library

Result = TypeVar("Result")
_ALLOCATIONS = (torch.ops.aten.empty_like.default, torch.ops.aten.new_empty.default)
_CACHE_LINE = 64


class _Workspace(TorchDispatchMode):
    """Hands out buffers, and hands one out again once nothing refers to it.

    A replay runs in the order of recording, so that is safe then too. Pages that no replay
    reaches are never touched.
    """

    def __init__(self) -> None:
        super().__init__()
        self._free: dict[int, list[Any]] = defaultdict(list)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in _ALLOCATIONS and not op.is_view:
            raise RuntimeError(f"{op} is not one of the CPU's kernels, so it cannot be recorded.")
        fresh = op(*args, **kwargs or {})
        if op.is_view or not fresh.nbytes:
            return fresh
        free = self._free[fresh.nbytes]
        buffer = free.pop() if free else np.empty(fresh.nbytes + _CACHE_LINE, np.uint8)
        lent = buffer[-buffer.ctypes.data % _CACHE_LINE :][: fresh.nbytes]
        weakref.finalize(lent, free.append, buffer).atexit = False
        return torch.from_numpy(lent).view(fresh.dtype).view(fresh.shape)


class Recording(Generic[Result]):
    """`work` must leave all arithmetic to the kernels. Whatever else they read must outlive this.

    Its matrices have a row for each of `tokens` or of `sequences`, and a replay may use fewer.
    """

    def __init__(self, work: Callable[[], Result], tokens: int, sequences: int) -> None:
        self._steps, self._workspace = library().Recording(tokens, sequences), _Workspace()
        with self._workspace:
            self.result: Result = self._steps.record(work)

    def replay(self, tokens: int, sequences: int) -> None:
        self._steps.replay(tokens, sequences)
