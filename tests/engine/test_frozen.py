"""`optimize(frozen=True)`."""

import copy
import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.utils._python_dispatch import TorchDispatchMode

import imkern
from imkern import IMConfig
from imkern.on_transformers.optimized import Optimized
from imkern.runtime.compiled.processor import native_instructions
from imkern.runtime.engine import PRECISIONS, program
from tests.judging import MODEL, assert_as_accurate, error
from tests.portable import plain_products
from tests.support import (
    BLOCK_FAMILIES,
    FUSED_FAMILIES,
    batch_of,
    clone,
    save,
    tiny_classifier,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:imkern (has no .* instructions|cannot fuse a)")
SETTINGS = {
    "stock": None,
    "recipe": IMConfig.recipe(),
    "polyak": IMConfig(solver="polyak", steps=2),
    "gradient": IMConfig.equation9(steps=1),
    "to a tolerance": IMConfig(solver="anderson", steps=30, tol=1e-2, step_size=0.3),
}


def connected(model, config=IMConfig.recipe()):  # noqa: B008
    return imkern.apply(model, config) if config else model


def frozen(model, precision=None):
    return imkern.optimize(model, frozen=True, precision=precision)


def assert_as_accurate_as_the_model(model, batch):
    real = batch["attention_mask"].bool()
    with plain_products(model):
        eager = model(**batch)[0]
    outputs = frozen(model)(**batch)[0], eager, clone(model, torch.float64)(**batch)[0]
    results = [{"output": y[real] if y.dim() == 3 else y} for y in outputs]
    assert_as_accurate(*results, MODEL)


@pytest.mark.parametrize("config", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_each_solver_on_each_block(family, config):
    batch = batch_of(9, 1, 0, 6)
    batch["attention_mask"][0, 2:5] = 0
    model = connected(tiny_model(family, dtype=torch.float32), config)
    assert_as_accurate_as_the_model(model, batch)


@pytest.mark.parametrize(
    "config", [None, IMConfig(solver="polyak", steps=1)], ids=["stock", "connected"]
)
@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_a_classifier_whose_last_layer_runs_for_first_tokens(family, config):
    model = connected(tiny_classifier(family, labels=40), config)
    assert_as_accurate_as_the_model(model, batch_of(7, 3, 5))


def test_only_heads_that_read_no_other_token_do():
    for model, expected in (
        (tiny_classifier(labels=40), 2),
        (tiny_classifier("modernbert", labels=40, classifier_pooling="mean"), 0),
        (tiny_model(head="AutoModelForTokenClassification", dtype=torch.float32, num_labels=9), 0),
    ):
        assert_as_accurate_as_the_model(model, batch_of(5, 2))
        assert str(frozen(model).engine.plan).count("first_rows") == expected


def test_left_padding_gives_what_live_weights_give():
    model, batch = tiny_classifier(), batch_of(5, 2)
    batch["attention_mask"] = batch["attention_mask"].flip(1)
    torch.testing.assert_close(
        frozen(model)(**batch).logits, imkern.optimize(model)(**batch).logits
    )


@pytest.mark.parametrize("config", ["recipe", "polyak"])
@pytest.mark.parametrize(("precision", "most"), [("bf16", 0.02), ("int16", 0.002), ("int8", 0.05)])
def test_fewer_bits_are_near_fp32(config, precision, most):
    """The floor shows that they were used. Under bf16, Polyak's products take int16."""
    has_bf16 = config != "polyak" or native_instructions("bf16")  # which attention then takes
    floors = {"bf16": 5e-4 if has_bf16 else 1e-5, "int16": 1e-5, "int8": 1e-3}
    model, batch = connected(tiny_model(dtype=torch.float32), SETTINGS[config]), batch_of(9, 9)
    assert floors[precision] < error(frozen(model, precision)(**batch)[0], model(**batch)[0]) < most


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_by_default_it_has_the_models_own_precision(dtype):
    assert_as_accurate_as_the_model(connected(tiny_model(dtype=dtype)), batch_of(6, 3))


@pytest.mark.parametrize("family", [*BLOCK_FAMILIES, "deberta-v2", "mpnet", "nomic_bert"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_text_depends_on_no_batch_part_or_thread(monkeypatch, family, precision):
    monkeypatch.setattr(program, "PART_TOKENS", 12)
    fast = frozen(connected(tiny_model(family, dtype=torch.float32)), precision)
    lengths = (5, 1, 1, 0, 1, 30, 12, 7, 2)
    batch, before = batch_of(*lengths), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        together = fast(**batch)[0]
    finally:
        torch.set_num_threads(before)
    for ids, h, length in zip(batch["input_ids"], together, lengths, strict=True):
        assert not length or torch.equal(fast(ids[None, :length])[0][0], h[:length])


@pytest.mark.parametrize("config", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_bands_of_rows_change_no_bit(monkeypatch, family, config):
    model, batch = connected(tiny_model(family, dtype=torch.float32), config), batch_of(50, 3, 28)
    outputs, before = [], torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for rows in 0, 7:
            monkeypatch.setattr(program, "_BAND_ROWS", rows)
            outputs.append(frozen(model, "int8")(**batch)[0])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*outputs)


def test_first_tokens_come_in_order_from_parts(monkeypatch):
    monkeypatch.setattr(program, "PART_TOKENS", 12)
    assert_as_accurate_as_the_model(tiny_classifier(labels=40), batch_of(5, 1, 1, 2, 1, 30, 12, 7))


def test_threads_get_their_own_answers():
    fast = frozen(connected(tiny_model(dtype=torch.float32, hidden=96, inner=300)))
    batches = [batch_of(1 + n % 50, 2) for n in range(100)]
    alone = [fast(**batch)[0] for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda batch: fast(**batch)[0], batches), alone))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_it_is_a_snapshot_and_lets_the_model_go(dtype):
    model, batch = connected(tiny_classifier(dtype=dtype)), batch_of(5, 2)
    fast = frozen(model)
    before = fast(**batch).logits
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    torch._foreach_mul_([weight.data for weight in model.parameters()], 2)
    del model
    gc.collect()
    assert not any(storage() is not None for storage in storages)
    assert torch.equal(fast(**batch).logits, before)
    assert torch.equal(copy.deepcopy(fast)(**batch).logits, before)


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
def test_a_call_runs_no_torch_operation_with_weights(family):
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            floats = [one for one in args if torch.is_tensor(one) and one.is_floating_point()]
            assert all(one.shape == (2, 2) for one in floats), op  # the logits
            return op(*args, **kwargs or {})

    model, batch = connected(tiny_classifier(family)), batch_of(5, 2)
    fast, expected = frozen(model), model(**batch).logits
    with Seen():
        logits = fast(**batch).logits
    torch.testing.assert_close(logits, expected)


def test_int8_holds_no_fp32_copy_of_a_layers_weights():
    def floats():
        gc.collect()
        tensors = (
            one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)
        )
        storages = {one.untyped_storage() for one in tensors if one.layout == torch.strided}
        arrays = tracemalloc.DomainFilter(True, numpy.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
        return (sum(one.nbytes() for one in storages) + sum(trace.size for trace in traces)) / 4

    tracemalloc.start()
    try:
        before = floats()
        fast = frozen(tiny_classifier(hidden=256, inner=1024, layers=4), "int8")
        assert 0.25 < (floats() - before) / (4 * 12 * 256**2) < 0.33
    finally:
        tracemalloc.stop()
    assert fast(**batch_of(3)).logits.isfinite().all()


def test_a_cast_of_the_snapshot_leaves_its_engine_whole():
    fast, batch = frozen(tiny_classifier()), batch_of(5, 2)
    before = fast(**batch).logits
    fast.double()
    _reused = [torch.full((rows, 24), torch.nan) for rows in (1, 50, 160) * 9]
    assert torch.equal(fast(**batch).logits.float(), before)


@pytest.mark.parametrize("family", BLOCK_FAMILIES)
def test_other_back_ends_take_bf16_and_refuse_int16(family):
    model, batch = imkern.apply(tiny_classifier(family), IMConfig.recipe(), "torch"), batch_of(7, 2)
    assert 1e-4 < error(frozen(model, "bf16")(**batch).logits, model(**batch).logits) < 0.1
    with pytest.raises(ValueError, match=r"'int16' needs the 'cpu' back end.* take 'fp16'"):
        frozen(model, "int16")


def test_a_lora_adapter_is_folded_in():
    lora = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
    model = peft.get_peft_model(connected(tiny_classifier(labels=40)), lora).eval()
    assert_as_accurate_as_the_model(model.get_base_model(), batch_of(5, 2))


@pytest.mark.parametrize("options", [{}, {"frozen": True}], ids=["live", "frozen"])
class TestWrappers:
    def test_accelerates_autocast_is_left_out_with_a_warning(self, options):
        model, batch = connected(tiny_classifier()), batch_of(5, 2)
        expected = model(**batch).logits
        try:
            AcceleratorState._reset_state(True)
            Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
        finally:
            AcceleratorState._reset_state(True)
        assert error(model(**batch).logits, expected) > 1e-4
        with pytest.warns(RuntimeWarning, match="autocast|a wrapper on"):
            torch.testing.assert_close(imkern.optimize(model, **options)(**batch).logits, expected)
        if not options:
            with pytest.warns(RuntimeWarning, match="autocast"):
                found = imkern.optimize(model)(**batch, output_hidden_states=True)
            torch.testing.assert_close(found.logits, expected)

    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_a_compiled_model_is_fused(self, options):
        def refuse(*_):
            pytest.fail("the compiled forward was called")

        model, batch = tiny_model(dtype=torch.float32), batch_of(5, 2)
        model.forward = torch.compile(model.forward, backend=refuse)
        compiled = torch.compile(model, backend=refuse)
        assert not imkern.optimize(compiled, **options)(**batch)[0][1, 2:].any()

    def test_any_other_wrapper_is_named(self, options):
        model, batch = tiny_model(dtype=torch.float32), batch_of(5)
        forward, plain = model.forward, model(**batch)[0]
        model.forward = lambda **batch: [2 * forward(**batch)[0]]
        with pytest.warns(RuntimeWarning, match="forward"):
            fast = imkern.optimize(model, **options)
        torch.testing.assert_close(fast(**batch)[0], plain if options else 2 * plain)

    def test_sentence_transformers(self, options, tmp_path):
        texts = ["the film .", "a"]
        folder = save(connected(tiny_classifier(labels=1), None), tmp_path)
        encoder, ranker = (
            SentenceTransformer(folder, device="cpu"),
            CrossEncoder(folder, device="cpu"),
        )
        fast = imkern.optimize(encoder, **options)
        assert any(isinstance(module, Optimized) for module in fast.modules())
        torch.testing.assert_close(fast.encode(texts), encoder.encode(texts))
        torch.testing.assert_close(
            imkern.optimize(ranker, **options).predict([texts]), ranker.predict([texts])
        )


def test_a_model_that_is_not_fused_is_still_a_snapshot():
    model, batch = tiny_model(hidden_act="mish"), batch_of(4)
    with pytest.warns(RuntimeWarning, match="activation"):
        fast, before = frozen(model), model(**batch)[0]
    model.embeddings.LayerNorm.bias.data += 1
    assert torch.equal(fast(**batch)[0], before)
    with pytest.raises(ValueError, match="activation"):
        frozen(model, "int8")


def test_a_precision_implies_a_snapshot():
    model, batch = tiny_model(dtype=torch.float32), batch_of(4)
    fast, expected = imkern.optimize(model, precision="int8"), frozen(model, "int8")(**batch)[0]
    model.encoder.layer[0].output.dense.weight.data += 1
    assert torch.equal(fast(**batch)[0], expected)
    with pytest.raises(ValueError, match="precision='fp8' must be one of"):
        imkern.optimize(model, precision="fp8")


def test_hidden_states_are_refused():
    with pytest.raises(ValueError, match="keeps no hidden states"):
        frozen(tiny_model())(**batch_of(3), output_hidden_states=True)
