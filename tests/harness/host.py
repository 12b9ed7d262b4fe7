"""csrc/cuda, built for the host with AddressSanitizer and UBSan.

As a pytest plugin, it puts that build behind the `cuda` back end. Python must have been started
with `environment()`. The build holds faults, each of which only IMKERN_FAULT turns on.
"""

import os
import shutil
from pathlib import Path

from imkern.on_torch.kernels.cuda.compiled import BINDINGS, KERNELS
from imkern.runtime.compiled.native import CSRC, HOST_FLAGS, Command, Extension, cxx
from tests.harness.sanitized import SANITIZE, included, preloaded

FAULTS = {
    "if (i < count) raw.items[i]": 'if (i < count + planted("index")) raw.items[i]',
    "__syncthreads();  // every warp has written": 'if (!planted("barrier")) __syncthreads();',
    "constexpr int kWarp = 32;": """constexpr int kWarp = 32;
        inline bool planted(const char* name) {
          static const char* const fault = getenv("IMKERN_FAULT");
          return fault && !strcmp(fault, name);
        }""",
}


def extension(root):
    device = (*HOST_FLAGS, *SANITIZE, "-g1", "-xc++", *included())
    bindings = Command(cxx, (*HOST_FLAGS, '-DIMKERN_DEVICE_TYPE="cpu"'))
    sources = [(BINDINGS, bindings), *((cu, Command(cxx, device)) for cu in KERNELS)]
    return Extension("imkern_harness", sources, Command(cxx, SANITIZE), Path(root))


def environment(folder):
    header = shutil.copytree(CSRC, folder / "csrc") / "cuda" / "device.cuh"
    source = header.read_text()
    for right, switched in FAULTS.items():
        assert source.count(right) == 1
        source = source.replace(right, switched)
    header.write_text(f"#include <cstdlib>\n#include <cstring>\n{source}")
    extension(folder / "csrc").build()
    return preloaded() | {"IMKERN_HARNESS": str(folder / "csrc")}


def pytest_collection():
    from imkern.on_torch.kernels import cuda

    module = extension(os.environ["IMKERN_HARNESS"]).load()
    cuda.library = lambda device: module
