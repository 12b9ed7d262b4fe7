"""int8 off the C++ program: its formulas, its kernels for a GPU, and whole models on them."""

import numpy
import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.engine import choices, frozen
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_torch.kernels import int8
from imkern.on_transformers.modules import read_spec
from imkern.runtime import backends
from imkern.runtime.contract import DeferredNorm, Norm, Normed
from imkern.runtime.engine.frozen import instructions
from imkern.runtime.engine.request import Request
from imkern.runtime.engine.spec import outline
from tests.judging import BACKENDS, GPU, SLOW, error, run_python
from tests.support import (
    SERVED_FAMILIES,
    batch_of,
    command,
    save,
    sentences,
    tiny_classifier,
    tiny_layer,
    tiny_model,
)
from tests.test_build import FEW_TILES

pytest.importorskip("triton")

from imkern.on_torch.kernels.triton import fused_product

GPU_BACKENDS = [one.name for one in BACKENDS if one.name in backends.FOR_GPUS]


@pytest.fixture(autouse=True)
def _with_the_limits_of_cuda(monkeypatch):
    """Those of torch's checks, and the one layout that cuBLAS takes on every card."""

    def int_mm(a, b, plain=torch._int_mm):
        assert len(a) > 16
        assert a.shape[1] % 8 == b.shape[1] % 8 == 0
        assert a.is_contiguous()
        assert b.T.is_contiguous()
        return plain(a, b)

    monkeypatch.setattr(torch, "_int_mm", int_mm)


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    """A card would compile and time every tile for each of these models, which takes minutes."""
    monkeypatch.setattr(choices, "has_choices", lambda *_: False)


def random(*shape):
    return torch.randn(*shape, device=GPU)


@pytest.mark.parametrize(("rows", "terms", "outputs"), [(1, 20, 61), (16, 312, 9), (17, 768, 24)])
def test_a_product_of_any_size_errs_by_its_two_roundings(rows, terms, outputs):
    """Noise has a peak of about 3.3 deviations, so each side errs by 3.3 / 127 / √12, or 0.75%."""
    x, weight, bias = random(rows, terms) + 1, random(outputs, terms), random(outputs)
    product = int8.Int8Product(weight, bias, (), torch.float32)
    got = product.apply(product.quantize(x, None), bias=True)
    assert 0.003 < error(got, x @ weight.T + bias) < 0.015


def test_outliers_are_levelled_by_the_weight_and_by_the_norm():
    gain, x, weight = torch.ones(256, device=GPU), random(64, 256), random(64, 256)
    gain[:2] = 40

    def error_of(x, weight, norm):
        product = int8.Int8Product(weight, None, norm, torch.float32)
        return error(product.apply(product.quantize(x, None), bias=False), x @ weight.T)

    assert error_of(x * gain, weight, ()) < 0.015  # by the rotation alone
    assert error_of(x * gain, weight / gain, ()) < 0.015  # which alone would give 0.03
    products = (int8.Int8Product(weight, None, norm, torch.float32) for norm in ([gain], ()))
    levelled, plain = (own.quantize(x * gain, None).scales.mean() for own in products)
    assert levelled < plain / 2


