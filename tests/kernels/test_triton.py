"""What is particular to the Triton kernels: compilation for real GPUs, and how they launch."""

import json
from functools import cache

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.kernels import backends
from imkern.kernels.contract import DualPrecision, Field, Heads, Sequences
from tests.judging import assert_exact, run_python
from tests.support import batch_of, clone, outputs_and_gradients, tiny_model

triton = pytest.importorskip("triton")
T4_SHARED_MEMORY = 64 * 1024
BUILDS = [
    "80 --dtype bfloat16 --both-blocks",
    "90 --dtype bfloat16 --both-blocks",
    "80 --dtype float32",
    "90 --dtype float32 --both-blocks",
    "90 --dtype float32 --precision high",
    "80 --dtype float16 --hidden 312",
    "75 --dtype float16 --hidden 384",
]


@cache
def reports():
    lines = run_python(
        "-m", "tests.kernels.compile_triton", *" + ".join(BUILDS).split(), TRITON_INTERPRET=None
    )
    return dict(zip(BUILDS, map(json.loads, lines.splitlines()), strict=True))


@pytest.mark.parametrize("options", BUILDS)
def test_every_kernel_compiles_once_and_fits(options):
    report, pre_norm = reports()[options], ("_geglu", "_rotate", "_bare_residual")
    assert {kernel["name"] for kernel in report["kernels"]} == {
        *("forward", "jvp", "vjp_queries", "vjp_keys", "_gelu", "_forward", "_vjp", "_jvp"),
        *("_fixed_step", "_polyak_slope", "_polyak_update", "_row_dots", "_polyak_direction"),
        *("_anderson_record", "_anderson_solve", "_anderson_mix", "_column_sums"),
        *("_segment_outer", "_segment_products", "_segment_scale", "_explicit_step"),
        *(pre_norm if "both" in options else ()),
    }
    assert not [kernel for kernel in report["kernels"] if kernel["spilled"]]
    assert max(kernel["shared"] for kernel in report["kernels"]) <= T4_SHARED_MEMORY
    assert report["recompiled"] == 0


def test_a_batch_of_70000_by_512_has_a_legal_grid_and_64_bit_offsets():
    report = reports()["90 --dtype bfloat16 --both-blocks"]
    assert 65_535 < report["largest_grid"][0] < 2**31
    assert report["largest_grid"][1] <= 65_535
    assert not [kernel for kernel in report["kernels"] if not kernel["wide_offsets"]]


def test_fp32_products_follow_torchs_tf32_setting():
    def with_tf32(options):
        return {kernel["name"] for kernel in reports()[options]["kernels"] if kernel["tf32"]}

    assert not with_tf32("90 --dtype float32 --both-blocks")
    attention = {"forward", "jvp", "vjp_queries", "vjp_keys"}
    assert with_tf32("90 --dtype float32 --precision high") == attention


def test_a_launch_happens_on_the_device_of_its_tensors(monkeypatch):
    from imkern.kernels.triton.launch import launch

    class OnSecondGpu:
        is_cuda = True

        def get_device(self):
            return 1

    current, seen = [0], []

    def exchange(index):
        previous, current[0] = current[0], index
        return previous

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    launch({(1,): lambda *_, **__: seen.append(current[0])}, (1,), OnSecondGpu())
    assert (seen, current) == ([1], [0])


def test_sizes_past_the_limits_are_refused():
    kernels, wide = backends.module("triton"), torch.zeros(1, 3 * 8200)
    with pytest.raises(ValueError, match="head sizes up to 128"):
        kernels.attention(wide, Heads(Sequences(torch.tensor([0, 1]), 1, 1), 1, None))
    with pytest.raises(ValueError, match="hidden sizes up to 8192"):
        kernels.fixed_step(DualPrecision(wide, wide), wide, wide, Field(1, 1), 0.1)


@pytest.mark.gpu
def test_on_the_last_gpu_and_a_side_stream():
    model, batch, config = tiny_model(), batch_of(9, 4), IMConfig(steps=2, lr=0.1)
    expected = outputs_and_gradients(imkern.apply(clone(model), config, "torch"), batch)
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    imkern.apply(model.to(device), config, "triton")
    assert_exact(outputs_and_gradients(model, batch), expected)
    with torch.cuda.stream(side := torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)  # work on any other stream would overtake the inputs
        got = outputs_and_gradients(model, batch)
    side.synchronize()
    assert_exact(got, expected)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    z = torch.zeros(2**31 // 3072 + 8, 3072, dtype=torch.float16, device="cuda")
    z[-4:].normal_()
    got = backends.load("triton", z.device).gelu(z)[-4:]
    torch.testing.assert_close(got, torch.nn.functional.gelu(z[-4:]))
