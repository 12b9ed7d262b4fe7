"""How a program on the CPU shares out its work and narrows its rows."""

from contextlib import contextmanager

import numpy
import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.kernels.cpu import packed
from imkern.runtime.arrays import DType
from imkern.runtime.compiled.processor import best
from imkern.runtime.engine import PRECISIONS, fusion, packing, program
from imkern.runtime.engine.operations import Kernel
from imkern.runtime.engine.program import parts_and_teams
from tests.judging import error
from tests.support import batch_of, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:imkern (has no .* instructions|cannot fuse a)")
FAMILIES = "bert", "modernbert", "deberta-v2", "mpnet", "nomic_bert"


@pytest.fixture(autouse=True)
def _planned_anew(monkeypatch):
    monkeypatch.setattr(program, "_plan_of", program._plan_of.__wrapped__)


def wide_model(family, config=None):
    """The narrowest whose rows are written in bf16."""
    model = tiny_model(family, dtype=torch.float32, hidden=32, inner=96)
    return imkern.apply(model, config) if config else model


def frozen(model, precision):
    return imkern.optimize(model, frozen=True, precision=precision)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_teams_change_no_bit(monkeypatch, family, precision):
    fast = frozen(wide_model(family, IMConfig(steps=2, layers=[1])), precision)
    batch = batch_of(*(lengths := (18, 1, 0, 7, 17, 3, 16, 9, 2, 19)))
    with threads(1):
        alone = fast(**batch)[0]
    monkeypatch.setattr(program, "TEAM_TOKENS", 20)
    monkeypatch.setattr(program, "THREAD_TOKENS", 12)
    for count, teams in (2, 2), (5, 4):
        assert parts_and_teams(numpy.cumsum((0, *lengths)), count)[1] == teams
        with threads(count):
            assert torch.equal(fast(**batch)[0], alone)


@pytest.mark.parametrize("config", [None, IMConfig(solver="polyak", steps=1)], ids=["", "polyak"])
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_fusing_and_working_in_place_change_no_bit(monkeypatch, family, config):
    model, batch = wide_model(family, config), batch_of(35, 4)
    expected = frozen(model, "int8")(**batch)[0]
    monkeypatch.setattr(fusion, "_in_place", lambda plan: plan)
    monkeypatch.setattr(program, "fusions", lambda plan: [])
    assert torch.equal(frozen(model, "int8")(**batch)[0], expected)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_in_bf16_cost_little_accuracy(monkeypatch, family, precision):
    model, batch = wide_model(family), batch_of(35, 4, 17)
    real, fast = batch["attention_mask"].bool(), frozen(model, precision)
    operations = fast.engine.plan.operations
    assert any(step.writes[0].words for step in operations if step.kernel is not Kernel.CONVERT)
    monkeypatch.setattr(packing, "_narrowed", lambda plan: ())
    narrow, wide, truth = (one(**batch)[0][real] for one in (fast, frozen(model, precision), model))
    if precision == "bf16":  # whose products would have rounded them alike
        assert torch.equal(narrow, wide)
    assert error(narrow, truth) < 1.15 * error(wide, truth)


def test_a_wide_model_in_each_precision():
    """Its products take Winograd's rule where the processor gains by it."""
    model = tiny_model(dtype=torch.float32, hidden=256, inner=328, layers=1)
    batch, errors = batch_of(21, 21), {}
    for precision in PRECISIONS:
        fast = frozen(model, precision)
        assert f"product {best(precision)}(" in str(fast.engine.plan)
        h = fast(**batch)[0]
        assert torch.equal(fast(batch["input_ids"][1:])[0], h[1:])
        errors[precision] = error(h, model(**batch)[0])
    assert errors["fp32"] < 1e-5 < errors["int16"] < errors["bf16"] / 5
    assert errors["int8"] < 12 * errors["bf16"]


