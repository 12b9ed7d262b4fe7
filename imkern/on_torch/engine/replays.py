"""An op's calls as CUDA graphs: one for each set of shapes and settings.

A replay copies its tensors in and its results out, so nothing that a caller holds lies in a
graph's memory. One graph then serves all layers of a kind, in any order and any number of times.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from imkern.errors import warn_slower
from imkern.on_torch.autograd import first_use, memory
from imkern.on_torch.engine import capture

Results = tuple[Tensor, list[Tensor]]
Op = Callable[..., Results]

_ALIGNMENT = 512  # bytes, as torch's allocator has it. Triton and cuBLAS choose kernels by it.
_MOST_GRAPHS = 1024
_SHARE = 1 / 8  # of the activations' budget, for the tensors of one call


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: capture.Work
    outputs: list[Tensor]

    def __call__(self, given: Sequence[Any]) -> Results:
        _copy(self.inputs, _tensors(given))
        self.replay()
        _copy(results := [*map(torch.empty_like, self.outputs)], self.outputs)
        return results[0], results[1:]


def _flat(values: Sequence[Any]) -> list[Any]:
    return [part for value in values for part in (value if isinstance(value, list) else [value])]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [part for part in _flat(values) if isinstance(part, Tensor)]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """torch copies a list in a few launches only if it has one dtype."""
    for dtype in {target.dtype for target in targets}:
        to, of = ([t for t in tensors if t.dtype == dtype] for tensors in (targets, sources))
        torch._foreach_copy_(to, of)


def _unowned(tensor: Tensor) -> Tensor:
    """The same memory, which later captures may use too. The graphs' pool keeps it mapped."""
    held = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        held.data_ptr(), tensor.device, held.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _agree(got: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """An overflow, as under a loss scaler, shows nothing."""
    ours, theirs = (torch.cat([t.flatten().double() for t in own]) for own in (got, expected))
    gap, size = float((ours - theirs).norm()), float(theirs.norm())
    return not math.isfinite(size) or gap <= first_use.allowance(dtype, 0) * size


class Replays:
    """The graphs of one device. Any thread may call it, with gradients off."""

    def __init__(self, recorder: capture.Recorder, device: torch.device) -> None:
        self.graphs: dict[Hashable, _Graph | None] = {}  # None for a call that is too large
        self._recorder, self._device, self._can_capture = recorder, device, True
        self._room = torch.empty(0, dtype=torch.uint8, device=device)

    def __call__(self, op: Op, given: Sequence[Any], dtype: torch.dtype, judged: slice) -> Results:
        """`op(*given)`, whose products are in `dtype`.

        A new graph is kept only if those of its results that are `judged` agree with the op's.
        """
        kinds = ((t.shape, t.dtype) if isinstance(t, Tensor) else t for t in _flat(given))
        key = op, torch.backends.cuda.matmul.fp32_precision, *kinds
        with self._recorder.turn():
            if graph := self.graphs.get(key):
                return graph(given)
            results = op(*given)
            if self._can_capture and key not in self.graphs:
                try:
                    graph = self._capture(op, given, results)
                    expected = _flat(results)[judged]
                    if graph and not _agree(_flat(graph(given))[judged], expected, dtype):
                        self.graphs.clear()
                        raise capture.CaptureError("its replay gave another result")
                    self.graphs[key] = graph
                except (capture.CaptureError, torch.OutOfMemoryError) as error:
                    self._can_capture = False
                    warn_slower(f"Training will capture no more CUDA graphs: {error}")
            return results

    def _capture(self, op: Op, given: Sequence[Any], results: Results) -> _Graph | None:
        tensors = _tensors(given)
        size = sum(tensor.nbytes for tensor in (*tensors, *_tensors(results)))
        if size > _SHARE * memory.budget(self._device):
            return None
        if len(self.graphs) >= _MOST_GRAPHS:
            raise capture.CaptureError(f"it has met {_MOST_GRAPHS} shapes and settings")
        _copy(inputs := self._places(tensors), tensors)
        each, outputs = iter(inputs), list[Tensor]()
        fixed = tree_map_only(Tensor, lambda _: next(each), tuple(given))
        op(*fixed)  # a capture forbids compiling, and these tensors may be aligned otherwise
        replay = self._recorder.record(lambda: outputs.extend(_tensors(op(*fixed))))
        return _Graph(inputs, replay, [*map(_unowned, outputs)])

    def _places(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Dense tensors like these, in the buffer that graphs share. Earlier graphs keep theirs."""
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
        *starts, size = accumulate(sizes, initial=0)
        if size > len(self._room):
            self._room = self._room.new_empty(max(size, 2 * len(self._room)))
        return [
            self._room[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=True)
        ]
