"""A repair keeps what the model knows, and is refused if it costs too much."""

import json
from pathlib import Path

import pytest
import torch

import imkern
from imkern.runtime.predict.decisions import gaps
from imkern.tools.warp import outcome
from imkern.tools.warp import problem as problem_module
from imkern.tools.warp.certify.cost import too_costly
from imkern.tools.warp.certify.verify import verify
from imkern.tools.warp.groups import KEPT_SHARE
from imkern.tools.warp.linearise.boundary_texts import blended_texts
from imkern.tools.warp.solve import sequential_qp
from tests.commands.cases import HONEST, messages, spam_filter, with_flag
from tests.support import clone, command, save, sentences, tiny_classifier, write_rows
from tests.warp.cases import INNER, TOKENIZER, changed, gaps_of, impossible, logits_of, problem

ROWS = [row | {"label": int(row["label"] == "spam")} for row in messages(160, 3)]
REMAIN, HOLDOUT = ROWS[:40], ROWS[40:]


def spread():
    """A model whose gaps are far above 0.3, and rows that it gets wrong by little."""
    model = tiny_classifier(hidden=64, layers=1)
    model.classifier.weight.data *= 12
    rows = problem(model, 0, 60)[1]
    order = gaps_of(model, rows).argsort().tolist()
    return (
        model,
        [rows[i] | {"label": 1 - rows[i]["label"]} for i in order[:4]],
        [rows[i] for i in order[20:]],
    )


def anchored():
    """A model that gives both labels, two rows to repair, remain rows and unseen rows."""
    model = spread()[0]
    model.classifier.bias.data[1] -= logits_of(model, problem(model, 0, 19, 7)[1]).diff().mean()
    wrong, right = problem(model, 2, 50, 7)
    return model, wrong, right[:30], right[30:]


def costly_if(monkeypatch, condition):
    """Judges a repair's cost by its problem, and not by its side effects."""

    def measured(own, *others, real=outcome.side_effects):
        return real(own, *others) | {"costly": bool(condition(own))}

    monkeypatch.setattr(outcome, "side_effects", measured)
    monkeypatch.setattr(outcome, "too_costly", lambda effects, *_: ["all"] * effects["costly"])


def test_remain_rows_keep_their_share_of_the_first_gaps_unless_a_margin_is_given():
    model, wrong, remain = spread()
    first, bare = gaps_of(model, remain), clone(model)
    for rows in wrong[:2], wrong[2:]:
        result = imkern.repair(model, TOKENIZER, rows, remain, holdout=False, margin=8)
        assert (result.success, result.report["relaxed"]) == (True, False)
        imkern.repair(bare, TOKENIZER, rows, remain, holdout=False, margin=8, remain_margin=0.3)
    assert (gaps_of(model, remain) / first).min() >= KEPT_SHARE
    assert (gaps_of(bare, remain) / first).min() < 0.9 * KEPT_SHARE
    assert max(row["margin"] for row in result.rows if row["role"] == "remain") == 0.3


def test_blended_texts_keep_their_gaps_too_and_are_not_certified(monkeypatch):
    def noted(texts, labels):
        made = blended_texts(texts, labels)
        pairs = zip(made, labels, strict=True)
        others.extend({"text": text[0], "label": y} for text, y in pairs if text not in texts)
        return made

    model, others, shares = spread()[0], [], []
    model.classifier.bias.data[1] -= logits_of(model, problem(model, 0, 19, 7)[1]).diff().mean()
    wrong, remain = problem(model, 2, 19, 7)
    for made_up in noted, lambda *_: []:
        monkeypatch.setattr(problem_module, "blended_texts", made_up)
        result = imkern.repair(own := clone(model), TOKENIZER, wrong, remain, margin=4)
        assert (result.success, len(result.rows)) == (True, 21)
        first = gaps_of(model, others)
        shares.append((gaps_of(own, others) / first)[first > 0.5].min())
    assert (shares[0] >= 0.95, shares[1] < 0.9) == (True, True)


def test_no_anchor_contradicts_a_row_or_comes_from_a_wrong_one(monkeypatch, capsys):
    def made_up(texts, labels):
        sources.extend(text for (text,) in texts)
        return [(wrong[0]["text"].upper(),)] * len(texts)

    model, sources = spread()[0], []
    model.classifier.bias.data[1] -= logits_of(model, problem(model, 0, 19, 7)[1]).diff().mean()
    wrong, remain = problem(model, 4, 15, 7)
    monkeypatch.setattr(problem_module, "blended_texts", made_up)
    assert imkern.repair(model, TOKENIZER, wrong[:1], wrong[1:] + remain).success
    assert sorted(sources) == sorted(row["text"] for row in remain)
    assert "stalled" not in capsys.readouterr().err


def test_anchors_give_way_to_a_row_to_repair_and_are_not_counted_as_rows(monkeypatch, capsys):
    model, repair, (river, *remain) = impossible()
    model.classifier.bias.data[river["label"]] += 1
    remain = [row | {"label": river["label"]} for row in remain[:2]]
    monkeypatch.setattr(problem_module, "blended_texts", lambda *_: [(river["text"],)])
    result = imkern.repair(model, TOKENIZER, repair[-1:], remain)
    assert (result.success, result.report["relaxed"]) == (True, False)
    assert capsys.readouterr().err == "The solve has stalled. It tries again without anchors.\n"


