"""A later repair keeps the rows of an earlier one, or says that it cannot."""

import pickle
import shutil

import pytest
import torch
from transformers import AutoModelForSequenceClassification as Auto

import imkern
from imkern.runtime.storage.evidence import evidence_of
from tests.support import clone, command, tiny_classifier, write_rows
from tests.warp.cases import TOKENIZER, gaps_of, problem


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A model, its repaired copy, the result and its folder."""
    torch.manual_seed(0)
    base, folder = tiny_classifier(), tmp_path_factory.mktemp("first")
    result = imkern.repair(repaired := clone(base), TOKENIZER, *problem(base), holdout=False)
    result.save(folder)
    return base, repaired, result, folder


def again(model, **options):
    return imkern.repair(model, TOKENIZER, problem(model, 2, 0, seed=1)[0], **options)


def inherited(result):
    return [row for row in result.rows if row["role"] == "inherited"]


def test_an_inherited_row_keeps_what_it_has_gained():
    """A wrong remain row comes right with its neighbour, which a second repair turns back."""
    model = tiny_classifier(dtype=torch.float64)
    (wrong,), _ = problem(model, 1, 0)
    near = wrong | {"text": f"{wrong['text']} a"}
    model.classifier.bias.data[wrong["label"]] -= 0.1 + gaps_of(model, [near]).item()
    first = imkern.repair(model, TOKENIZER, [wrong], [near])
    assert first.rows[1]["margin"] == pytest.approx(-0.1)
    reached, back = gaps_of(model, [near]).item(), wrong | {"label": 1 - wrong["label"]}
    assert reached > 0.1

    for remain_margin, margin in (9, reached), (0.1, 0.1):
        second = imkern.repair(
            other := clone(model), TOKENIZER, [back], remain_margin=remain_margin
        )
        assert second.success
        assert second.rows[-1]["text"] == wrong["text"]
        assert second.rows[-2]["margin"] == pytest.approx(margin)
        assert gaps_of(other, [near]) >= margin
    third = imkern.repair(other, TOKENIZER, [back], margin=1.5, remain_margin=0)
    assert sorted(row["margin"] for row in inherited(third)) == [0.1, 1]


@pytest.mark.parametrize("way", ["folder", "file", "object", "copy", "compiled"])
def test_the_rows_come_with_the_patch(first, way):
    base, repaired, result, folder = first
    model = {
        "folder": lambda: imkern.Patch.load(folder).apply(clone(base)),
        "file": lambda: imkern.Patch.load(folder / "patch.safetensors").apply(clone(base)),
        "object": lambda: result.patch.apply(clone(base)),
        "copy": lambda: clone(repaired),
        "compiled": lambda: (
            result.patch.apply(torch.compile(clone(base), backend="eager"))._orig_mod
        ),
    }[way]()
    second = again(model)
    assert {row["text"] for row in inherited(second)} == {row["text"] for row in result.rows}
    rows = [{"text": row["text"], "label": row["label_id"]} for row in result.rows]
    assert (gaps_of(model, rows) >= torch.tensor([row["margin"] for row in result.rows])).all()


@pytest.mark.parametrize("way", ["alone", "damaged", "folder", "pickle"])
def test_a_patch_without_its_certificate_is_repaired_only_when_told(first, way, tmp_path):
    base, repaired, result, _ = first
    result.patch.save(tmp_path / "patch.safetensors")
    if way == "damaged":
        (tmp_path / "certificate.json").write_text("{")
    model = imkern.Patch.load(tmp_path).apply(clone(base))
    if way == "folder":
        model.save_pretrained(tmp_path)
        model = Auto.from_pretrained(tmp_path)
    if way == "pickle":
        dumped = pickle.dumps(repaired)
        assert result.rows[0]["text"].encode() not in dumped
        model = pickle.loads(dumped)
    with pytest.raises(ValueError, match="drop_guards=True"):
        again(model)
    second = again(model, drop_guards=True)
    assert (inherited(second), "without a readable certificate" in str(second)) == ([], True)


def test_a_reverted_patch_leaves_nothing_to_guard(first):
    _, repaired, result, folder = first
    loaded = imkern.Patch.load(folder).revert(Auto.from_pretrained(folder))
    for model in result.patch.revert(clone(repaired)), loaded:
        second = again(model)
        assert (inherited(second), "guarded" in str(second)) == ([], False)


def nudged(model, result):
    """As training might, this makes a repaired row wrong again."""
    row = result.rows[0]
    model.classifier.bias.data[row["label_id"]] -= row["gap_after"] + 0.1
    return model


@pytest.mark.parametrize("source", ["object", "folder"])
@pytest.mark.parametrize("change", ["weights", "dtype"])
def test_the_rows_are_repaired_again_in_a_model_that_has_changed(first, source, change):
    _, repaired, result, folder = first
    model = clone(repaired) if source == "object" else Auto.from_pretrained(folder)
    model = nudged(model, result) if change == "weights" else model.double()
    assert inherited(again(clone(model), drop_guards=True)) == []
    second = again(model, max_cost=100)
    assert (second.success, len(inherited(second))) == (True, len(result.rows))
    rows = [{"text": row["text"], "label": row["label_id"]} for row in result.rows]
    assert (gaps_of(model, rows) >= torch.tensor([row["margin"] for row in result.rows])).all()


def test_a_model_with_other_labels_since_is_repaired_only_when_told(first):
    model = nudged(clone(first[1]), first[2])
    model.config.id2label = {0: "ham", 1: "spam"}
    with pytest.raises(ValueError, match=r"labels are not the certificate's.*--drop-guards"):
        again(model)
    assert again(model, drop_guards=True).success


def test_reverting_in_memory_guards_the_repair_before(first, tmp_path):
    again(clone(first[1])).save(folder := tmp_path / "second")
    model = imkern.Patch.load(folder).revert(Auto.from_pretrained(folder))
    assert len(inherited(again(model))) == len(first[2].rows)


@pytest.mark.parametrize("with_evidence", [True, False])
def test_revert_loses_no_earlier_guarantee_unless_told(first, with_evidence, tmp_path, capsys):
    """The weights that lie under the second repair never had a certificate."""
    again(clone(first[1], torch.float64)).save(folder := tmp_path / "second")
    if not with_evidence:
        shutil.rmtree(evidence_of(folder))
    words = "revert", folder, "--out", (out := tmp_path / "out")
    status, _, said = command(capsys, *words)
    assert (status, "--drop-guards" in said, out.exists()) == (1, True, False)
    status, _, said = command(capsys, *words, "--drop-guards")
    assert (status, "none of the earlier repairs' guarantees" in said) == (0, True)


def test_train_ends_the_guarantees_only_when_told(first, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a", "label": n} for n in (0, 1)])
    words = "train", first[3], rows, "--stock", "--epochs", "1", "--out", (out := tmp_path / "out")
    status, _, said = command(capsys, *words)
    assert (status, "--drop-guards" in said, out.exists()) == (1, True, False)
    assert command(capsys, *words, "--drop-guards")[0] == 0
    assert not (out / "certificate.json").exists()
