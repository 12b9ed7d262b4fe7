"""The CUDA C++ kernels with no GPU: on the host harness, and through the compiler's reports."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from imkern.kernels import backends, native
from imkern.kernels.contract import UnavailableError
from tests.support import ROOT

triton = pytest.importorskip("triton")

from imkern.kernels.cuda.compiled import extension  # noqa: E402
from tests.harness import host  # noqa: E402


def on_the_harness(sources, *tests):
    command = [sys.executable, "-m", "pytest", "-qsx", "-p", "tests.harness.host", *tests]
    environment = os.environ | host.environment(sources) | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_contract_holds_under_the_sanitizers():
    tests = ("tests/kernels/test_contract.py", "tests/solvers", "tests/runtime/test_ops.py")
    ours = "gelu or geglu or rotate or add_norm or test_pre_norm or residual or _step or sums"
    ours += " or segments or same_masks or memory_layout"
    status, log = on_the_harness(native.CSRC, *tests, "-k", f"cuda and ({ours}) and not anderson")
    assert status == 0, log[-4000:]
    assert int(re.findall(r"(\d+) passed", log)[0]) >= 60


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("if (i < count) raw.items[i]", "if (i <= count) raw.items[i]", "heap-buffer-overflow"),
        ("__syncthreads();  // every warp has written", "", "1 failed"),
    ],
    ids=["a wrong index", "a missing barrier"],
)
def test_the_harness_catches(right, wrong, symptom, tmp_path):
    header = shutil.copytree(native.CSRC, tmp_path / "csrc") / "cuda" / "device.cuh"
    assert header.read_text().count(right) == 1
    header.write_text(header.read_text().replace(right, wrong))
    tests = ("tests/kernels/test_contract.py", "-k", "cuda and float32 and test_add_norm")
    status, log = on_the_harness(tmp_path / "csrc", *tests)
    assert status != 0
    assert symptom in log


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_compiles_without_spills_and_with_wide_loads(architecture):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    built = extension(architecture)

    def dump(option):
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        variables = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output([tool, option, built.build()], text=True, env=variables)

    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", dump("--dump-resource-usage"))
    kernels = [(name, int(stack)) for name, _, stack in usage if "kernelId" not in name]  # no fp64
    assert len(kernels) == 82
    assert not [name for name, stack in kernels if stack]
    narrow = [code for code in dump("-sass").split("Function : ")[1:] if "LDG.E.128" not in code]
    scalars = r"\S*(polyak_size|polyak_k|segment_products)_kernel"  # or rows at any offset
    assert all(re.match(scalars, code) for code in narrow)
    with pytest.raises(ValueError, match="CUDA tensors"):
        built.load().gelu(torch.ones(1, 8), torch.ones(1, 8))


def test_what_it_needs_is_named(monkeypatch, tmp_path):
    with pytest.raises(UnavailableError, match="on a CUDA device"):
        backends.load("cuda", torch.device("cpu"))
    with pytest.raises(UnavailableError, match="sm_75 or later"):
        extension(70)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("IMKERN_CACHE", str(tmp_path))
    with pytest.raises(UnavailableError, match="nvcc was not found"):
        extension(90).build()
