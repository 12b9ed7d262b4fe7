"""`imkern.repair`: its guarantees, its account of them, and what it refuses."""

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.engine.frozen import Engine
from imkern.tools.warp import options
from imkern.tools.warp.certify import check
from imkern.tools.warp.certify.radius import spectral_bound
from imkern.tools.warp.linearise import inner_edit
from imkern.tools.warp.solve import qp, sequential_qp
from imkern.tools.warp.structure import trace
from tests.support import clone, tiny_classifier
from tests.warp.cases import (
    INNER,
    TOKENIZER,
    assert_holds,
    changed,
    classifier_of,
    gaps_of,
    head_logits,
    impossible,
    logits_of,
    problem,
)


def repaired(model, repair, remain, **options):
    before = clone(model)
    result = imkern.repair(model, TOKENIZER, repair, remain, **{"holdout": False} | options)
    assert result.success, str(result)
    assert_holds(model, before, repair, remain)
    return result, before


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("bert", "bert.pooler.dense"),
        ("roberta", "classifier.dense"),
        ("distilbert", "pre_classifier"),
        ("electra", "classifier.dense"),
        ("deberta-v2", "pooler.dense"),
        ("gpt2", "transformer.h.1.mlp.c_proj"),
        ("qwen2", "model.layers.1.mlp.down_proj"),
    ],
)
def test_the_default_layer_of_each_family(family, layer):
    model = classifier_of(family)
    result, before = repaired(model, *problem(model, 3, 12))
    assert changed(model, before) == [f"{layer}.weight"]
    assert all(row["radius_after"] > 0 for row in result.rows)


def test_a_head_with_a_norm_in_it_has_no_radius():
    model = tiny_classifier("modernbert")
    result, _ = repaired(model, *problem(model, 2, 4))
    assert {row["radius_after"] for row in result.rows} == {None}
    assert "no certified radius" in str(result)


@pytest.mark.parametrize(
    "options",
    [
        {"layer": INNER},
        {"layer": "bert.encoder.layer.0.attention.self.value"},
        {"layer": "classifier"},
        {"metric": "plain"},
        {"rank": 8, "metric": "plain"},
        {"rank": 16, "layer": INNER},
        {"preprocess": "always"},
    ],
    ids=str,
)
def test_three_labels_on_pairs(options):
    model = tiny_classifier(labels=3)
    result, before = repaired(model, *problem(model, 3, 10, pairs=True), **options)
    assert changed(result.patch.revert(model), before) == []


def test_each_back_end(backend):
    model = tiny_classifier(layers=1).to(backend.device)
    repaired(model, *problem(model, 2, 3), backend=backend.name)


def test_a_low_rank_change_lies_in_the_top_singular_vectors():
    model = tiny_classifier(dtype=torch.float64)
    _, before = repaired(model, *problem(model, 2, 6), rank=2, preprocess="never")
    old, new = (one.bert.pooler.dense.weight for one in (before, model))
    assert (torch.linalg.svd(old).U[:, 2:].T @ (new - old)).abs().max() < 1e-12


def test_200_repairs_over_77_labels():
    model = tiny_classifier(labels=77, hidden=128, layers=1)
    result, _ = repaired(model, *problem(model, 200, 100))
    assert result.report["descent_steps"] > 0


@pytest.mark.parametrize("options", [{}, {"rank": 32}], ids=str)
def test_many_rows_in_bf16_start_by_descent(options, monkeypatch):
    monkeypatch.setattr(sequential_qp, "_MANY", 4)
    model = tiny_classifier(hidden=64, layers=1, dtype=torch.bfloat16)
    result, _ = repaired(model, *problem(model, 12, 12), **options)
    assert result.report["descent_steps"] > 0