@pytest.mark.parametrize("holdout", [True, None])
@pytest.mark.parametrize("allow_partial", [False, True])
def test_what_costs_too_much_only_with_anchors_is_repaired_without(
    holdout, allow_partial, monkeypatch, capsys
):
    model, wrong, remain, unseen = anchored()
    options = {"holdout": holdout and unseen, "allow_partial": allow_partial, "max_cost": 100}
    imkern.repair(usual := clone(model), TOKENIZER, wrong, remain, **options)
    with monkeypatch.context() as patch:
        patch.setattr(problem_module, "blended_texts", lambda *_: [])
        imkern.repair(bare := clone(model), TOKENIZER, wrong, remain, **options)
    costly_if(monkeypatch, lambda own: len(own.anchors.rows))
    assert imkern.repair(model, TOKENIZER, wrong, remain, **options).success
    assert (changed(model, bare), changed(model, usual)) == ([], ["bert.pooler.dense.weight"])
    assert "costs too much. It tries again without anchors." in capsys.readouterr().err


def test_a_partial_repair_keeps_its_anchors_if_it_is_partial_without_them_too(monkeypatch):
    model, wrong, remain, unseen = anchored()
    costly_if(monkeypatch, lambda own: (gaps(own.edit.logits(rows), labels) > 0).all())
    rows, labels = torch.arange(2), torch.tensor([row["label"] for row in wrong])
    options = {"holdout": unseen, "allow_partial": True, "max_cost": 100}
    result = imkern.repair(own := clone(model), TOKENIZER, wrong, remain, **options)
    monkeypatch.setattr("imkern.tools.warp.repair.solve", outcome._within_cost)
    imkern.repair(model, TOKENIZER, wrong, remain, **options)
    assert (result.report["status"], changed(own, model)) == ("partial", [])


def test_a_blended_text_takes_a_few_words_from_another_labels_same_part():
    texts = [("a " * 50, "b " * 50), ("c d", "")] * 20
    firsts, seconds = zip(*blended_texts(texts, [0, 1] * 20)[::2], strict=True)
    words = " ".join(firsts).split()
    assert (set(words), set(" ".join(seconds).split())) == ({"a", "c", "d"}, {"b"})
    assert 0.6 < words.count("a") / 1000 < 0.9
    assert blended_texts(texts, [0] * 40) == []


def test_that_share_is_relaxed_as_far_as_the_solve_needs(monkeypatch, capsys):
    def run(loop, progress, solve=sequential_qp.SequentialQP.run):
        if (
            loop._targets.margins[4 : 4 + len(first)] < 0.6 * first
        ).all():  # any more, and it stalls
            solve(loop, progress)

    model, wrong, remain = spread()
    first = gaps_of(model, remain)
    monkeypatch.setattr(sequential_qp.SequentialQP, "run", run)
    result = imkern.repair(model, TOKENIZER, wrong, remain, holdout=False, margin=14)
    kept = gaps_of(model, remain) / first
    assert (result.success, KEPT_SHARE / 2 <= kept.min() < KEPT_SHARE) == (True, True)
    assert f"relaxed for {int((kept < KEPT_SHARE).sum())} row" in str(result).splitlines()[2]
    assert "tries again with smaller gaps" in capsys.readouterr().err


def test_a_costly_repair_is_refused_and_names_the_mislabelled_row(tmp_path, capsys):
    model = spam_filter()
    sound, mislabelled = ROWS[1], ROWS[12] | {"label": 0}
    model.classifier.bias.data[1] += float(gaps_of(model, [sound])) - 0.9
    rows, folder = [sound, mislabelled], save(model, tmp_path / "m")
    files = [write_rows(tmp_path / f"{n}.jsonl", own) for n, own in enumerate((rows, HOLDOUT))]
    words = "repair", folder, "--repair", files[0], "--holdout", files[1], "--layer", "classifier"
    status, printed, said = command(capsys, *words, "--out", out := tmp_path / "out")
    assert (status, "costs too much" in said, [*tmp_path.glob("out*")]) == (1, True, [])
    lines = printed.splitlines()
    assert "in the holdout, before and after: spam, 0 -> 30 of 30; ham, 0 -> " in lines[1]
    assert "over the limit of 1 point for: ham; spam" in lines[2]
    assert f"check their labels: {files[0]}, line 2" in lines[3]
    assert command(capsys, *words, "--max-cost", "100", "--out", tmp_path / "forced")[0] == 0

    status, printed, _ = command(capsys, *words, "--allow-partial", "--json", "--out", out)
    report = json.loads(printed)
    assert (status, [row["status"] for row in report["rows"]]) == (3, ["holds", "unmet"])
    assert (report["side_effects"]["broken"], verify(out)["problems"]) == (0, [])


