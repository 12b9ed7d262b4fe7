"""A row that a partial repair leaves out gives its place back to the rows with the same tokens."""

import pytest
import torch

import imkern
from imkern.tools.warp import outcome
from imkern.tools.warp.certify.verify import verify
from tests.support import tiny_classifier
from tests.warp.cases import TOKENIZER, gaps_of, impossible, problem


def statuses(result, text):
    return {row["role"]: row["status"] for row in result.rows if row["text"] == text}


@pytest.mark.parametrize("role", ["inherited", "remain"])
def test_a_label_that_cannot_be_had_overrides_nothing(role, tmp_path):
    model, (first, *repair), remain = impossible()
    city = remain[0] | {"text": "a city"}
    if role == "inherited":
        earlier = imkern.repair(
            model,
            TOKENIZER,
            [first, city],
            remain[1:],
            cover="synonyms",
            synonyms=[["city", "film"]],
            holdout=False,
        )
        assert earlier.success
    else:
        remain.append(city)
    result = imkern.repair(model, TOKENIZER, repair, remain, allow_partial=True, holdout=False)
    assert result.report["status"] == "partial"
    assert statuses(result, "a city") == {"repair": "unmet", role: "holds"}
    assert "a river" in result.rows[2]["opposed_by"][0]
    assert "overridden" not in str(result)
    result.save(tmp_path)
    assert verify(tmp_path)["problems"] == []
    (guard,) = (row for row in result.patch._certificate["rows"] if row["text"] == "a city")
    assert guard["label_id"] == city["label"]
    if role == "inherited":
        assert [cover["variants"] for cover in guard["covers"]] == [1]
        assert gaps_of(model, [city, city | {"text": "a film"}]).min() >= guard["margin"] == 1


def test_a_larger_margin_that_costs_too_much_leaves_the_old_one(monkeypatch):
    model = tiny_classifier()
    (guarded, new), remain = problem(model, 2, 10)
    assert imkern.repair(model, TOKENIZER, [guarded], remain, holdout=False).success
    verdicts = iter([["all"]])
    monkeypatch.setattr(outcome, "too_costly", lambda *_: next(verdicts, []))
    monkeypatch.setattr(outcome, "costliest", lambda *_: torch.tensor([0, 1]))
    holdout = problem(model, 0, 5, seed=5)[1]
    result = imkern.repair(
        model, TOKENIZER, [guarded, new], margin=2, allow_partial=True, holdout=holdout
    )
    assert result.report["status"] == "partial"
    assert statuses(result, guarded["text"]) == {"repair": "unmet", "inherited": "holds"}
    assert [name[:13] for name in result.report["cost"]["left_out"]] == ["repair, row 1"]
    certified = {row["text"]: row["margin"] for row in result.patch._certificate["rows"]}
    assert (certified[guarded["text"]], certified[new["text"]]) == (1, 2)
    assert (gaps_of(model, [guarded, new]) >= torch.tensor([1, 2])).all()
