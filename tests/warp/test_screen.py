"""An inner solve passes over rows that are far from their margins, and the check does not."""

from contextlib import contextmanager

import pytest
import torch

import imkern
from imkern.tools.warp.groups import KEPT_SHARE
from imkern.tools.warp.linearise import inner_edit
from imkern.tools.warp.linearise.inner_edit import InnerEdit
from imkern.tools.warp.solve import screen, search
from tests.judging import GPU
from tests.support import clone, tiny_classifier
from tests.warp.cases import INNER, TOKENIZER, assert_holds, gaps_of, problem


def test_rows_run_as_far_out_as_twice_the_largest_error():
    guess, ran = torch.arange(200.0)[:, None] + 1, []
    truth = guess.clone()
    truth[[3, 50]] -= torch.tensor([[30.0], [45]])  # the first shows that the second must run
    found = screen.screened(guess, torch.zeros(200), lambda rows: ran.extend(rows) or truth[rows])
    assert sorted(map(int, ran)) == list(range(90))
    assert torch.equal(found.gaps, truth)
    assert found.doubt.tolist() == [0] * 90 + [90] * 110


@pytest.mark.parametrize("kind", ["right", "overflowing", "wrong", "wrong on a few"])
def test_rows_are_screened_in_16_bits_and_certified_in_fp32(kind, monkeypatch):
    model = tiny_classifier().to(GPU)
    model.classifier.weight.data *= 3
    (repair, remain), before, gaps = problem(model, 2, 150), clone(model), InnerEdit.gaps
    roughly, rough, counts = InnerEdit.roughly, [], {True: 0, False: 0}

    @contextmanager
    def noted(edit):
        with roughly(edit):
            rough.append(True)
            yield
            rough.pop()

    def watched(edit, rows, labels):
        counts[bool(rough)] = max(counts[bool(rough)], len(rows))
        found = gaps(edit, rows, labels)
        errors = {
            "overflowing": torch.where(rows % 7 == 0, torch.inf, 0)[:, None],
            "wrong": 1,
            "wrong on a few": 9 * (found < 0.3),
        }
        return found + errors.get(kind, 0) if rough else found

    monkeypatch.setattr(inner_edit, "_rough_dtype", lambda *_: torch.float16)
    monkeypatch.setattr(InnerEdit, "roughly", noted)
    monkeypatch.setattr(InnerEdit, "gaps", watched)
    options = {"layer": INNER, "holdout": False, "remain_margin": 0.3}
    result = imkern.repair(model, TOKENIZER, repair, remain, **options)
    assert (result.success, result.report["rerun"]) == (True, 152)
    assert_holds(model, before, repair, remain)
    assert counts[True] > 64
    assert kind != "right" or counts[False] < 100


def test_a_floor_that_the_solve_passed_over_is_found_by_the_check(monkeypatch):
    model = tiny_classifier()
    model.classifier.weight.data *= 3
    model.classifier.bias.data += torch.tensor([1.0, -1])  # no row comes near the remain margin
    (repair, remain), before = problem(model, 1, 40), clone(model)
    resume, resumed = search.Search.resume, []
    monkeypatch.setattr(screen, "_NEAREST", 1)
    monkeypatch.setattr(screen, "_SAFETY", 0)
    monkeypatch.setattr(search.Search, "resume", lambda *given: resumed.append(1) or resume(*given))
    result = imkern.repair(model, TOKENIZER, repair, remain, layer=INNER, holdout=False)
    assert (result.success, result.report["relaxed"], len(resumed)) == (True, False, 2)
    assert (gaps_of(model, remain) >= KEPT_SHARE * gaps_of(before, remain) - 0.03).all()


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
def test_a_16_bit_models_margins_are_those_of_its_own_modules(family):
    model = tiny_classifier(family, dtype=torch.bfloat16)
    (repair, remain), before = problem(model, 2, 4), clone(model)
    layer = [name for name, _ in model.named_modules() if name.endswith(("output.dense", "Wo"))][1]
    for row in repair + remain:  # so that the batch has no padding, and rounds as a single row does
        row["text"] = " ".join(row["text"].split()[:4])
    result = imkern.repair(model, TOKENIZER, repair, remain, layer=layer)
    assert result.success
    said = torch.tensor([row["gap_before"] for row in result.rows]).double()
    assert torch.equal(said, gaps_of(before, repair + remain))
    assert gaps_of(model, repair).min() >= 1
