"""What is particular to the Triton kernels: compilation for real GPUs, and how they launch."""

import json
from functools import cache, partial

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.runtime import backends
from imkern.runtime.contract import DualPrecision, Field, Heads, Sequences
from tests.judging import GPU, SLOW, assert_exact, error, run_python
from tests.support import batch_of, clone, outputs_and_gradients, tiny_model

triton = pytest.importorskip("triton")
tl = triton.language
T4_SHARED_MEMORY, LEAST_SINCE_SM_80 = 64 * 1024, 99 * 1024
HOPPER = "90 --dtype bfloat16 --both-blocks --frozen all --reshape"
# These builds differ from the others in their tensor cores, which the row kernels do not use.
SOME = "" if SLOW else " --products"
FP32 = "90 --dtype float32 --reshape" + " --both-blocks" * SLOW
TF32 = "90 --dtype float32 --precision high" + SOME
BLACKWELL = "100 --dtype float16 --hidden 312 --frozen stock" + SOME
RTX_50 = "120 --dtype bfloat16 --frozen stock" + SOME
BUILDS = [
    "86 --dtype bfloat16 --both-blocks" + SOME,
    HOPPER,
    RTX_50,
    FP32,
    TF32,
    BLACKWELL,
    "75 --dtype float16 --hidden 384",
]
FAMILIES = ["90 --families deberta-v2 mpnet"]
OPTIONS = ["90 --options"]
INT8 = [f"{card} --int8" for card in (86, 90, 120)]
if SLOW:  # sm_80 and sm_89 take the instructions of sm_86, and have no less shared memory
    BUILDS += ["80 --dtype bfloat16 --both-blocks", "89 --dtype bfloat16"]
    OPTIONS += [f"{card} --options" for card in (86, 100, 120, "75 --dtype float16")]
    OPTIONS += [f"90 --dtype float32 --options --precision {one}" for one in ("highest", "high")]
    INT8 += ["100 --int8", "75 --int8 --dtype float32"]
    EVERY = "--families bert deberta-v2 mpnet albert modernbert nomic_bert"
    FAMILIES += [f"{card} {EVERY} --every-candidate" for card in (80, 86, 90, 100, 120)]
    FAMILIES += [f"75 --dtype float16 {EVERY}", f"90 --dtype float32 {EVERY}"]
ATTENTION = {"forward", "jvp", "vjp"}


@cache
def reports():
    # The stand-in driver stays loaded, so it comes last.
    jobs = [*BUILDS, *FAMILIES, *OPTIONS, *INT8, "launches"]
    variables = {"TRITON_INTERPRET": None, "TRITON_DISABLE_LINE_INFO": "1"}
    lines = run_python("-m", "tests.kernels.compile_triton", *" + ".join(jobs).split(), **variables)
    return dict(zip(jobs, map(json.loads, lines.splitlines()), strict=True))


def shared_memory(options):
    """Only sm_90 has tiles of its own."""
    return {"75": T4_SHARED_MEMORY, "90": 227 * 1024}.get(options.split()[0], LEAST_SINCE_SM_80)


def having(options, feature, wanted=True):
    return {one["name"] for one in reports()[options]["kernels"] if one[feature] == wanted}


@pytest.mark.parametrize("options", BUILDS)
def test_every_kernel_compiles_once_and_fits(options):
    report, pre_norm = reports()[options], ("_rotate", "_bare_residual")
    rows = {
        *("_activate", "_forward", "_vjp", "_jvp"),
        *("_fixed_step", "_polyak_slope", "_polyak_update", "_row_dots", "_polyak_direction"),
        *("_anderson_record", "_anderson_solve", "_anderson_mix", "_column_sums"),
        *("_segment_outer", "_segment_products", "_segment_scale", "_explicit_step"),
        "_sequence_sums",
        *(pre_norm if "both" in options else ()),
    }
    assert {kernel["name"] for kernel in report["kernels"]} == {
        *ATTENTION,
        "vjp_means",
        *(() if "products" in options else rows),
        *(["_product"] if "frozen" in options else ()),
    }
    assert not [kernel for kernel in report["kernels"] if kernel["spilled"]]
    for kernel in report["kernels"]:
        others = LEAST_SINCE_SM_80 if options.startswith("90") else T4_SHARED_MEMORY
        limit = shared_memory(options) if kernel["name"] == "_product" else others
        assert kernel["shared"] <= limit, kernel
    assert report["recompiled"] == 0


@pytest.mark.parametrize("options", FAMILIES)
def test_whole_models_compile_and_fit(options):
    kernels = reports()[options]["kernels"]
    assert {"_embed", "_pool", "_normalize", "_activate", "forward"} <= {k["name"] for k in kernels}
    limit = shared_memory(options)
    assert not [kernel for kernel in kernels if kernel["shared"] > limit]
    # One of sm_90's tiles halves its registers to fit twice, and was the fastest with this spill.
    spills = {(k["name"], k["registers"], k["spilled"]) for k in kernels if k["spilled"]}
    assert spills <= ({("_product", 128, 16)} if options.startswith("90") else set())
    if options == FAMILIES[0]:  # in which every row is wide enough
        assert having(options, "wide_loads", False) == {"_list_tiles"}


