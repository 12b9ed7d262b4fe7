"""Whole plans as graphs, and what capturing asks of CUDA."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import imkern
from imkern import IMConfig
from imkern.on_torch.engine import graphs
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_torch.kernels import blas
from imkern.on_torch.kernels import torch as formulas
from imkern.on_transformers.modules import read_spec
from imkern.runtime import backends
from imkern.runtime.engine.buckets import bucket_for, common_buckets
from imkern.runtime.engine.request import MAX_TOKENS, Request
from imkern.runtime.engine.spec import outline
from tests.judging import GPU, assert_exact, run_python
from tests.support import SERVED_FAMILIES, batch_of, tiny_model

CLASSIFIER = "AutoModelForSequenceClassification"
pytestmark = [pytest.mark.usefixtures("with_graphs"), pytest.mark.filterwarnings("error:.*slower")]


def request(*lengths):
    return {name: value.to(GPU) for name, value in batch_of(*lengths).items()}


def planned(model):
    shapes, tensors = outline(read_spec(model.to(GPU))[0])
    run = Interpreter(tensors, backends.module("torch"), model.dtype, model.device)
    run.prepare(plan := run.plan(shapes), copy=False)

    def inputs(*lengths):
        ids = numpy.random.default_rng(0).integers(3, 50, sum(lengths))
        return Request(numpy.cumsum([0, *lengths]), ids).inputs(shapes, plan)

    return plan, run, inputs


@pytest.mark.parametrize("head", ["AutoModel", CLASSIFIER])
@pytest.mark.parametrize("family", ["roberta", "modernbert", "deberta-v2"])
def test_a_graph_answers_every_request_within_its_limits_and_no_other(family, head):
    options = {"conv_kernel_size": 3} if family == "deberta-v2" else {}
    plan, run, inputs = planned(tiny_model(family, head, **options))
    lazy = graphs.graphs_of(plan, run.run, torch.device(GPU), (10, 12), pads=True)
    assert not lazy.replays
    shapes = [(12,) * 10, (1,), (12,), (12, 5), (1,) * 10, (12,) * 8, (12,) * 9, (3, 0, 11)]
    shapes += [(11,) * 10, (2, 1), (2,) * 8, (9, 9, 1), (10,) * 9]
    results = [lazy(inputs(*lengths), bool(n % 2)) for n, lengths in enumerate(shapes)]
    for lengths, result in zip(shapes, results, strict=True):  # which were kept meanwhile
        assert_exact(dict(enumerate(result)), dict(enumerate(run(plan, inputs(*lengths)))))
    assert len(lazy.replays) == 8  # so many requests replay another's graph
    assert lazy(inputs(13)) is None
    assert lazy(inputs(*[1] * 11)) is None


@pytest.mark.parametrize("pads", [False, True])
def test_a_bucket_holds_its_request_and_its_spare_rows_with_little_waste(pads):
    generator, largest = numpy.random.default_rng(0), bucket_for(MAX_TOKENS, 512, 1, pads)
    for texts, longest in 2 ** generator.uniform(0, 9, (3000, 2)):
        lengths = generator.integers(0, int(longest) + 1, int(texts))
        if (tokens := int(lengths.sum())) <= MAX_TOKENS:
            bucket = bucket_for(tokens, len(lengths), max(lengths.max(), 1), pads)
            assert tokens <= bucket.tokens <= max(tokens + 16, 1.125 * tokens)
            assert lengths.max() <= bucket.longest
            assert bucket.tokens - tokens <= (bucket.texts - len(lengths)) * bucket.longest
            assert bucket.texts <= min(2 * len(lengths) + 32, largest.texts)
            assert bucket.texts % 2 == 0  # or an input would lose its alignment
    assert bucket_for(32 * 128, 32, 128, pads) == (32 * 128, 34, 128)
    assert bucket_for(32 * 128 - 99, 32, 128, pads) == (32 * 128, 34, 128)


def test_the_common_buckets_hold_every_batch_whose_mean_text_has_eight_tokens():
    common, generator = {*common_buckets(MAX_TOKENS, 512, False)}, numpy.random.default_rng(0)
    assert len(common) < 250
    for tokens in generator.integers(8, MAX_TOKENS + 1, 1000).tolist():
        sizes = (
            tokens,
            int(generator.integers(-(-tokens // 512), tokens // 8 + 1)),
            min(tokens, 512),
        )
        rows = bucket_for(*sizes, False).tokens
        assert any(bucket.tokens == rows and bucket.holds(*sizes) for bucket in common)


def test_after_warming_up_a_common_request_waits_for_no_capture():
    plan, run, inputs = planned(tiny_model("bert", CLASSIFIER, layers=1))
    lazy = graphs.graphs_of(plan, run.run, torch.device(GPU), (2048, 150), pads=False)
    lazy.warm_up(150)
    captured = {*lazy.replays}
    for lengths in (3,), (9,) * 7, (140, 2), (8,) * 18, (20,) * 7, (128,), (0, 30, 100):
        got, expected = lazy(inputs(*lengths)), run(plan, inputs(*lengths))
        assert_exact(dict(enumerate(got)), dict(enumerate(expected)))
    assert {*lazy.replays} == captured
    assert bucket_for(140, 7, 20, False) not in captured  # so another stood in
    assert_exact({0: lazy(inputs(*[1] * 40))[0]}, {0: run(plan, inputs(*[1] * 40))[0]})
    assert len(lazy.replays) == len(captured) + 1


def replays(fast):
    return (fast.engine.graphs if hasattr(fast, "engine") else fast._graphs._graphs).replays


@pytest.mark.parametrize("options", [{}, {"frozen": True}], ids=["live", "frozen"])
@pytest.mark.parametrize("family", SERVED_FAMILIES)
def test_each_family_is_captured_even_with_eager_attention(family, options):
    """There transformers copies from the host to build its mask, which would break a capture."""
    model = tiny_model(family, CLASSIFIER, layers=1, attn_implementation="eager").to(GPU)
    warns = "deberta" in family and not options
    with pytest.warns(RuntimeWarning, match="relative positions") if warns else nullcontext():
        fast = imkern.optimize(model, backend="torch", **options)
    for batch in request(5, 2), request(3, 4, 1):
        torch.testing.assert_close(fast(**batch), model(**batch), rtol=1e-5, atol=1e-6)
    assert len(replays(fast)) == 1


@pytest.mark.parametrize("family", ["deberta-v2", "deberta"])
def test_a_live_graph_follows_the_weights_that_positions_are_derived_from(family):
    model, batch = tiny_model(family, CLASSIFIER).to(GPU), request(5, 2)
    with torch.inference_mode(), pytest.warns(RuntimeWarning, match="relative positions"):
        before = (fast := imkern.optimize(model, backend="torch"))(**batch).logits
    model.deberta.encoder.rel_embeddings.weight.data *= 2
    assert not torch.allclose(fast(**batch).logits, before)
    assert_exact(fast(**batch), imkern.optimize(model, backend="torch", frozen=True)(**batch))
    assert replays(fast)


def test_a_graph_of_tritons_kernels_serves_other_requests():
    pytest.importorskip("triton")
    model = tiny_model("mpnet", CLASSIFIER, layers=1, heads=1).to(GPU)
    fast = imkern.optimize(model, frozen=True, backend="triton")
    for batch in request(13), request(9, 7):
        assert_exact(fast(**batch), model(**batch))
    assert len(replays(fast)) == 1


def before_each_pass(monkeypatch, action):
    norm = formulas.layer_norm  # of the embeddings
    monkeypatch.setattr(formulas, "layer_norm", lambda x, *rest: (action(x), norm(x, *rest))[1])


def test_a_failed_capture_warns_once_and_all_requests_are_still_answered(monkeypatch):
    model, batches = tiny_model("bert", CLASSIFIER).to(GPU), [request(n) for n in (3, 20, 40, 21)]
    fast = imkern.optimize(model, frozen=True, backend="torch")
    fast(**batches[0])
    before_each_pass(monkeypatch, lambda x: x.sum().item())
    with pytest.warns(RuntimeWarning, match="could not be captured.*capturing") as caught:
        results = [fast(**batch) for batch in batches]
    assert sum("captured" in str(one.message) for one in caught) == len(replays(fast)) == 1
    assert gc.isenabled()
    for batch, result in zip(batches, results, strict=True):
        assert_exact(result, model(**batch))
    torch.cuda.empty_cache()  # this and the next fail while torch takes a capture to be going on
    assert torch.randn(9, device=GPU).isfinite().all()


def test_the_collector_frees_no_graph_during_a_capture(monkeypatch):
    model, batch = tiny_model("bert", CLASSIFIER).to(GPU), request(3)
    other, fast = [imkern.optimize(model, frozen=True, backend="torch") for _ in range(2)]
    other(**batch)
    held = [None, other]  # the first pass is the run before the capture
    del other

    def drop_and_allocate(x):
        if held:
            (cycle := [held.pop(0)]).append(cycle)
            del cycle
            gc.collect() if gc.isenabled() else None  # as any allocation may

    before_each_pass(monkeypatch, drop_and_allocate)
    for _ in range(2):
        assert_exact(fast(**batch), model(**batch))
    assert replays(fast)
    assert not held


def test_on_the_torch_back_end_a_long_context_costs_a_short_request_nothing():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.elements = max(self.elements, getattr(result, "numel", int)())
            return result

    model = tiny_model("modernbert", CLASSIFIER, layers=1, max_position_embeddings=8192).to(GPU)
    batch, long = request(30, 4), request(900)
    with Largest() as largest:
        result = (fast := imkern.optimize(model, frozen=True, backend="torch"))(**batch)
    assert largest.elements < 2**17  # the scores of one text of the full length have 2**27
    assert_exact(result, model(**batch))
    assert_exact(fast(**long), model(**long))
    assert list(replays(fast)) == [(48, 6, 32)]


@pytest.mark.skipif(GPU == "cuda", reason="it watches the stand-in")
def test_a_model_on_the_second_gpu_makes_no_context_on_the_first(with_graphs):
    model, batch = tiny_model("bert", CLASSIFIER), request(3)
    fast = imkern.optimize(model, frozen=True, backend="torch")
    for _ in range(2):
        assert_exact(fast(**batch), model(**batch))
    assert with_graphs == {1}
    with torch.cuda.stream(torch.cuda.current_stream(torch.device("cuda", 1))):
        pass
    assert with_graphs == {0, 1}  # which is how one would be made


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_real_second_gpu_the_first_has_no_context():
    script = """
