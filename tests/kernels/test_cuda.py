"""The CUDA C++ kernels with no GPU: on the host harness, and through the compiler's reports."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from imkern.errors import UnavailableError
from imkern.runtime import backends
from imkern.runtime.compiled.native import CSRC
from tests.judging import ROOT, SLOW

triton = pytest.importorskip("triton")

from imkern.on_torch.kernels.cuda.compiled import extension  # noqa: E402
from tests.harness import host  # noqa: E402


@pytest.fixture(scope="module")
def on_the_harness(tmp_path_factory):
    variables = os.environ | host.environment(tmp_path_factory.mktemp("harness"))

    def run(*tests, fault=""):
        command = [sys.executable, "-m", "pytest", "-qsx", "-p", "tests.harness.host", *tests]
        environment = variables | {"TRITON_INTERPRET": "1", "IMKERN_FAULT": fault}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


def test_the_contract_holds_under_the_sanitizers(on_the_harness):
    tests = ("tests/kernels/test_contract.py", "tests/solvers", "tests/engine/test_ops.py")
    tests += ("tests/kernels/test_inference.py", "tests/kernels/test_int8.py")
    ours = "gelu or rotate or add_norm or test_pre_norm or residual or _step or sums"
    ours += " or segments or same_masks or memory_layout or inference_kernels or long_texts"
    ours += " or quantiz"
    tritons = "anderson or test_activate"
    status, log = on_the_harness(*tests, "-k", f"cuda and ({ours}) and not ({tritons})")
    assert status == 0, log[-4000:]
    assert int(re.findall(r"(\d+) passed", log)[0]) >= 106


@pytest.mark.parametrize(
    ("fault", "symptom"), [("index", "heap-buffer-overflow"), ("barrier", "1 failed")]
)
def test_the_harness_catches_a_wrong(fault, symptom, on_the_harness):
    tests = ("tests/kernels/test_contract.py", "-k", "cuda and float32 and test_add_norm")
    status, log = on_the_harness(*tests, fault=fault)
    assert status != 0
    assert symptom in log


def test_compiles_without_spills_and_with_wide_loads():
    """One build of sm_75's, whose PTX is assembled for the later architectures too."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    built, own = extension(75), "code=sm_75"

    def for_all(command):
        return replace(
            command, flags=tuple(f.replace(own, "code=[sm_75,sm_80,sm_90]") for f in command.flags)
        )

    built = replace(
        built, sources=[(source, for_all(command)) for source, command in built.sources]
    )

    def dump(option):
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        variables = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output([tool, option, built.build()], text=True, env=variables)

    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", dump("--dump-resource-usage"))
    kernels = [(name, int(stack)) for name, _, stack in usage if "kernelId" not in name]  # no fp64
    assert len(kernels) == 3 * 91
    assert not [name for name, stack in kernels if stack]
    narrow = [code for code in dump("-sass").split("Function : ")[1:] if "LDG.E.128" not in code]
    scalars = r"\S*(polyak_size|polyak_k|segment_products)_kernel"  # or rows at any offset
    assert all(re.match(scalars, code) for code in narrow)
    with pytest.raises(ValueError, match="CUDA tensors"):
        built.load().gelu(torch.ones(1, 8), torch.ones(1, 8))


@pytest.mark.parametrize("source", ["cuda/quantize.cu", "cuda/inference.cu"][: 1 + SLOW])
def test_a_kernel_that_starts_early_waits_before_it_touches_memory(source):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    flags = dict(extension(90).sources)[source].flags
    command = ["nvcc", *flags, f"-I{CSRC}", "-ptx", CSRC / source, "-o", "-"]
    kernels = subprocess.check_output(command, text=True).split(".entry ")[1:]
    firsts = [re.search(r"griddepcontrol\.wait|\b(ld|st)\.global", code)[0] for code in kernels]
    assert {*firsts} == {"griddepcontrol.wait"}


def test_what_it_needs_is_named(monkeypatch, tmp_path):
    with pytest.raises(UnavailableError, match="on a CUDA device"):
        backends.load("cuda", torch.device("cpu"))
    with pytest.raises(UnavailableError, match="sm_75 or later"):
        extension(70)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("IMKERN_CACHE", str(tmp_path))
    with pytest.raises(UnavailableError, match="nvcc was not found"):
        extension(90).build()
