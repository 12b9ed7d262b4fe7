"""Inference on a GPU back end: its kernels, its budget, and the check on first use."""

import json
import warnings
from dataclasses import replace

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.errors import UnavailableError
from imkern.on_torch.autograd import first_use
from imkern.on_torch.engine import capture, checks, choices
from imkern.on_torch.kernels import device_cache
from imkern.on_transformers.modules import read_layers
from imkern.runtime import backends
from imkern.runtime.blocks.block import Packing
from imkern.runtime.contract import (
    DualPrecision,
    Field,
    Heads,
    Residual,
    Rotary,
    Sequences,
    Window,
    state_dtype,
)
from imkern.runtime.solvers import SOLVERS, solver_for
from tests.judging import (
    BACKENDS,
    GPU,
    MODEL,
    OPERATION,
    SLOW,
    assert_as_accurate,
    assert_exact,
    error,
)
from tests.portable import PlainProducts
from tests.support import batch_of, clone, outputs_and_gradients, tiny_layer, tiny_model

pytest.importorskip("triton")

from imkern.on_torch.kernels.triton import (
    fused_product,
    inference,
    inference_attention,
    inference_product,
    launch,
    step,
    tiles,
)
from tests.harness import races
from tests.kernels import traffic

EVERY = SLOW or GPU == "cuda"
GPU_BACKENDS = [one.name for one in BACKENDS if one.name in backends.FOR_GPUS]
POLYAK, FIXED = (
    IMConfig(solver="polyak", steps=1, lr=0.5),
    IMConfig(solver="gradient", steps=1, lr=0.02),
)
ANDERSON = IMConfig(solver="anderson", steps=2)