import torch, imkern
from tests.support import batch_of, tiny_model
fast = imkern.optimize(tiny_model(dtype=torch.float16).to("cuda:1"), frozen=True)
fast(**batch_of(3)), fast(**batch_of(3))
print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
"""
    assert run_python("-c", script).strip() == "[False, True]"


@pytest.mark.parametrize("options", [{}, {"frozen": True}], ids=["live", "frozen"])
@pytest.mark.parametrize(
    ("family", "config"),
    [("bert", IMConfig(solver="polyak", steps=1)), ("modernbert", IMConfig(steps=2, tol=1e-3))],
)
def test_optimize_gives_the_models_answers_with_a_graph_and_without(family, config, options):
    model = imkern.apply(tiny_model(family, CLASSIFIER).to(GPU), config, "torch")
    fast = imkern.optimize(model, max_batch=3, max_length=20, **options)
    batches = [request(20, 20, 20), request(17, 2), request(1), request(3, 5, 4), request(21)]
    batches[1]["attention_mask"][0, 4] = 0
    batches[3]["attention_mask"][1, :2] = 0  # on the left
    del batches[2]["attention_mask"]
    if family == "bert":
        batches[3]["token_type_ids"] = batches[3]["input_ids"] % 2
    for batch, result in zip(2 * batches, [fast(**batch) for batch in 2 * batches], strict=True):
        assert_exact(result, model(**batch))


def test_a_nan_in_spare_rows_reaches_no_request():
    model, batch = tiny_model("bert", CLASSIFIER).to(GPU), request(3)
    model.get_input_embeddings().weight.data[0] = torch.nan  # which spare rows look up
    fast = imkern.optimize(model, max_batch=2, max_length=8, backend="torch")
    for _ in range(2):
        assert_exact(fast(**batch), model(**batch))


@pytest.mark.gpu
def test_graphs_outlive_torchs_cublas_workspaces():
    model, batch = tiny_model(hidden=256, dtype=torch.float16).cuda(), request(*[100] * 8)
    fast = imkern.optimize(model, max_batch=8, max_length=100)
    before = fast(**batch)[0]
    imkern.optimize(model)(**request(16))  # and destroyed
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    witness = torch.ones(2**26, device="cuda")
    assert torch.equal(fast(**batch)[0], before)
    assert witness.eq(1).all()


@pytest.mark.parametrize(
    ("dtype", "capability", "accumulates_in_fp16", "expected"),
    [
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
    ],
)
def test_cublas_is_asked_for_fp32_only_where_torch_allows_it(
    monkeypatch, dtype, capability, accumulates_in_fp16, expected
):
    monkeypatch.setattr(blas, "_capability", lambda device: capability)
    settings = SimpleNamespace(allow_fp16_accumulation=accumulates_in_fp16)
    monkeypatch.setattr(torch.backends.cuda, "matmul", settings)
    assert blas.writes_fp32(SimpleNamespace(is_cuda=True, dtype=dtype, device=None)) == expected


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_16_bit_product_adds_to_fp32_on_tensors_without_data(device, monkeypatch):
    """As when training works out its memory, and under torch.compile."""
    monkeypatch.setattr(blas, "writes_fp32", lambda a: True)
    with FakeTensorMode() if device == "cpu" else nullcontext():
        weight, total = torch.empty(2, 4, 4, device=device)
        dx = blas.BlasProduct([weight], None, torch.bfloat16).transpose(weight, into=total)
    assert (dx.dtype, dx.shape) == (torch.float32, (4, 4))
