"""A later repair keeps the rows of an earlier one, or says that it cannot."""

import pickle

import pytest
import torch
from transformers import AutoModelForSequenceClassification as Auto

import imkern
from tests.support import clone, tiny_classifier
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


def test_changed_weights_get_a_notice_and_a_reverted_patch_none(first):
    _, repaired, result, _ = first
    assert "not guarded" not in str(again(result.patch.revert(clone(repaired))))
    assert "their dtype have changed" in str(again(clone(repaired, torch.float64)))
