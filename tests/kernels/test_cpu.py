"""What is particular to the C++ kernels: targets, threads, the build and the bindings."""

import platform
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

import imkern
from imkern.on_torch.kernels import cpu
from imkern.on_torch.kernels.cpu import products
from imkern.runtime.compiled import extensions, native
from imkern.runtime.compiled.extensions import FLAGS, TARGETS
from imkern.runtime.compiled.processor import library
from imkern.runtime.contract import Heads, Sequences
from tests.judging import ROOT, run_python
from tests.support import batch_of, outputs_and_gradients, tiny_model


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 targets")
@pytest.mark.parametrize("target", ["avx2", "default"])
def test_narrower_vectors_meet_the_contract(target):
    """`default` has the 128-bit vectors of NEON."""
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has no AVX2")
    tests = ("tests/kernels/test_contract.py", *ROOT.glob("tests/kernels/test_packed*.py"))
    tests += ("-k", "(cpu and (float32 or float64)) or test_packed")
    assert " passed" in run_python("-m", "pytest", "-q", *tests, ATEN_CPU_CAPABILITY=target)


@pytest.mark.parametrize(
    ("compiler", "flags", "instruction"),
    [
        ("aarch64-linux-gnu-g++", (), r"fmla\sv[0-9]+\.4s"),
        ("x86_64-linux-gnu-g++", TARGETS["avx512"], "vfmadd.*zmm"),
    ],
    ids=["neon", "avx512"],
)
def test_compiles_to_vector_instructions(compiler, flags, instruction):
    source = """
        #include "cpu/activations.h"
        #include "cpu/anderson.h"
        #include "cpu/attention.h"
        #include "cpu/gelu.h"
        #include "cpu/norm.h"
        #include "cpu/rotary.h"
        #include "cpu/step.h"
        #include "cpu/sums.h"
        using namespace imkern::cpu;
        auto a = attention_vjp_tangent<float>; auto b = gelu_vjp_tangent<float>;
        auto c = residual<float>; auto d = residual_tangent<float>; auto e = polyak_step<float>;
        auto f = column_sums<float>; auto g = parallel_gemm<float>; auto h = anderson_step<float>;
        auto i = activate_vjp_tangent<float>; auto j = rotate<float>; auto k = pre_norm<float>;
    """
    command = [tool(compiler), *FLAGS, *flags, f"-I{native.CSRC}", "-Wall", "-Wextra", "-Werror"]
    assembly = subprocess.check_output(
        [*command, "-S", "-xc++", "-", "-o-"], input=source, text=True
    )
    assert len(re.findall(instruction, assembly)) > 100


def test_results_do_not_depend_on_threads_or_on_the_batch():
    model = imkern.apply(
        tiny_model(dtype=torch.float32, hidden=96, inner=300),
        imkern.IMConfig(solver="polyak"),
        "cpu",
    )
    batch, before, results = batch_of(150, 7, 99), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(outputs_and_gradients(model, batch))
    finally:
        torch.set_num_threads(before)
    names = [name for name in results[0] if not name.startswith("embeddings")]
    assert all(torch.equal(results[0][name], results[1][name]) for name in names)
    assert torch.equal(model(batch["input_ids"][1:2, :7])[0][0], results[0]["output"][150:157])


@pytest.mark.skipif(platform.system() != "Linux", reason="relies on memory being mapped lazily")
def test_offsets_past_2_to_the_31():
    torch.use_deterministic_algorithms(False)  # or all 8 GB would be touched
    z = torch.empty(2**31 + 64).as_strided((3, 32), (2**30, 1)).normal_()
    weight = torch.randn(5, 32)
    y = cpu.product([weight], None, torch.float32).apply(z, bias=False)
    torch.testing.assert_close(y, z @ weight.T)
    torch.testing.assert_close(cpu.gelu(z), torch.nn.functional.gelu(z))


def test_the_build_knows_nothing_of_torch_so_it_survives_an_upgrade():
    needed = subprocess.check_output([tool("readelf"), "-d", library().__file__], text=True)
    assert "libgomp" in needed or "libomp" in needed
    assert "torch" not in needed
    assert "libc10" not in needed


def test_a_changed_source_or_target_gets_its_own_build(tmp_path):
    moved = replace(
        extensions.kernels("avx2"), root=shutil.copytree(native.CSRC, tmp_path / "csrc")
    )
    assert moved.path == extensions.kernels("avx2").path != extensions.kernels("avx512").path
    with (moved.root / "math" / "gelu.h").open("a") as header:
        header.write("\n")
    assert moved.path != extensions.kernels("avx2").path


def heads(*offsets, number=1):
    return Heads(Sequences(torch.tensor(offsets), 4, 4), number, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cpu.gelu(x.half()), "matching dtypes"),
        (lambda x: cpu.gelu(x.to("meta")), "storage|CPU tensors"),
        (lambda x: cpu.gelu(x.T), "contiguous rows"),
        (lambda x: cpu.gelu(x[None]), "vectors and matrices"),
        (lambda x: cpu.gelu_vjp(x, x[:2]), "matching shapes"),
        (lambda x: cpu.attention(x, heads(0, 9)), "offsets"),
        (lambda x: cpu.attention(x, heads(0, 5, 4)), "offsets"),
        (lambda x: cpu.attention(x, heads(0, 4, number=4)), "heads that divide"),
    ],
)
def test_the_bindings_check_their_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(4, 6))


def test_arms_integer_products_under_an_emulator(tmp_path):
    source, program = ROOT / "tests/harness/arm_products.cpp", tmp_path / "products"
    command = [tool("aarch64-linux-gnu-g++"), *FLAGS, "-static", f"-I{native.CSRC}"]
    subprocess.run([*command, source, "-o", program], check=True, capture_output=True)
    errors = subprocess.check_output([tool("qemu-aarch64"), program], text=True).split()
    assert len(errors) == 9
    assert all(float(one) < 12 * torch.finfo(torch.float32).eps for one in errors)


def test_the_compiler_keeps_a_function_that_only_prefetches():
    source = """
        #include "cpu/packed.h"
        void f(imkern::cpu::Results to) { imkern::cpu::packed_detail::prefetch(to, 0, 6, 0, 64); }
    """
    command = [*native.cxx(), *FLAGS, f"-I{native.CSRC}", "-S", "-o", "-", "-x", "c++", "-"]
    assert re.search(
        r"\t(prefetcht|prfm)", subprocess.check_output(command, input=source, text=True)
    )


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_without_16_bit_instructions_a_product_rounds_and_runs_in_fp32(
    dtype, repeated, monkeypatch
):
    monkeypatch.setattr(products, "native_instructions", lambda precision: None)
    monkeypatch.setattr(products, "_torch_is_fast", lambda dtype: False)
    (weight, x, dy), total = torch.randn(3, 40, 40), torch.zeros(40, 40)
    product = products.product([weight], None, dtype, repeated=repeated)
    product.accumulate(total, dy, x, 0.5)
    got = product.apply(x, bias=False), product.transpose(dy), total
    weight, x, dy = (one.to(dtype).float() for one in (weight, x, dy))
    torch.testing.assert_close(got, (x @ weight.T, dy @ weight, 0.5 * dy.T @ x), rtol=0, atol=2e-5)
