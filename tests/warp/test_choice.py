"""Ranking the layers, and repairing in the best."""

import pytest
import torch

import imkern
from imkern.tools.warp import repair as repair_module
from imkern.tools.warp.solve import ranking
from tests.judging import CPU, error
from tests.support import clone, tiny_classifier
from tests.warp.cases import INNER, TOKENIZER, assert_holds, changed, problem
from tests.warp.test_jacobians import random_factors


def test_the_predicted_drift_is_that_of_leaving_each_row_out():
    factors, dense = random_factors(CPU, [2] * 12)
    needed, gram = torch.zeros(12).double(), dense.flatten(1) @ dense.flatten(1).T
    needed[:3] = torch.tensor([1, 2, 0.5])
    ridge = ranking._RIDGE * gram.diagonal()[3:].sum() / 12 * (needed == 0)
    moves = []
    for row in range(3, 12):
        rest = torch.arange(12) != row
        alpha = torch.linalg.solve((gram + ridge.diag())[rest][:, rest], needed[rest])
        moves.append(gram[row, rest] @ alpha)
    drift = ranking._linear_step(factors, needed)[2]
    assert error(drift, torch.stack(moves).square().mean().sqrt()) < 1e-3


def test_auto_takes_the_tried_layer_that_holds_with_the_least_drift():
    model = tiny_classifier()
    (repair, remain), before = problem(model, 2, 30), clone(model)
    result = imkern.repair(model, TOKENIZER, repair, remain, layer="auto", max_cost=100)
    choice, layer = result.report["layer_choice"], result.report["options"]["layer"]
    drifts = {own["layer"]: own["drift"] for own in choice["tried"] if own["shortfall"] <= 0.05}
    assert (result.success, layer) == (True, min(drifts, key=drifts.get))
    assert "bert.pooler.dense" in [own["layer"] for own in choice["tried"]]
    assert changed(model, before) == [f"{layer}.weight"]
    assert_holds(model, before, repair, remain)
    assert f"{layer} held the rows, and moved" in " ".join(str(result).split())


def test_auto_goes_on_when_its_first_choice_stalls_on_all_rows(monkeypatch):
    model = tiny_classifier()
    dead = "bert.encoder.layer.0.intermediate.dense"
    model.bert.encoder.layer[0].output.dense.weight.data.zero_()
    scores = [{"layer": layer, "shortfall": 0, "drift": 1} for layer in (dead, INNER)]
    monkeypatch.setattr(repair_module, "rank_layers", lambda *_: scores)
    result = imkern.repair(
        model, TOKENIZER, *problem(model, 2, 4), layer="auto", preprocess="never"
    )
    assert (result.success, result.report["options"]["layer"]) == (True, INNER)
    assert f"{dead} stalled" in " ".join(str(result).split())


def test_a_layer_that_moves_no_gap_is_ranked_last():
    model = tiny_classifier(layers=1)
    model.bert.encoder.layer[0].output.dense.weight.data.zero_()
    classifier = repair_module.LiveClassifier(model, TOKENIZER)
    options = repair_module.Options()
    given = repair_module.read_requirements(classifier, *problem(model, 20, 30), options)
    scores = ranking.rank_layers(classifier, given, options)
    assert (INNER.replace("1", "0"), 0) in [
        (own["layer"], own["sensitivity"]) for own in scores[-2:]
    ]


def test_auto_needs_rows_to_judge_by():
    model = tiny_classifier()
    with pytest.raises(imkern.ImkernError, match="twenty or more"):
        imkern.repair(model, TOKENIZER, *problem(model, 2, 19), layer="auto")