def test_the_estimate_judges_rows_that_an_earlier_repair_guards_too():
    model = spam_filter()
    honest = [row for row in ROWS if not row["label"]]
    assert imkern.repair(model, TOKENIZER, honest[:1], honest[1:]).success
    second = imkern.repair(model, TOKENIZER, honest[1:2], honest[2:])
    assert (second.report["side_effects"]["rows"], second.report["cost"]["limit"]) == (23, 1)
    unlabelled = [{"text": row["text"]} for row in honest[2:]]
    assert imkern.repair(model, TOKENIZER, honest[:1], unlabelled).report["cost"]["limit"] == 3


@pytest.mark.parametrize(
    ("lost", "by_default", "over"),
    [
        ((10, 0), True, []),
        ((11, -1), True, []),
        ((11, -1), False, ["large"]),
        ((13, -3), True, []),
        ((14, -4), True, ["large"]),
        ((11, 0), True, ["all"]),
        ((0, 2), True, []),
        ((0, 1), False, ["small"]),
        ((-9, 3), True, ["small"]),
        ((10, 2), True, ["all"]),
    ],
)
def test_each_class_is_judged_and_so_is_the_whole(lost, by_default, over):
    def scores(label, rows, count):
        after = 0.9 - count / rows
        accuracies = {"accuracy_before": 0.9, "accuracy_after": after}
        return {"label": label, "rows": rows, "flips": {"before": abs(count)}} | accuracies

    classes = [*map(scores, ("large", "small"), (1000, 10), lost)]
    assert too_costly(scores("", 1010, sum(lost)) | {"classes": classes}, 1, by_default) == over


@pytest.mark.parametrize("layer", [None, INNER])
def test_the_history_keeps_each_cost_and_the_report_compares_with_the_first(
    layer, tmp_path, capsys
):
    model = tiny_classifier()
    wrong, right = problem(model, 10, 30, seed=5)
    options = {"holdout": wrong + right, "max_cost": 100}
    imkern.repair(model, TOKENIZER, *problem(model), layer=layer, **options)
    between = int((gaps_of(model, wrong + right) <= 0).sum())
    second = imkern.repair(model, TOKENIZER, problem(model, 2, 0, seed=1)[0], **options)
    after, effects = int((gaps_of(model, wrong + right) <= 0).sum()), second.report["side_effects"]
    assert effects["accuracy_first"] == 0.75 != effects["accuracy_before"]
    assert "from the model before any repair" in str(second).splitlines()[3]
    second.save(tmp_path / "out")
    listed = command(capsys, "revert", tmp_path / "out", "--list")[1].splitlines()
    assert f"10 -> {between} of 40" in listed[1]
    assert f"{between} -> {after} of 40" in listed[2]
    assert "text" not in Path(tmp_path, "out", "history.json").read_text()


def test_a_row_of_unknown_tokens_is_refused():
    rows = [{"text": "a good film 👍", "label": 0}, {"text": "a⭐good⭐film", "label": 0}]
    with pytest.raises(imkern.ImkernError, match=r"cannot read repair, row 2 .*imkern harden"):
        imkern.repair(tiny_classifier(), TOKENIZER, rows)


@pytest.mark.parametrize("layer", [None, "bert.encoder.layer.0.output.dense"])
@pytest.mark.parametrize("labels", [2, 3])
def test_a_filter_is_repaired_through_its_windows_and_threshold(labels, layer, tmp_path):
    names = dict(enumerate(("ham", "spam", "other")[:labels]))
    model = with_flag(tiny_classifier(labels=labels, id2label=names, hidden=64, layers=1), 2.75)
    texts = [" ".join(sentences(count, seed)) for seed, count in enumerate((5, 6, 1, 4, 5))]
    wanted = ["spam", "spam", "spam", "ham", "ham"]
    rows = [{"text": text, "label": label} for text, label in zip(texts, wanted, strict=True)]
    result = imkern.repair(model, TOKENIZER, rows, [{"text": " ".join(HONEST)}], layer=layer)
    assert result.success, str(result)
    result.save(tmp_path / "out")
    logits = torch.tensor(imkern.load(tmp_path / "out").logits(texts))
    served = gaps(logits - 2.75 * torch.eye(labels)[1], torch.tensor([1, 1, 1, 0, 0]))
    assert served.tolist() == pytest.approx([r["gap_after"] for r in result.rows[:5]], abs=1e-4)
    assert (served.min() >= 1, verify(tmp_path / "out")["problems"]) == (True, [])


def test_a_large_solve_that_will_stall_says_so_and_is_not_solved_twice(monkeypatch, capsys):
    def said():
        model, repair, remain = impossible()
        before, more = clone(model), problem(model, 0, 30, seed=2)[1]
        result = imkern.repair(
            model, TOKENIZER, repair, remain + more, remain_margin=0.3, preprocess="never"
        )
        assert (result.report["status"], changed(model, before)) == ("failed", [])
        return capsys.readouterr().err

    assert "likely to stall" not in said()
    for module, name in (sequential_qp, "_MANY"), (sequential_qp, "_LARGE"), (outcome, "_MANY"):
        monkeypatch.setattr(module, name, 0)
    assert said().count("likely to stall") == 1