def test_a_norms_outliers_are_levelled(monkeypatch):
    model, batch = wide_model("bert"), batch_of(30, 30)
    with torch.no_grad():
        for layer in model.encoder.layer:
            layer.attention.output.LayerNorm.bias[3] = 300
            layer.intermediate.dense.bias -= 300 * layer.intermediate.dense.weight[:, 3]
            layer.output.dense.bias[3] -= 300
    levelled = frozen(model, "int8")
    monkeypatch.setattr(program, "_gains", lambda parameters: 1.0)
    truth, *outputs = (run(**batch)[0] for run in (model, levelled, frozen(model, "int8")))
    assert error(outputs[0], truth) < 0.7 * error(outputs[1], truth)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_value_that_is_not_finite_stays_in_its_text(precision, value):
    model = tiny_model(dtype=torch.float32, hidden=256, inner=256, layers=1)
    fast, x = frozen(imkern.apply(model, IMConfig(steps=3)), precision), torch.randn(3, 5, 256)
    expected = fast(inputs_embeds=x)[0]
    x[1, 2, 7] = value
    h = fast(inputs_embeds=x)[0]
    assert torch.equal(h[::2], expected[::2])
    assert not h[1].isfinite().any()


@pytest.mark.parametrize("count", [1, 2, 7, 64])
def test_parts_are_whole_texts_of_a_bounded_size(count):
    random = numpy.random.default_rng(0)
    for texts, longest in random.integers(1, (300, 700), (100, 2)):
        offsets = numpy.cumsum([0, *random.integers(longest + 1, size=texts)])
        cuts, teams = parts_and_teams(offsets, count)
        assert (cuts[0], cuts[-1], cuts) == (0, texts, sorted(set(cuts)))
        assert 1 <= teams <= count
        assert numpy.diff(offsets[cuts]).max() <= program.PART_TOKENS + longest


def test_a_batch_of_many_texts_gives_each_thread_its_own():
    assert parts_and_teams(numpy.arange(65) * 128, 64) == ([*range(65)], 64)
    assert parts_and_teams(numpy.array([0, 512]), 64) == ([0, 1], 1)


def test_a_live_call_holds_one_layers_packed_weights(monkeypatch):
    def packed_at_most(layers):
        monkeypatch.setattr(packed, "_unused", packed.defaultdict(list))
        model = tiny_model(dtype=torch.float32, layers=layers)
        imkern.optimize(imkern.apply(model, IMConfig(solver="polyak", steps=2)))(**batch_of(5))
        return sum(map(len, packed._unused.values()))

    assert 0 < packed_at_most(1) == packed_at_most(4)


@pytest.mark.parametrize("solver", ["anderson", "polyak"])
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_later_passes_in_8_bits_err_no_more_than_in_bf16(monkeypatch, family, solver):
    config = IMConfig(solver=solver, steps=4, step_size=0.5, layers=[1])
    model, batch = wide_model(family, config), batch_of(40, 40)
    fast = {precision: frozen(model, precision) for precision in ("bf16", "int16")}
    monkeypatch.setattr(program, "with_later_passes_in_int8", lambda plan: plan)
    monkeypatch.setattr(program, "with_solvers_in_int16", lambda plan: plan)
    truth = model(**batch)[0]
    most = 1.1 * error(frozen(model, "bf16")(**batch)[0], truth)
    assert all(error(run(**batch)[0], truth) < most for run in fast.values())
    uses = fast["int16"].engine.plan.products.items()
    narrow = sum(len(numbers) for matrix, numbers in uses if matrix.dtype is DType.INT8)
    products = 3 if family == "modernbert" else 4  # whose last adds a skip
    assert narrow == {"anderson": products, "polyak": 3 * products + 4 * 4}[solver]


def test_shared_layers_and_a_solver_with_a_tolerance_keep_their_bits():
    albert = tiny_model("albert", dtype=torch.float32, layers=5)
    for model in albert, wide_model("bert", IMConfig(steps=6, tol=1e-3)):
        assert "int8" not in str(frozen(model, "int16").engine.plan)