def test_rows_far_from_their_margins_run_again_only_if_the_frozen_encoder_is_off(monkeypatch):
    monkeypatch.setattr(check, "_NEAREST", 4)
    model = tiny_classifier(layers=1)
    rows = problem(model, 2, 30)
    assert 4 <= repaired(clone(model), *rows)[0].report["rerun"] < 32
    call = Engine.__call__
    monkeypatch.setattr(Engine, "__call__", lambda *args: (0.9 * call(*args)[0],))
    result = imkern.repair(model, TOKENIZER, *rows, holdout=False)
    assert result.report["rerun"] == 32
    reached = [row["gap_after"] for row in result.rows]
    assert reached == pytest.approx(gaps_of(model, [*rows[0], *rows[1]]).tolist(), abs=1e-5)


@pytest.mark.parametrize("layer", [None, INNER])
@pytest.mark.parametrize("inner_loop", ["polyak", "anderson"])
def test_an_im_model(layer, inner_loop):
    model = imkern.apply(tiny_classifier(hidden=64, inner=128), IMConfig(solver=inner_loop))
    repaired(model, *problem(model, 3, 10), layer=layer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer", [None, INNER])
def test_margins_hold_in_the_models_own_dtype(dtype, layer):
    model = tiny_classifier(dtype=dtype)
    result, _ = repaired(model, *problem(model, 3, 10), layer=layer)
    assert f"torch.{result.report['dtype']}" == str(dtype)


def test_the_callers_modes_do_not_matter_and_are_kept():
    model = tiny_classifier(dropout=0.3)
    rows, other = problem(model), clone(model)
    repaired(other, *rows)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert imkern.repair(model.train(), TOKENIZER, *rows, holdout=False).success
    assert changed(model, other) == []
    assert model.training
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("layer", [None, "bert.encoder.layer.0.output.dense"])
def test_a_model_that_was_made_in_inference_mode(layer):
    other = tiny_classifier()
    with torch.inference_mode():
        model = clone(other)
    rows, before = problem(other), clone(other)
    results = [imkern.repair(own, TOKENIZER, *rows, layer=layer) for own in (model, other)]
    assert (results[0].success, changed(model, other)) == (True, [])
    results[0].patch.revert(model)
    assert changed(model, before) == []


def test_a_row_that_is_longer_than_the_whole_sample_still_gives_a_metric(monkeypatch):
    monkeypatch.setattr(inner_edit, "_SAMPLE_TOKENS", 3)
    models = [tiny_classifier()]
    rows, models = problem(models[0]), [*models, clone(models[0])]
    for model, metric in zip(models, ("whitened", "plain"), strict=True):
        assert imkern.repair(model, TOKENIZER, *rows, layer=INNER, metric=metric).success
    assert changed(*models) == [f"{INNER}.weight"]


def test_without_the_cache_of_lower_layers(monkeypatch):
    monkeypatch.setattr(inner_edit, "MAX_CACHE_BYTES", 0)
    model = tiny_classifier()
    repaired(model, *problem(model), layer=INNER)


def test_remain_rows_that_are_wrong_or_unlabelled():
    model = tiny_classifier()
    repair, remain = problem(model)
    remain[0]["label"] ^= 1
    given = [remain[0], *({"text": row["text"]} for row in remain[1:])]
    before = clone(model)
    result = imkern.repair(model, TOKENIZER, repair, given, holdout=False)
    assert_holds(model, before, repair, remain)
    assert [row["label_id"] for row in result.rows[4:]] == [row["label"] for row in remain]
    assert "must only not get worse" in str(result)
    assert remain[0]["text"] in str(result)


def test_rows_that_hold_already_change_nothing():
    model = tiny_classifier()
    _, remain = problem(model)
    result = imkern.repair(model, TOKENIZER, remain[:1], remain, margin=0, holdout=False)
    assert (result.success, result.report["rounds"]) == (True, 0)


def test_duplicates_and_overrides_are_found_on_tokens():
    model = tiny_classifier()
    repair, remain = problem(model)
    twin = {"text": f"  {repair[0]['text'].upper()}", "label": repair[0]["label"]}
    rival = twin | {"label": 1 - twin["label"]}
    result = imkern.repair(model, TOKENIZER, [*repair, twin], [rival, *remain], holdout=False)
    assert result.success
    assert [row["where"] for row in result.rows if row["status"] != "holds"] == ["remain, row 1"]
    assert "is overridden by repair, row 1" in str(result)
    assert "were merged: 1" in str(result)


def test_truncation_is_counted_and_can_make_a_conflict():
    model = tiny_classifier()
    rows = [{"text": "a film " * 9 + end, "label": i} for i, end in enumerate(["good", "bad"])]
    with pytest.raises(ValueError, match=r"repair, row 1 .* and repair, row 2"):
        imkern.repair(model, TOKENIZER, rows, max_length=8)
    assert "truncated to 8 tokens: 1" in str(
        imkern.repair(model, TOKENIZER, rows[:1], max_length=8)
    )


def test_a_stall_names_the_rows_and_changes_nothing():
    model, repair, remain = impossible()
    before = clone(model)
    result = imkern.repair(model, TOKENIZER, repair, remain)
    assert (result.success, result.patch, changed(model, before)) == (False, None, [])
    assert result.rows[3]["status"] == "unmet"
    assert "a river" in result.rows[3]["opposed_by"][0]
    assert "repair, row 4 ('a city')" in str(result)


def test_a_partial_repair_certifies_the_rest():
    model, repair, remain = impossible()
    before = clone(model)
    result = imkern.repair(model, TOKENIZER, repair, remain, allow_partial=True)
    assert (result.success, result.report["status"]) == (False, "partial")
    assert [row["text"] for row in result.rows if row["status"] == "unmet"] == ["a city"]
    assert_holds(model, before, repair[:3], remain)


def test_a_solver_that_says_solved_is_not_believed(monkeypatch):
    monkeypatch.setattr(qp, "solve_box", lambda gram, shortfall, cap, start: 1e-9 * cap)
    model = tiny_classifier()
    assert not imkern.repair(model, TOKENIZER, *problem(model), preprocess="never").success


def test_preprocessing_frees_a_dead_layer_and_is_in_the_patch():
    model = tiny_classifier(hidden=96)
    model.classifier.weight.data *= 0.02  # no change of the pooler can then reach the margin
    before, (repair, remain) = clone(model), problem(model, 2, 4)
    assert not imkern.repair(model, TOKENIZER, repair, remain, preprocess="never").success
    result, _ = repaired(model, repair, remain)
    assert result.report["preprocessing"]["after"] > 2 * result.report["preprocessing"]["before"]
    assert "classifier.weight" in changed(model, before)
    assert changed(result.patch.apply(before), model) == []


def test_side_effects_are_against_the_model_before_on_unseen_rows():
    model = tiny_classifier()
    (repair, remain), unseen = problem(model), problem(model, 10, 30, seed=5)
    unseen = [*unseen[0], *unseen[1]]
    result, before = repaired(model, repair, remain, holdout=[*unseen, *repair], max_cost=100)
    effects, right = (
        result.report["side_effects"],
        [gaps_of(m, unseen) > 0 for m in (before, model)],
    )
    assert (effects["rows"], effects["left_out"], effects["accuracy_before"]) == (40, 4, 0.75)
    assert effects["accuracy_after"] == right[1].double().mean()
    flipped = [row["text"] for row, a, b in zip(unseen, *right, strict=True) if a != b]
    assert [row["text"][0] for row in effects["flipped"]] == flipped != []
    sure = float(gaps_of(model, unseen).sigmoid().mean())
    assert effects["confidence_after"] == pytest.approx(sure, abs=1e-5)


def test_the_estimate_leaves_every_remain_row_guaranteed():
    model = tiny_classifier()
    result, _ = repaired(model, *problem(model, 4, 40), holdout=None)
    effects = result.report["side_effects"]
    assert (effects["source"], effects["rows"], effects["accuracy_before"]) == ("remain", 8, 1)


@pytest.mark.parametrize("family", ["bert", "distilbert", "electra"])
def test_a_search_inside_each_ball_flips_no_label(family):
    """Projected gradient descent on the gap, which does flip labels in a much larger ball."""
    model = tiny_classifier(family, 3, torch.float64)
    repair, remain = problem(model, 3, 10)
    result, _ = repaired(model, repair, remain)
    classifier = LiveClassifier(model, TOKENIZER)
    head, inputs = trace(classifier, classifier.encoder.tokens([("a film",)])[0]).head, []
    with model.get_submodule(head.entry).register_forward_pre_hook(lambda _, x: inputs.append(*x)):
        logits_of(model, [*repair, *remain])
    labels = torch.tensor([[row["label_id"]] for row in result.rows])

    def least_gaps(radius):
        delta = torch.zeros_like(centre := torch.cat(inputs))
        for _ in range(60):
            logits = head_logits(model, head, centre + delta.requires_grad_())
            gaps = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -1e9).amax(1)
            (slope,) = torch.autograd.grad(gaps.sum(), delta)
            delta = delta.detach() - 0.1 * radius * slope / slope.norm(dim=1, keepdim=True)
            delta *= (radius / delta.norm(dim=1, keepdim=True)).clamp(max=1)
        return gaps

    radius = torch.tensor([[row["radius_after"]] for row in result.rows])
    assert radius.min() > 0
    assert least_gaps(radius).min() > 0
    assert least_gaps(10 * radius).min() < 0
    assert [row["radius_before"] for row in result.rows[:3]] == [0, 0, 0]