@pytest.mark.parametrize("options", OPTIONS)
def test_other_tiles_activations_and_relative_derivatives_compile_and_fit(options):
    kernels = reports()[options]["kernels"]
    names = {"jvp", "vjp", "vjp_means", "_sum_by_bucket", "_list_tiles", "_activate", "_forward"}
    assert {kernel["name"] for kernel in kernels} == names
    assert not [one for one in kernels if one["spilled"] or one["shared"] > T4_SHARED_MEMORY]


@pytest.mark.parametrize("options", INT8)
def test_int8_compiles_and_fits_and_takes_the_tensor_cores(options):
    kernels = reports()[options]["kernels"]
    assert {"_quantize", "_product"} <= {kernel["name"] for kernel in kernels}
    assert not [one for one in kernels if one["spilled"] or one["shared"] > shared_memory(options)]
    if not options.startswith("75"):  # where the library multiplies, and `_product` only finishes
        assert "_product" not in having(options, "integer_product", False)


def test_the_vjp_of_a_whole_text_has_no_loop_in_which_a_load_could_race():
    whole, *streamed = (one for one in reports()[OPTIONS[0]]["kernels"] if one["name"] == "vjp")
    assert (whole["wgmma"], whole["loop"]) == (True, False)
    assert {one["loop"] for one in streamed} == {True}


@pytest.mark.parametrize("options", BUILDS + FAMILIES + OPTIONS + INT8)
def test_a_kernel_that_starts_early_waits_before_it_touches_memory(options):
    early = int(options.split()[0]) >= 90
    assert not having(options, "takes_its_turn", not early)


@pytest.mark.parametrize(
    "options", [one for one in BUILDS + FAMILIES + OPTIONS + INT8 if one.startswith("90")]
)
def test_no_load_can_overwrite_a_tile_that_tensor_cores_still_read(options):
    assert not having(options, "lacks_a_buffer")


@triton.jit
def _read_twice(A, B, Out, count):  # noqa: N803
    cells = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a, total = tl.load(A + cells), tl.zeros((64, 64), tl.float32)
    for number in range(count):
        b = tl.load(B + number * 4096 + cells)
        total += tl.dot(a * tl.sum(b, 1)[None, :].to(a.dtype), b)
    tl.store(Out + cells, total)


def test_a_tile_that_registers_read_too_is_found_to_lack_a_buffer():
    script = """
import torch
from imkern.on_torch.kernels.triton import ahead
from tests.kernels import compile_triton, test_triton
x = torch.empty(64, 64, device="meta", dtype=torch.bfloat16)
with ahead.compiling_for(90) as compiled:
    test_triton._read_twice[(1,)](x, x, x, 9)
print(*map(compile_triton.lacks_a_buffer, compiled.kernels.values()))
"""
    assert run_python("-c", script, TRITON_INTERPRET=None).strip() == "True"


def test_a_kernels_key_in_tritons_cache_does_not_depend_on_what_ran_before():
    script = """
import sys, torch
from imkern.on_torch.kernels import triton as kernels
from imkern.on_torch.kernels.triton import activation, ahead, norm
with ahead.compiling_for(90):
    x = torch.empty(1, 8, device="meta")
    kernels.gelu(x) if sys.argv[1] == "gelu" else kernels.column_sums(x[0], x, None, 1.0)
print(norm._forward.cache_key, activation._activate.cache_key)
"""
    assert (
        len({run_python("-c", script, one, TRITON_INTERPRET=None) for one in ("gelu", "sums")}) == 1
    )


def test_a_batch_of_70000_by_512_has_a_legal_grid_and_64_bit_offsets():
    assert 65_535 < reports()[HOPPER]["largest_grid"][0] < 2**31
    assert reports()[HOPPER]["largest_grid"][1] <= 65_535
    assert not having(HOPPER, "wide_offsets", False)


def test_products_use_each_cards_newest_instructions_and_rows_load_16_bytes():
    for options, instruction in ((HOPPER, "wgmma"), (BLACKWELL, "tcgen05")):
        assert having(options, instruction) == {*ATTENTION, "_product"}
        assert "_product" not in having(options, instruction, False)
    assert not ATTENTION & having(HOPPER, "wgmma", False)
    # sm_120 has neither of those, though its number is higher.
    assert not having(RTX_50, "wgmma") | having(RTX_50, "tcgen05")
    assert not {*ATTENTION, "_product"} & having(RTX_50, "mma", False)
    assert having(HOPPER, "wide_loads", False) <= {
        "_segment_products",
        "_anderson_solve",
        "_sequence_sums",
    }


def test_fp32_follows_torchs_tf32_setting_and_approximates_nothing_else():
    assert not having(FP32, "tf32")
    assert having(TF32, "tf32") == ATTENTION
    assert not having(FP32, "approximate")
    assert having(HOPPER, "approximate") >= ATTENTION


