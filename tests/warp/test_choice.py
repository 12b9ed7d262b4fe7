"""Ranking the layers, and repairing in the best."""

import pytest
import torch

import imkern
from imkern.tools.warp import repair as repair_module
from imkern.tools.warp.solve import ranking
from tests.judging import CPU, error
from tests.support import clone, command, save, tiny_classifier, write_rows
from tests.warp.cases import INNER, TOKENIZER, assert_holds, changed, gaps_of, logits_of, problem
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
    scores = [
        {"layer": layer, "shortfall": 0, "drift": 1, "default": False} for layer in (dead, INNER)
    ]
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


@pytest.mark.parametrize("twentieth", [None, 0, 2], ids=["none", "a row to repair", "a remain row"])
def test_auto_needs_twenty_rows_with_tokens_of_their_own(twentieth):
    model = tiny_classifier()
    repair, remain = problem(model, 2, 19)
    if twentieth is not None:
        remain.append({"text": (repair + remain)[twentieth]["text"].upper()})
    with pytest.raises(imkern.ImkernError, match="twenty or more"):
        imkern.repair(model, TOKENIZER, repair, remain, layer="auto")


def test_auto_ends_with_the_default_though_it_did_not_hold_the_sample(monkeypatch):
    model = tiny_classifier()
    model.bert.encoder.layer[1].output.dense.weight.data.zero_()
    scores = [
        {"layer": INNER, "shortfall": 0, "drift": 1, "default": False},
        {"layer": "bert.pooler.dense", "shortfall": 0.5, "drift": 1, "default": True},
    ]
    monkeypatch.setattr(repair_module, "rank_layers", lambda *_: scores)
    rows = problem(model, 2, 4)
    result = imkern.repair(model, TOKENIZER, *rows, layer="auto", preprocess="never")
    assert result.success
    assert "bert.pooler.dense is the default, and was" in " ".join(str(result).split())


@pytest.mark.parametrize("short", ["variants", "guarded rows"])
def test_layers_are_compared_on_whichever_rows_lack_their_margins(short, monkeypatch):
    model, samples, predicted = tiny_classifier(), [], ranking._predicted
    repair, remain = problem(model, 1, 60)
    assert imkern.repair(model, TOKENIZER, repair, remain, max_cost=100).success
    given = {"repair": repair, "cover": "typos"}
    if short == "guarded rows":
        model.classifier.bias.data[repair[0]["label"]] -= 0.1
        given = {}
    monkeypatch.setattr(ranking, "_predicted", lambda own: samples.append(own) or predicted(own))
    assert imkern.repair(model, TOKENIZER, **given, layer="auto", max_cost=100).success
    targets = samples[0].targets
    lacking = (targets.margins - samples[0].gaps.amin(1))[targets.repair]
    assert (lacking.min() > 0, targets.margins[targets.repair].max()) == (True, 1)


def test_auto_makes_a_guarded_row_of_unknown_tokens_hold_again():
    model, emoji = tiny_classifier(), {"text": "👍"}
    emoji["label"] = int(logits_of(model, [emoji]).argmax())
    repair, remain = problem(model, 1, 40)
    assert imkern.repair(model, TOKENIZER, repair, [*remain, emoji], max_cost=100).success
    model.classifier.bias.data[emoji["label"]] -= float(gaps_of(model, [emoji])) + 0.01
    assert imkern.repair(model, TOKENIZER, layer="auto", max_cost=100).success
    assert gaps_of(model, [emoji]) > 0


def test_auto_refuses_a_row_of_unknown_tokens_before_it_ranks(monkeypatch):
    monkeypatch.setattr(repair_module, "rank_layers", lambda *_: pytest.fail("it ranked"))
    with pytest.raises(imkern.ImkernError, match="cannot read repair, row 1"):
        imkern.repair(tiny_classifier(), TOKENIZER, [{"text": "👍", "label": 0}], layer="auto")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_auto_in_a_16_bit_model(dtype):
    model = tiny_classifier(dtype=dtype)
    rows, before = problem(model, 3, 80), clone(model)
    result = imkern.repair(model, TOKENIZER, *rows, layer="auto", max_cost=100)
    assert (result.success, len(result.report["layer_choice"]["tried"])) == (True, 4)
    assert_holds(model, before, *rows)


def test_with_no_row_short_there_is_nothing_to_compare(tmp_path, capsys):
    model = tiny_classifier()
    model.classifier.weight.data *= 10
    rows = problem(model, 0, 30)[1]
    sure = [rows.pop(int(gaps_of(model, rows).argmax()))]
    report = imkern.repair(model, TOKENIZER, sure, rows, layer="auto").report
    assert (report["options"]["layer"], report["layer_choice"]) == ("bert.pooler.dense", None)
    assert any("The default was taken" in notice for notice in report["notices"])
    words = "repair", save(model, tmp_path / "m"), "--rank-layers"
    words += "--margin", float(gaps_of(model, sure)) - 0.01, "--repair"
    words += write_rows(tmp_path / "a", sure), "--remain", write_rows(tmp_path / "b", rows)
    status, _, said = command(capsys, *words)
    assert (status, "cannot be compared" in said) == (1, True)
    assert "predicted drift" in command(capsys, *words, "--cover", "typos")[1]


def test_auto_passes_over_a_default_that_cannot_be_edited():
    model = tiny_classifier()
    model.bert.pooler.dense.weight = model.bert.encoder.layer[0].attention.output.dense.weight
    assert imkern.repair(model, TOKENIZER, *problem(model, 2, 24), layer="auto").success


def test_a_layer_is_named_by_a_string():
    model = tiny_classifier()
    for layer in 3, model.classifier:
        with pytest.raises(imkern.ImkernError, match="must be a Linear's dotted name, or 'auto'"):
            imkern.repair(model, TOKENIZER, *problem(model), layer=layer)
