"""What `engine.capture` asks of torch.cuda, for tensors on the host.

A graph notes each operation and each Triton launch with its tensors, and a replay runs just those
again on the same tensors. So whatever Python decided during the capture stays as it was, and a
capture changes no tensor that was there before it. What CUDA forbids in a capture breaks it.

Devices are numbers, as in CUDA 12: making one current gives it a context.
"""

import threading
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from imkern.on_torch.engine import capture

# They wait for the device, or copy from the host.
_FORBIDDEN = (
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "equal",
    "lift_fresh",
    "masked_select",
    "nonzero",
)
_OWN, _CPU = threading.local(), torch.DispatchKeySet(torch.DispatchKey.CPU)


def _tensors(tree):
    return [one for one in tree_leaves(tree) if isinstance(one, torch.Tensor)]


def break_capture(reason):
    if graph := getattr(_OWN, "graph", None):
        graph.broken = True
        raise RuntimeError(f"{reason} is not permitted when a stream is capturing")


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.broken = [], False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        _OWN.graph = self.__enter__()

    def capture_end(self):
        _OWN.graph = self.__exit__(None, None, None)
        if self.broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in _FORBIDDEN:
            break_capture(op)
        if op.namespace == "imkern":  # a graph holds an op's launches, and none of its Python
            with self:
                return op.redispatch(_CPU, *args, **kwargs or {})
        call = partial(op, *args, **kwargs or {})
        if op._schema.is_mutable:
            self.steps.append(call)
            return (kwargs or {}).get("out", args[0])
        with _disable_current_modes():
            result = call()
        given = {one.untyped_storage().data_ptr() for one in _tensors((args, kwargs))}
        made = _tensors(result)
        if made and made[0].untyped_storage().data_ptr() not in given:
            self.steps.append(lambda: [*map(torch.Tensor.copy_, made, _tensors(call()))])
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for step in self.steps:
                step()

    def __del__(self):
        with suppress(RuntimeError):
            break_capture("destroying a graph")


def install(monkeypatch, index=1):
    """Graphs are then those of device `index`. Returns the devices that have a context."""
    contexts, streams = set(), {}

    def exchange(device, makes_context=True):
        before = getattr(_OWN, "device", 0)
        if device >= 0:
            _OWN.device = device
            contexts.update([device] * makes_context)
        return before

    def stream_on(device):
        return SimpleNamespace(device=torch.device("cuda", device), wait_event=lambda event: None)

    def current_stream(device=None):
        device = exchange(-1) if device is None else _index(device)
        return streams.setdefault(device, stream_on(device))

    def event():
        return SimpleNamespace(
            record=lambda stream: contexts.add(stream.device.index), synchronize=lambda: None
        )

    stand_ins = {
        "_exchange_device": exchange,
        "_maybe_exchange_device": partial(exchange, makes_context=False),
        "current_device": lambda: exchange(-1),
        "current_stream": current_stream,
        "set_stream": lambda stream: exchange(stream.device.index),
        "graph_pool_handle": lambda: (0, 1),
        "CUDAGraph": Graph,
        "Event": event,
        "_sleep": lambda cycles: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "_get_device_index", lambda one, *_, **__: _index(one))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None, raising=False)
    monkeypatch.setattr(capture, "_unused_stream", lambda: stream_on(exchange(-1)))
    monkeypatch.setattr(
        capture, "recorder", lambda _: capture.Recorder(torch.device("cuda", index))
    )
    # Or the `torch` back end would ask whether Anderson has converged, as it does on a CPU alone.
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: bool(getattr(_OWN, "graph", None)))
    with suppress(ImportError):
        _note_launches(monkeypatch)
    return contexts


def _index(device):
    return getattr(_OWN, "device", 0) if device is None else getattr(device, "index", device)


def _note_launches(monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    def launch(self, *args, run=GridExecutor.__call__, **options):
        if graph := getattr(_OWN, "graph", None):
            return graph.steps.append(partial(run, self, *args, **options))
        return run(self, *args, **options)

    monkeypatch.setattr(GridExecutor, "__call__", launch)
