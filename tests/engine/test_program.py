"""How a program on the CPU shares out its work and narrows its rows."""

from contextlib import contextmanager

import numpy
import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.engine import packing, program
from imkern.engine.program import parts_and_teams
from imkern.engine.spec import leaves
from imkern.kernels.cpu import packed
from tests.judging import error
from tests.support import batch_of, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:imkern (has no .* instructions|cannot fuse a)")
FAMILIES = "bert", "modernbert", "deberta-v2", "mpnet", "nomic_bert"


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


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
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
    monkeypatch.setattr(packing, "in_place", lambda plan: plan)
    monkeypatch.setattr(program, "fusions", lambda plan: [])
    assert torch.equal(frozen(model, "int8")(**batch)[0], expected)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_in_bf16_cost_little_accuracy(monkeypatch, family, precision):
    model, batch = wide_model(family), batch_of(35, 4, 17)
    real, fast = batch["attention_mask"].bool(), frozen(model, precision)
    operations = fast.engine._run._model.rewritten(fast.engine.plan).operations
    assert leaves(operations, packing.Bf16Rows)
    monkeypatch.setattr(packing.PackedModel, "_narrowed", lambda self, plan: ())
    narrow, wide, truth = (one(**batch)[0][real] for one in (fast, frozen(model, precision), model))
    if precision == "bf16":  # whose products would have rounded them alike
        assert torch.equal(narrow, wide)
    assert error(narrow, truth) < 1.15 * error(wide, truth)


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
