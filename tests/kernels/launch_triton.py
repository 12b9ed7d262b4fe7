"""What a stand-in driver is asked to launch, by Triton's own dispatch and by imkern's."""

import ctypes
from unittest.mock import patch

import triton
from torch.utils._python_dispatch import TorchDispatchMode

from imkern import IMConfig
from tests.harness import driver

DESCRIPTOR = "map", "i32", "i32", "i64", "i64"  # with its shape and its strides
ENCODE = "(long* map, int, int, long address) { *map = address; return 0; }"


class Config(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = (("grid, block and shared", ctypes.c_uint * 7), ("stream", ctypes.c_size_t))


class SameMemory(TorchDispatchMode):
    """Each run gets the tensors of the first."""

    def __init__(self):
        super().__init__()
        self.tensors, self.used = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not ("empty" in op.name() or "searchsorted" in op.name()):  # which finds rows' texts
            return op(*args, **kwargs or {})
        if self.used == len(self.tensors):
            self.tensors.append(op(*args, **kwargs or {}))
        self.used += 1
        return self.tensors[self.used - 1].detach()


def report():
    seen, binaries, run = [], [], triton.JITFunction.run

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_long, ctypes.POINTER(ctypes.c_void_p))
    def note(config, function, values):
        sizes = [4 if kind == "i32" else 8 for kind in kinds[function]]
        given = [ctypes.string_at(values[i], size).hex() for i, size in enumerate(sizes)]
        shape = list(getattr(config[0], "grid, block and shared"))
        seen.append([function, shape, config[0].stream, given])

    def loaded(binary, load=triton.compiler.CompiledKernel._init_handles):
        load(binary)
        given = (kind for kind in binary.src.signature.values() if kind != "constexpr")
        kinds[binary.function] = [
            part for kind in given for part in (DESCRIPTOR if "tensordesc" in kind else [kind])
        ]

    def dispatch(*args, **kwargs):
        binaries.append(run(*args, **kwargs))
        return binaries[-1]

    def launches(call):
        seen.clear()
        binaries.clear()
        memory.used = 0
        with memory:
            call()
        return {"launches": list(seen), "dispatched": len(binaries)}

    kinds, found, address = {}, {}, ctypes.cast(note, ctypes.c_void_p).value
    hook = f"(void* a, long b, void* c) {{ ((void (*)(void*, long, void*)){address})(a, b, c); return 0; }}"  # noqa: E501
    with (
        driver.idle_gpu(cuLaunchKernelEx=hook, cuTensorMapEncodeTiled=ENCODE),
        patch.object(triton.compiler.CompiledKernel, "_init_handles", loaded),
        patch.object(triton.JITFunction, "run", dispatch),
    ):
        for solver in ("polyak", "anderson"):
            call, memory = driver.frozen_layer(IMConfig(solver=solver)), SameMemory()
            with driver.through_tritons_dispatch():
                theirs = launches(call)
            call()
            found[solver] = {"triton": theirs, "imkern": launches(call)}
    return found