@pytest.mark.parametrize(
    ("width", "dtype", "form"),
    [
        (20, torch.float32, "plain"),
        (312, torch.bfloat16, "change"),
        (384, torch.bfloat16, "norm"),
        (768, torch.bfloat16, "deferred norm, change"),
        (4160, torch.float16, "plain"),
    ],
)
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_the_kernel_quantizes_as_the_formula_does(name, width, dtype, form):
    skip, (first, branch, origin) = random(3, width), random(3, 3, width).to(dtype)
    norm, factors = Norm(random(width), random(width), 1e-5), random(width)
    origin, out = origin if "change" in form else None, int8.empty_quantized(3, width, skip.device)
    kernel, layer_norm = backends.module(name).inference_rows.quantize_into, torch.layer_norm
    if "norm" in form:
        given, inner = skip, skip
        if "deferred" in form:
            given = DeferredNorm(skip, first, norm)
            inner = layer_norm(skip + first, [width], *norm[:3])
        total, y, normed = 0 * skip, 0 * skip, Normed(0 * branch, random(3))
        kernel(given, branch, norm, origin, factors, normed, total, y, out)
        torch.testing.assert_close(total, inner + branch)
        torch.testing.assert_close(y, layer_norm(total, [width], *norm[:3]))
        torch.testing.assert_close(normed.unit, layer_norm(total, [width]).to(dtype))
        torch.testing.assert_close(normed.rstd, (total.var(1, correction=0) + 1e-5).rsqrt())
    else:
        kernel(y := skip.to(dtype), None, None, origin, factors, None, None, None, out)
    expected = int8.quantize(y, origin, factors)
    torch.testing.assert_close(out.scales, expected.scales)
    gaps = (out.values.int() - expected.values).abs()  # a tie may go either way
    assert gaps.max() <= 1
    assert gaps.sum() <= 2


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ["torch", *GPU_BACKENDS])
def test_quantizing_keeps_zeros_and_what_is_not_finite(name):
    x, product = (
        torch.zeros(4, 20, device=GPU),
        int8.Int8Product(random(8, 20), None, (), torch.float32),
    )
    x[1, 3], x[2, 19], x[3] = torch.nan, -torch.inf, 1e-20
    rows = product.quantize(x, None)
    if name != "torch":
        rows = int8.empty_quantized(*x.shape, x.device)
        kernel = backends.module(name).inference_rows.quantize_into
        kernel(x, None, None, None, product.factors, None, None, None, rows)
    y = product.apply(rows, bias=False)
    assert not y[0].any()
    assert not y[1:3].isfinite().any()
    assert (y[3].abs() < 1e-18).all()
    assert y[3].all()


@pytest.mark.parametrize(
    "tile",
    [
        None,
        (64, 32, 64, 4, 4),
        (64, 64, 64, 4, 4, 4),
        (64, 64, 64, 4, 4, 1, 1, "tma"),
        (64, 32, 64, 4, 3, 1, 1, "persistent"),
    ],
    ids=str,
)
def test_each_kind_of_tile_gives_the_formulas_product(tile):
    """Its edges are ragged, and its sum is longer than its depth."""
    outputs = 80 if tile and isinstance(tile[-1], str) else 75
    weight, bias, skip = random(outputs, 150) / 12, random(outputs), random(66, outputs)
    product = int8.Int8Product(weight, bias, (), torch.float16)
    x = product.quantize(random(66, 150), None)
    then = fused_product.Epilogue(bias=True, skip=skip, activation="gelu", keep=True)
    m, z = fused_product.multiply_in_int8(x, product.weight, bias, then, tile, torch.float16)
    torch.testing.assert_close(z, product.apply(x, bias=True, skip=skip))
    torch.testing.assert_close(m, torch.nn.functional.gelu(z))


def error_in_int8(model, backend, *lengths):
    batch = {name: own.to(GPU) for name, own in batch_of(*lengths).items()}
    fast, real = imkern.optimize(model, precision="int8", backend=backend), batch["attention_mask"]
    assert all(matrix.dtype == "int8" for matrix in [*fast.engine.plan.products][1:4])
    return error(fast(**batch)[0][real.bool()], model(**batch)[0][real.bool()])