@pytest.mark.parametrize(("solver", "count"), [("polyak", 77), ("anderson", 52)])
def test_the_driver_gets_the_same_launches_without_tritons_dispatch(solver, count):
    theirs, ours = (reports()["launches"][solver][way] for way in ("triton", "imkern"))
    assert (theirs["dispatched"], ours["dispatched"]) == (count, 0)
    assert ours["launches"] == theirs["launches"]
    assert [stream for _, _, stream, _ in ours["launches"]] == [7] * count


def test_tf32_attention_is_not_biased(monkeypatch, request):
    """Tensor cores cut the bits that TF32 lacks, so here the interpreter does too."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def cutting(self, a, b, *rest, dot=InterpreterBuilder.create_dot):
        a, b = (TensorHandle((t.data.view("u4") >> 13 << 13).view("f4"), t.dtype) for t in (a, b))
        return dot(self, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", cutting)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    qkv = torch.randn(64, 3 * 32, device=GPU)
    heads = Heads(Sequences(torch.tensor([0, 64], device=GPU), 64, 64), 1, None)
    got = backends.module("triton").attention(qkv, heads).context
    truth = backends.module("torch").attention(qkv.double(), heads).context
    assert 1e-5 < error(got, truth) < 2**-10
    assert abs((got * truth).sum() / truth.square().sum() - 1) < 2**-13  # cutting gives 2**-10


@triton.jit
def _copy(X, Y, READ: tl.constexpr, WRITE: tl.constexpr):  # noqa: N803
    at = tl.arange(0, 4)
    tl.store(Y + tl.program_id(0) * WRITE + at, tl.load(X + tl.program_id(0) * READ + at))


@pytest.mark.skipif(GPU == "cuda", reason="it watches the interpreter")
@pytest.mark.parametrize(
    ("in_place", "read", "write", "symptom"),
    [(False, 4, 3, "race"), (True, 3, 4, "race"), (False, 5, 4, "bounds"), (False, 4, 5, "bounds")],
)
def test_a_planted_fault_is_caught_in_the_interpreter(in_place, read, write, symptom):
    x, y = torch.arange(8.0), torch.zeros(8)
    _copy[(2,)](x, x if in_place else y, 4, 4)
    with pytest.raises(Exception, match=symptom):
        _copy[(2,)](x, x if in_place else y, read, write)


def test_a_launch_happens_on_the_device_of_its_tensors(monkeypatch):
    from imkern.on_torch.kernels.triton import launch

    class OnSecondGpu:
        device = None

        def get_device(self):
            return 1

    current, seen = [0], []

    def exchange(index):
        previous, current[0] = current[0], index
        return previous

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(launch, "architecture", lambda device: 90)
    launch.launch({(1,): lambda *_, **__: seen.append(current[0])}, (1,), OnSecondGpu())
    assert (seen, current) == ([1], [0])


def test_sizes_past_the_limits_are_refused():
    kernels, wide = backends.module("triton"), torch.zeros(1, 3 * 8200)
    with pytest.raises(ValueError, match="head sizes up to 128"):
        kernels.attention(wide, Heads(Sequences(torch.tensor([0, 1]), 1, 1), 1, None))
    with pytest.raises(ValueError, match="hidden sizes up to 8192"):
        kernels.fixed_step(DualPrecision(wide, wide), wide, wide, Field(1, 1), 0.1)


@pytest.mark.gpu
def test_on_the_last_gpu_and_a_side_stream():
    model, batch, config = tiny_model(), batch_of(9, 4), IMConfig(solver="polyak", steps=2, lr=0.1)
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
@pytest.mark.parametrize("shape", [(64, 128), (16, 500)], ids=str)
def test_attention_on_a_full_gpu_is_right_and_the_same_each_time(shape):
    """A race within a program shows only when many programs share a multiprocessor."""
    (count, length), tokens = shape, shape[0] * shape[1]
    offsets = torch.arange(count + 1, device=GPU) * length
    heads = Heads(Sequences(offsets, tokens, length), 12, None)
    given = [torch.randn(tokens, 768 * n, device=GPU).bfloat16() for n in (3, 1, 3, 1)]

    def forms(name, qkv, d, tqkv, td):
        k = backends.module(name)
        out = k.attention(qkv, heads)
        tout = k.attention_jvp(qkv, out, tqkv, heads)
        tangent = k.attention_vjp_tangent(qkv, out, d, tqkv, tout, td, heads)
        return out.context, tout.context, k.attention_vjp(qkv, out, d, heads), tangent

    first, truth = forms("triton", *given), forms("torch", *(one.double() for one in given))
    assert max(map(error, first, truth)) < torch.finfo(torch.bfloat16).eps
    for _ in range(20):
        assert all(map(torch.equal, forms("triton", *given), first))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    z = torch.zeros(2**31 // 3072 + 8, 3072, dtype=torch.float16, device="cuda")
    z[-4:].normal_()
    got = backends.load("triton", z.device).gelu(z)[-4:]
    torch.testing.assert_close(got, torch.nn.functional.gelu(z[-4:]))
