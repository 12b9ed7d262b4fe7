"""Margins and radii leave room for rounding, and `verify` gives them no more."""

import json

import pytest
import torch

import imkern
from imkern.runtime.storage.evidence import evidence_of
from imkern.tools.warp.certify.verify import verify
from imkern.tools.warp.solve.sequential_qp import SequentialQP
from tests.support import clone, tiny_classifier
from tests.warp.cases import INNER, TOKENIZER, changed, gaps_of, impossible, problem


def assert_cushioned(result):
    for row in result.rows:
        assert row["status"] != "holds" or (
            row["gap_after"] - result.report["cushion"] >= row["margin"]
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_within_the_cushion_of_its_margin_is_lifted(dtype):
    model = tiny_classifier(dtype=dtype)
    rows = problem(model, 0, 1)[1]
    margin = gaps_of(model, rows).item() - 1e-4
    result = imkern.repair(model, TOKENIZER, rows, margin=margin)
    assert result.success
    assert gaps_of(model, rows) >= margin + result.report["cushion"] >= margin + 1e-3


def test_a_solve_that_ends_within_the_cushion_has_failed(monkeypatch):
    monkeypatch.setattr(SequentialQP, "run", lambda *_: None)
    monkeypatch.setattr(SequentialQP, "unmet", torch.tensor([False]))
    model = tiny_classifier()
    rows = problem(model, 0, 1)[1]
    result = imkern.repair(model, TOKENIZER, rows, margin=gaps_of(model, rows).item() - 1e-4)
    assert (result.success, result.rows[0]["status"]) == (False, "unmet")
    assert "with a cushion of 0.001" in str(result)


@pytest.mark.parametrize("layer", [None, INNER])
def test_a_partial_repair_whose_other_rows_need_no_change(layer, tmp_path):
    model, repair, remain = impossible()
    before, (done, *weak) = clone(model), remain[1:]
    margins = {"margin": gaps_of(model, [done]).item() / 2, "remain_margin": 9}
    rows = [repair[-1], done], [remain[0], *weak]
    options = {"layer": layer, "allow_partial": True, "preprocess": "never"}
    result = imkern.repair(model, TOKENIZER, *rows, **margins, **options)
    assert (result.report["status"], changed(model, before)) == ("partial", [])
    assert [row["text"] for row in result.rows if row["status"] != "holds"] == ["a city"]
    assert_cushioned(result)
    result.save(tmp_path)
    assert verify(tmp_path, "cpu")["problems"] == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_radius_that_is_a_little_too_large_fails_in_bf16(version, tmp_path):
    model = tiny_classifier(dtype=torch.bfloat16)
    result = imkern.repair(model, TOKENIZER, *problem(model, 3, 10), holdout=False)
    assert_cushioned(result)
    result.save(tmp_path)
    certificate = json.loads((path := evidence_of(tmp_path) / "certificate.json").read_text())
    w, c = model.bert.pooler.dense.weight.double(), model.classifier.weight.double()
    slope = (torch.linalg.matrix_norm(w, 2) * (c[0] - c[1]).norm()).item()
    public = tmp_path / "certificate.json"
    public.write_text(json.dumps(json.loads(public.read_text()) | {"format": 3}))
    for row in certificate["rows"]:
        assert row["radius"] == pytest.approx(max(row["gap"] - certificate["cushion"], 0) / slope)
        if version == 1:
            row["radius"] *= row["gap"] / (row["gap"] - certificate["cushion"])
    path.write_text(json.dumps(certificate | {"format": version}))
    assert verify(tmp_path, "cpu")["problems"] == []

    for row in certificate["rows"]:
        row["radius"] *= 1.01
    path.write_text(json.dumps(certificate | {"format": version}))
    problems = verify(tmp_path, "cpu")["problems"]
    assert sum("has the radius" in problem for problem in problems) == 13