@pytest.mark.parametrize(
    ("block", "config", "dtype", "fused"),
    [
        ("post", POLYAK, torch.float64, True),
        ("post", POLYAK, torch.bfloat16, False),
        ("post", FIXED, torch.float16, True),
        ("post", ANDERSON, torch.bfloat16, True),
        ("post", None, torch.float32, False),
        ("pre", POLYAK, torch.bfloat16, True),
        ("pre", ANDERSON, torch.float64, False),
        ("first pre", FIXED, torch.float64, True),
    ],
)
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_inference_kernels_compute_the_connection(name, block, config, dtype, fused):
    """Against the `torch` back end in fp64, on the output and on the steps' share of it."""
    hidden = 72 if (config, dtype) == (POLYAK, torch.float64) else 20  # ‖g‖² from two tiles
    family, sizes = "bert" if block == "post" else "modernbert", {"hidden": hidden, "heads": 1}
    model = (tiny_model if "first" in block else tiny_layer)(family, dtype=dtype, **sizes)
    layer = replace(read_layers(model.to(GPU))[0], solver=solver_for(config))
    x, angles = torch.randn(4, hidden).to(GPU, dtype), torch.randn(4, hidden // 2, device=GPU)
    sequences = Sequences(torch.tensor([0, 3, 3, 4], device=GPU), 4, 3)

    def choose(job):  # fp32 and fp64 need a tile that fits a card
        tile = job.candidates[1] if dtype.itemsize == 2 else (16, 64, 16, 4, 1, 1)
        return tile if fused and job.candidates[0] == "cublas" else job.candidates[0]

    def results(backend, dtype):
        own, state = replace(layer, dtype=dtype), state_dtype(dtype)
        rotary = Rotary(angles.cos().to(state), angles.sin().to(state))
        packing = Packing(sequences, torch.arange(4, device=GPU), {layer.settings.rotary: rotary})
        kernels = backends.module(backend)
        return checks.inference(own, kernels, x.to(dtype), packing, choose)

    with PlainProducts():
        got, plain = results(name, dtype), results("torch", dtype)
    assert_as_accurate(got, plain, results("torch", torch.float64), MODEL)


LISTED = {
    tuple(tile)
    for section in ("default", "sm_90")
    for name, listed in tiles.TABLE[section].items()
    for tile in listed
    if name.startswith("product")
}


@pytest.mark.parametrize("tile", sorted(LISTED), ids=str)
def test_each_tile_of_the_product_with_ragged_edges(tile):
    """The sum is longer than a tile's depth, and a split one has a part with nothing in it."""
    head, plain = (
        tile in tiles.tiles("product head", 90),
        fused_product.Tile(*tile).style == "plain",
    )
    count, width, dtype = tile[0] + 2, tile[1] + 8 - plain, torch.float32 if head else torch.float16
    x, weight = (torch.randn(n, 152 - 2 * plain).to(GPU, dtype) / 4 for n in (count, width))
    (skip, r), bias = torch.randn(2, count, width).to(x), torch.randn(width).to(x)

    def definition(x, weight, bias, skip, r):
        g = 2 * (r - 0.7 * (x @ weight.T + skip - r))
        z = x @ weight.T + bias
        return {"g": g, "‖g‖²": g.square().sum(1), "z": z, "m": z.tanh()}

    then = fused_product.Epilogue(True, skip=skip, r=r, field=(0.7, 1.0))
    g, shares = fused_product.multiply(x, weight.T.contiguous(), None, then, tile)
    then = fused_product.Epilogue(bias=True, activation="tanh", keep=True)
    m, z = fused_product.multiply(x, weight, bias, then, tile)
    given, got = (x, weight, bias, skip, r), {"g": g, "‖g‖²": shares.sum(1), "z": z, "m": m}
    with PlainProducts():
        eager = definition(*given)
    assert_as_accurate(got, eager, definition(*(one.double() for one in given)), OPERATION)


def test_the_tma_is_offered_only_for_rows_that_it_can_load():
    offered = []
    for width in 16, 20:
        x, weight = torch.randn(2, width, width).to(GPU, torch.float16)
        form = backends.for_inference(
            backends.module("triton"),
            lambda job: offered.append(job.candidates) or "cublas",
        )
        form.product([weight], None, x.dtype).apply(x, bias=False)
    listed = tiles.tiles("product up to 128", launch.architecture(x.device))
    assert offered == [
        ["cublas", *listed],
        ["cublas", *(one for one in listed if "tma" not in one)],
    ]


def test_gelu_in_bf16_is_far_nearer_than_its_rounding():
    """z comes as a skip in fp32, so the result is not rounded."""
    z = torch.linspace(-12, 12, 64 * 64).view(64, 64).to(GPU)
    x = torch.zeros_like(z, dtype=torch.bfloat16)
    then = fused_product.Epilogue(skip=z, activation="gelu")
    got = fused_product.multiply(x, x, None, then, (64, 64, 64, 4, 1))[0]
    assert (got - torch.nn.functional.gelu(z.double())).abs().max() < 4e-5


@pytest.fixture
def flash_attention():
    """Without a GPU, what torch's `varlen_attn` calls is spelt out, with its demands."""
    if GPU == "cuda":
        yield
        return

    def forward(q, k, v, starts, others, longest, *_, scale=None, **__):
        assert (starts.dtype, q.stride(2), q.shape[2] % 8) == (torch.int32, 1, 0)
        assert starts.diff().max() <= longest
        each = zip(
            *(t.transpose(0, 1).split(starts.diff().tolist(), 1) for t in (q, k, v)), strict=True
        )
        contexts = [torch.nn.functional.scaled_dot_product_attention(*t, scale=scale) for t in each]
        return torch.cat(contexts, 1).transpose(0, 1), *(q.new_empty(0) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        yield


@pytest.mark.usefixtures("flash_attention")
def test_each_way_of_attention_and_where_torchs_fits():
    qkv, jobs = torch.randn(133, 3 * 32).to(GPU, torch.float16), []
    heads = Heads(Sequences(torch.tensor([0, 3, 3, 133], device=GPU), 133, 130), 2, None)

    def attend(qkv, heads, keep=False):
        return inference_attention.chosen_attention(
            qkv, heads, keep=keep, choose=lambda job: jobs.append(job) or job.candidates[0]
        )

    attend(qkv, heads)
    assert jobs[0].candidates == [*tiles.tiles("attention forward", 90), "torch"]
    truth = backends.module("torch").attention(qkv.double(), heads).context
    for way in jobs[0].candidates:
        assert error(jobs[0].run(way)[0], truth) < torch.finfo(torch.float16).eps, way
    qkv, few = qkv[:3], heads._replace(sequences=Sequences(heads.sequences.offsets[:2], 3, 3))
    attend(qkv, few, keep=True)
    attend(qkv, few._replace(window=Window(1, torch.arange(3, device=GPU))))
    attend(qkv[:, : 3 * 20].contiguous(), few)
    assert ["torch" in job.candidates for job in jobs] == [True, False, False, False]
    assert len({job.name for job in jobs}) == 4


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_polyaks_step_is_the_same_for_long_texts(name, monkeypatch):
    sequences = Sequences(torch.tensor([0, 3, 3, 4], device=GPU), 4, 3)
    (h, g), shares = torch.randn(2, 4, 20).double().to(GPU), torch.rand(4, 3).double().to(GPU)
    squares, after = shares[:, 0].contiguous(), torch.empty_like(h)
    monkeypatch.setattr(step, "SHORT", 2)
    update = backends.module(name).inference_rows.update_into
    update(h, g, squares, shares, 9.0, sequences, DualPrecision(after, after))
    sizes = torch.stack([rows[:, 0].sum() / rows.sum() for rows in [shares[:3]] * 3 + [shares[3:]]])
    assert_exact({"h": after}, {"h": h - sizes[:, None] * g})


@pytest.mark.skipif(GPU == "cuda", reason="it watches the interpreter")
def test_polyaks_step_and_its_vjp_read_in_proportion_to_the_length(monkeypatch):
    reads, note = [], races.Launch.note

    def counting(self, accesses, pointers, mask, program):
        reads.append(int(mask.data.sum()))
        note(self, accesses, pointers, mask, program)

    def step_and_vjp(name, length):
        (h, r, dh), kernels = (
            torch.randn(3, length, 2, generator=torch.manual_seed(0)).double(),
            backends.module(name),
        )
        sequences, h = Sequences(torch.tensor([0, length]), length, length), DualPrecision(h, h)
        reads.clear()
        residual = Residual(r, r.square().sum(1))
        after, taken = kernels.polyak_step(h, residual, dh, Field(0.7, 1.0), 9.0, sequences)
        v, k = kernels.polyak_step_vjp(taken, h, 9.0, sequences)
        return {"h": after.state, "v": v.state, "k": k}, sum(reads)

    monkeypatch.setattr(races.Launch, "note", counting)
    monkeypatch.setattr(step, "SHORT", 4)
    (_, short), (got, long) = step_and_vjp("triton", 5), step_and_vjp("triton", 20)
    assert 0 < long <= 4 * short
    assert_exact(got, step_and_vjp("torch", 20)[0])


def test_a_layer_keeps_to_its_budget():
    for solver, launches, megabytes in (("polyak", 83, 2800), ("anderson", 55, 1700)):
        counts = traffic.frozen(IMConfig(solver=solver))
        assert 0 < counts["launches"] <= launches
        assert counts["megabytes"] <= megabytes


@pytest.fixture
def new_card(monkeypatch, tmp_path):
    """Nothing is known of it, and it is checked on a few tokens."""
    monkeypatch.setattr(device_cache, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(device_cache, "card", lambda device: "Card")
    monkeypatch.setattr(first_use, "_PROBLEMS", {})
    monkeypatch.setattr(backends, "resolve", lambda name, _: "triton" if name == "auto" else name)
    monkeypatch.setattr(
        backends, "load", lambda name, _: backends.module(backends.resolve(name, 0))
    )
    monkeypatch.setattr(first_use, "OFFSETS", (0, 3, 3, 4))
    monkeypatch.setattr(first_use, "_MAX_LENGTH", 3)
    return tmp_path


@pytest.fixture
def plain_triton(monkeypatch):
    """For speed, the `torch` back end's operations stand in for Triton's."""
    kernels, plain = backends.module("triton"), backends.module("torch")
    for name in vars(kernels).keys() & vars(plain).keys():
        if callable(getattr(plain, name)):
            monkeypatch.setattr(kernels, name, getattr(plain, name))
    return kernels


def small_model(backend, dtype=torch.float32):
    return imkern.apply(
        tiny_layer(dtype=dtype).to(GPU), IMConfig(solver="polyak", steps=2), backend
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["attention_vjp", "attention_vjp_tangent"])
def test_a_wrong_kernel_is_found_on_first_use(new_card, plain_triton, monkeypatch, fault, dtype):
    monkeypatch.setattr(plain_triton, fault, lambda qkv, *_: torch.zeros_like(qkv))
    model, batch = small_model("auto", dtype), batch_of(4, 2)
    expected = outputs_and_gradients(
        imkern.apply(clone(model), IMConfig(solver="polyak", steps=2), "torch"), batch
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            got = outputs_and_gradients(model, batch)
            assert all(error(got[name], expected[name]) == 0 for name in expected)
    assert sum("Falling back" in str(one.message) for one in caught) == 1 + ("tan" not in fault)
    with pytest.raises(UnavailableError, match=r"fails its check .* from the fp64 answer"):
        outputs_and_gradients(small_model("triton", dtype), batch)


@pytest.mark.parametrize("use", [checks.inference, first_use.backward][: 1 + EVERY])
@pytest.mark.parametrize("family", ["bert", "modernbert"][: 1 + EVERY])
@pytest.mark.parametrize("solver", SOLVERS)
def test_right_kernels_pass_their_check_with_every_solver(request, solver, family, use):
    if not EVERY:
        request.getfixturevalue("new_card")
    model = tiny_layer(family, dtype=torch.bfloat16, hidden=64, heads=1).to(GPU)
    layer = replace(read_layers(model)[0], solver=solver_for(IMConfig(solver=solver)))
    assert first_use.mismatch(layer, backends.module("triton"), model.device, use) == ""


def test_a_verdict_serves_later_processes(new_card, plain_triton, monkeypatch):
    runs, check = [], first_use.mismatch
    monkeypatch.setattr(first_use, "mismatch", lambda *given: runs.append(1) or check(*given))

    def process(dtype=torch.float32):
        first_use._PROBLEMS.clear()
        small_model("triton", dtype)(batch_of(3)["input_ids"].to(GPU))
        return len(runs)

    assert [process(), process(), process(torch.float16)] == [1, 1, 2]
    for file in new_card.glob("checks/*.json"):
        file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    assert process() == 3


def test_a_kernel_that_does_not_compile_is_not_held_against_later_processes(new_card, monkeypatch):
    monkeypatch.setattr(backends.module("triton"), "attention", lambda *_: 1 / 0)
    with pytest.raises(UnavailableError, match="ZeroDivisionError"):
        small_model("triton")(batch_of(3)["input_ids"].to(GPU))
    assert not list(new_card.glob("checks/*"))


def splits(way):
    return fused_product.Tile(*way).splits if isinstance(way, tuple) else 1


@pytest.fixture
def timed(new_card, flash_attention, monkeypatch):
    """A card on which splitting a GELU's product pays, and torch's attention. Lists the timings."""
    found = []

    def seconds(work):
        work()
        job, way, _ = work.args
        found.append(way)
        return 0.5 if way == "torch" or ("gelu" in job.name and splits(way) > 1) else 1.0

    monkeypatch.setattr(tiles, "TABLE", {"default": tiles.TABLE["default"]})
    monkeypatch.setattr(capture, "ColdTimer", lambda device: seconds)
    monkeypatch.setattr(choices, "SHAPES", ((1, 2),))
    monkeypatch.setattr(choices, "has_choices", lambda *_: True)
    return found


def answers_in_fp16(model):
    ids, fast = batch_of(3)["input_ids"].to(GPU), imkern.optimize(model, frozen=True, max_length=2)
    assert error(fast(ids)[0], clone(model).double()(ids)[0]) < 4 * torch.finfo(torch.float16).eps
    return lambda: fast(ids)


def test_a_frozen_model_times_its_ways_once_and_takes_the_fastest(timed, monkeypatch):
    model = tiny_layer(dtype=torch.float16, hidden=16).to(GPU)
    for _ in range(2):
        call = answers_in_fp16(model)
        assert len(timed) == 5 * 4 + 2 * 3 + 2  # four products and attention, two norms, the pooler
    taken, multiply = [], fused_product.multiply
    monkeypatch.setattr(
        inference_product, "multiply", lambda *given: taken.append(given[3:]) or multiply(*given)
    )
    monkeypatch.setattr(inference_attention, "attention", None)
    call()
    assert [(then.activation, splits(tile)) for then, tile in taken] == [("gelu", 4)]


@pytest.mark.parametrize("fault", ["is wrong", "raises"])
def test_a_faulty_way_is_passed_over_however_fast_it_is(timed, new_card, monkeypatch, fault):
    def faulty(x, weight, bias, then, tile, right=fused_product.multiply):
        if splits(tile) > 1 and fault == "raises":
            raise RuntimeError("out of resources")
        return right(x * splits(tile), weight, bias, then, tile)

    monkeypatch.setattr(inference_product, "multiply", faulty)
    with pytest.warns(RuntimeWarning, match="is passed over") as caught:
        answers_in_fp16(tiny_layer(dtype=torch.float16, hidden=16).to(GPU))
    assert sum("passed over" in str(one.message) for one in caught) == 4
    assert len([*new_card.glob("choices/*")]) == 4  # and no layer's product, so later ones warn


def test_timing_leaves_a_tensor_that_the_first_way_adds_to_as_it_was(timed):
    weight, dy, into = torch.randn(3, 16, 16).to(GPU, torch.float16)
    form = backends.for_inference(
        backends.module("triton"), chosen := choices.Choices(dy.device, dy.dtype)
    )
    expected = into.double() + dy.double() @ weight.double()
    product, got = form.product([weight], None, dy.dtype), []
    with warnings.catch_warnings(action="error"):
        chosen.time([lambda: got.append(product.transpose(dy, into.clone()))])
    assert len(timed) == 4
    assert max(error(one, expected) for one in got) < 2 * torch.finfo(torch.float16).eps


@pytest.mark.gpu
def test_the_timer_is_cold():
    """A matrix that fits the L2 cache takes at least as long as the card's memory needs for it."""
    timer, device = capture.ColdTimer(torch.device("cuda", 0)), torch.cuda.get_device_properties(0)
    small, large = (torch.randn(n * device.L2_cache_size // 16, device="cuda") for n in (1, 32))
    assert timer(large.sum) / 64 < timer(small.sum) < timer(large.sum)


@pytest.mark.parametrize("kernel", ["embed", "pool"])
def test_the_embeddings_and_the_head_are_checked_on_first_use(new_card, monkeypatch, kernel):
    model, right = (
        tiny_model(dtype=torch.float32, layers=1).to(GPU),
        getattr(backends.module("triton"), kernel),
    )
    home = inference if kernel == "embed" else backends.module("triton")
    monkeypatch.setattr(home, kernel, lambda *given: 1.01 * right(*given))
    with pytest.raises(UnavailableError, match=r"without the layers is .* from the fp64 answer"):
        imkern.optimize(model, frozen=True, backend="triton")
    with pytest.warns(RuntimeWarning, match="Falling back"):
        fast = imkern.optimize(model, frozen=True)
    ids = batch_of(3)["input_ids"].to(GPU)
    torch.testing.assert_close(fast(ids), model(ids))


@pytest.mark.parametrize("family", ["deberta-v2", "mpnet"])
def test_relative_positions_are_checked_on_first_use(new_card, monkeypatch, family):
    model = tiny_model(family, dtype=torch.float32, layers=1).to(GPU)
    options = {"frozen": True, "backend": "triton", "max_batch": 1, "max_length": 4}
    imkern.optimize(model, **options)
    assert [json.loads(one.read_text())["found"] for one in new_card.glob("checks/*")] == ["", ""]
    right = inference_attention.attention

    def without_them(qkv, heads, *rest):
        return right(qkv, heads._replace(relative=None), *rest)

    monkeypatch.setattr(inference_attention, "attention", without_them)
    with pytest.raises(UnavailableError, match="from the fp64 answer"):
        imkern.optimize(model.double(), **options)