def test_the_spectral_bound_is_an_upper_one():
    weight = torch.randn(40, 24).double()
    assert 1 <= spectral_bound(weight) / torch.linalg.matrix_norm(weight, 2) < 1 + 1e-6


ROW = {"text": "a film", "label": 0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"repair": []}, "repair holds no text"),
        ({"repair": [{"text": "a"}]}, "repair, row 1 has no label"),
        ({"repair": [ROW | {"label": "good"}]}, "row 1 has the label 'good'"),
        ({"remain": [ROW, ROW | {"label": 7}]}, "remain, row 2 has the label '7'"),
        ({"holdout": [{"text": ""}]}, "holdout, row 1"),
        ({"repair": [ROW] * (options.MAX_REPAIR_ROWS + 1)}, "past the limit"),
        ({"layer": "bert.pooler"}, "nearest are bert.pooler.dense"),
        ({"margin": float("nan")}, "margin=nan"),
        ({"remain_margin": -1}, "remain_margin=-1"),
        ({"rank": 0}, "rank=0"),
        ({"metric": "fisher"}, "metric='fisher'"),
        ({"max_length": 999}, "range of 5 to 160"),
        ({"label_map": {"a": "b"}}, "neither is among"),
        ({"backend": "gpu"}, "backend='gpu'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(arguments, message):
    model = tiny_classifier()
    before = clone(model)
    with pytest.raises(ValueError, match=message):
        imkern.repair(model, TOKENIZER, **{"repair": [ROW]} | arguments)
    assert changed(model, before) == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: tiny_classifier(labels=1), "as for regression, is taken as a reranker"),
        (lambda: tiny_classifier(problem_type="regression"), "regression head"),
        (lambda: tiny_classifier().bert, "not a BertModel"),
    ],
)
def test_other_heads_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        imkern.repair(model(), TOKENIZER, [ROW])


def test_ctrl_c_in_the_solve_leaves_the_model_as_it_was(monkeypatch):
    solve, calls = qp.solve, []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return solve(*args)

    monkeypatch.setattr(qp, "solve", interrupted)
    model = imkern.apply(tiny_classifier(), IMConfig(solver="polyak", steps=1))
    before, rows = clone(model), problem(model)
    with pytest.raises(KeyboardInterrupt):
        imkern.repair(model, TOKENIZER, *rows, layer=INNER)
    assert changed(model, before) == []
    assert torch.equal(logits_of(model, rows[0]), logits_of(before, rows[0]))
