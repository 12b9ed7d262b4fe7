"""The commands that only infer, on a frozen encoder."""

import json

import pytest
import torch

import imkern
from imkern.runtime.engine.frozen import Engine
from tests.support import command, save, sentences, tiny_classifier, tiny_tokenizer, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:imkern has no .* instructions")


@pytest.fixture
def rows(tmp_path):
    return write_rows(
        tmp_path / "rows.jsonl", [{"text": text, "label": 0} for text in sentences(9)]
    )


def test_predict_takes_a_precision(capsys, tmp_path, rows):
    model = imkern.apply(tiny_classifier(), imkern.IMConfig.recipe())
    folder, batch = (
        save(model, tmp_path / "model"),
        tiny_tokenizer()(sentences(9), padding=True, return_tensors="pt"),
    )
    expected = model(**batch).logits.softmax(1).amax(1)

    def difference(*options):
        found = json.loads(
            command(capsys, "predict", folder, rows, "--json", "--device=cpu", *options)[1]
        )
        return (
            (torch.tensor([one["confidence"] for one in found["predictions"]]) - expected)
            .abs()
            .max()
        )

    assert difference() < 1e-5 < difference("--precision=bf16") < 0.05
    assert 1e-5 < difference("--precision=int8") < 0.05


def test_eval_and_repair_run_frozen(capsys, tmp_path, rows, monkeypatch):
    calls, call = [], Engine.__call__
    monkeypatch.setattr(Engine, "__call__", lambda *args: calls.append(1) or call(*args))
    folder = save(tiny_classifier(), tmp_path / "model")
    inner = ("--layer", "bert.encoder.layer.1.output.dense")
    for words in (
        ("eval", folder, rows, "--attack=0", "--precision=bf16"),
        ("repair", folder, "--repair", rows, "--out", tmp_path / "head"),
        ("repair", folder, "--repair", rows, "--out", tmp_path / "inner", *inner),
    ):
        calls.clear()
        assert command(capsys, *words)[0] == 0
        assert calls


def test_a_family_that_is_not_fused_runs_with_a_warning_in_its_own_precision(
    capsys, tmp_path, rows
):
    folder = save(tiny_classifier("megatron-bert"), tmp_path / "model")
    with pytest.warns(RuntimeWarning, match="so transformers does"):
        assert command(capsys, "predict", folder, rows)[0] == 0
    status, _, message = command(capsys, "predict", folder, rows, "--precision=int8")
    assert (status, "Leave out --precision" in message) == (1, True)