@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_every_family(family):
    backend = "triton" if SLOW or GPU == "cuda" else "torch"
    model = tiny_model(family, dtype=torch.float32).to(GPU)
    assert 1e-3 < error_in_int8(model, backend, 9, 1, 4) < 0.05


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", None),
        ("bert", IMConfig(solver="polyak", steps=1)),
        ("modernbert", IMConfig(solver="gradient", steps=1, lr=0.02)),
    ],
)
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_quantized_model_errs_on_the_kernels_as_on_the_formulas(name, family, config):
    model = tiny_layer(family, dtype=torch.float32) if config else tiny_model(dtype=torch.float32)
    model = imkern.apply(model.to(GPU), config, "torch") if config else model.to(GPU)
    errors = [torch.manual_seed(1) and error_in_int8(model, own, 3, 1) for own in (name, "torch")]
    assert 1e-3 < errors[0] < 2 * errors[1] < 0.06


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_before_sm_80_a_quantized_classifier_has_fp32_beside_its_products(monkeypatch, name):
    monkeypatch.setattr(frozen, "beside_int8", lambda _, own=frozen.beside_int8: own((7, 5)))
    model, ids = tiny_classifier(labels=30).to(GPU), batch_of(3, 3)["input_ids"].to(GPU)
    imkern.apply(model, IMConfig(layers=[0], steps=1), "torch")
    fast = imkern.optimize(model, precision="int8", backend=name)
    assert "bfloat16" not in str(fast.engine.plan)
    assert 1e-3 < error(fast(ids).logits, model(ids).logits) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_a_layers_norms_quantize_their_own_rows(family, dtype):
    """So a layer after the first has two launches more than in 16 bits, whatever its dtype."""

    def launches(layers):
        shapes, tensors = outline(read_spec(tiny_model(family, dtype=dtype, layers=layers))[0])
        kernels = backends.module("triton")
        run = Interpreter(tensors, kernels, torch.bfloat16, torch.device(GPU), in_int8=True)
        return [str(operation.kernel) for operation in run.plan(shapes).operations]

    fewer, more = launches(2), launches(3)
    assert [more.count(own) - fewer.count(own) for own in ("norm_quantize", "quantize")] == [2, 2]


def test_a_batch_decides_nothing_that_rounds_and_changes_no_bit():
    shapes, tensors = outline(read_spec(tiny_layer(dtype=torch.float32))[0]._replace(head=None))
    names = set()

    def choose(job):
        names.add(job.name)
        return job.candidates["int8" in job.name and len(ids) > 3]

    kernels, device = backends.module("triton"), torch.device(GPU)
    run = Interpreter(tensors, kernels, torch.bfloat16, device, choose, in_int8=True)
    run.prepare(plan := run.plan(shapes), copy=False)
    outputs = []
    for offsets in [0, 3], [0, 3, 5]:
        ids = numpy.arange(offsets[-1])
        outputs += run(plan, Request(numpy.array(offsets), ids).inputs(shapes, plan))
    assert torch.equal(outputs[0], outputs[1][:3])
    assert {"int8" in name for name in names if "up to" in name} == {True}


@pytest.mark.usefixtures("with_graphs")
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_a_graph_replays_it(name):
    model = tiny_layer(dtype=torch.float32).to(GPU)
    fast = imkern.optimize(model, precision="int8", backend=name)
    for ids in torch.randint(3, 50, (2, 1, 5), device=GPU):
        assert 1e-3 < error(fast(ids)[0], model(ids)[0]) < 0.05
    assert len(fast.engine.graphs.replays) == 1


def test_load_takes_int8_and_a_certificate_tells_it_from_the_cpus(tmp_path):
    folder, texts = save(tiny_classifier(labels=30), tmp_path), sentences(3)
    backend = "auto" if GPU == "cuda" else "torch"
    got = imkern.load(folder, precision="int8", backend=backend).logits(texts)
    truth = imkern.load(folder, "fp32", backend="torch").logits(texts)
    assert 1e-3 < error(torch.tensor(got), torch.tensor(truth)) < 0.05
    roads = ("cpu", "cpu"), ("torch", GPU), ("triton", GPU)
    assert len({instructions("int8", *road, "bert") for road in roads}) == 3


def test_build_names_a_precision_that_it_does_not_know(capsys):
    with pytest.raises(SystemExit):
        command(capsys, "build", "--dtype", "int8,int4")
    assert "must list some of fp32, bf16, fp16, int8" in capsys.readouterr().err


@pytest.mark.skipif(not SLOW, reason="it compiles for a minute")
@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_build_compiles_it_ahead_for_a_model_and_for_later_passes(tmp_path, precision):
    tiny_layer(hidden=64, inner=64, dtype=torch.bfloat16).save_pretrained(tmp_path / "model")
    build = FEW_TILES + "from imkern.cli import main; sys.exit(main(sys.argv[1:]))"
    options = "--arch", "sm_90", "--backend", "triton", "--dtype", precision, "--solver", "anderson"
    variables = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": None}
    run_python("-c", build, "build", tmp_path / "model", *options, **variables)
    assert any(tmp_path.rglob("_quantize.cubin"))
    assert any(".s32.s8.s8" in own.read_text() for own in tmp_path.rglob("_product.ptx"))
