"""`imkern export`."""

import json
import math
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from transformers import AutoTokenizer

import imkern
from imkern import IMConfig
from imkern.on_transformers.spelling import spelling_of, with_spelling
from imkern.runtime.predict.flag import Flag
from imkern.runtime.text.lexicon import Lexicon
from imkern.tools.export import export
from tests.judging import MODEL, SLOW, assert_as_accurate
from tests.support import batch_of, clone, command, save, sentences, tiny_classifier, tiny_model
from tests.test_docs import save_embedder
from tests.warp.cases import TOKENIZER, problem


def exported(capsys, source, out, *more):
    status, printed, messages = command(capsys, "export", source, "--out", out, "--json", *more)
    assert status == 0, messages
    assert json.loads(printed) == json.loads((out / "export.json").read_text())
    return json.loads(printed)


def run(out, batch):
    session = onnxruntime.InferenceSession(out / "model.onnx")
    given = {"token_type_ids": 0 * batch["input_ids"]} | batch
    feed = {one.name: given[one.name].numpy() for one in session.get_inputs()}
    return torch.from_numpy(session.run(None, feed)[0])


def test_layers_share_one_loop_and_the_certificate_is_checked_in_it(tmp_path, capsys):
    model = tiny_classifier(labels=30, layers=3)
    imkern.apply(model, IMConfig(solver="polyak", layers=[0, 1], steps=3, lr=0.1))
    spelt = with_spelling(TOKENIZER, Lexicon(["zebra"]))  # which no variant rests on
    imkern.repair(model, spelt, *problem(model, 1, 2), cover="typos").save(tmp_path / "fixed")
    words = "export", tmp_path / "fixed", "--out", (out := tmp_path / "out")
    assert "add --no-spelling" in command(capsys, *words)[2]
    (tmp_path / "fixed.evidence").rename(tmp_path / "moved")
    assert "give --evidence" in command(capsys, *words, "--no-spelling")[2]
    found = exported(capsys, words[1], out, "--no-spelling", "--evidence", tmp_path / "moved")
    assert (found["certificate"]["rows"], found["certificate"]["variants"] > 50) == (3, True)
    assert [note.split()[:2] for note in found["not_carried"]] == [
        ["spelling.", "The"],
        ["the", "certificate"],
    ]
    assert not spelling_of(AutoTokenizer.from_pretrained(out))
    graph = onnx.load(out / "model.onnx")
    assert Counter(node.op_type for node in graph.graph.node)["Connection0"] == 2
    assert sum(node.op_type == "Loop" for one in graph.functions for node in one.node) == 1
    batch = batch_of(9, 1, 5, 7, 6)
    batch["attention_mask"][0, 3] = 0
    truth = clone(model, torch.float64)(**batch)
    assert_as_accurate({"logits": run(out, batch)}, model(**batch), truth, MODEL)
    torch.testing.assert_close(run(out, one := batch_of(1)), model(**one).logits)


@pytest.mark.skipif(not SLOW, reason="tracing takes long: set IMKERN_SLOW=1")
@pytest.mark.parametrize(
    ("family", "solver"),
    [("deberta-v2", "polyak"), ("mpnet", "anderson"), ("nomic_bert", "anderson")],
)
def test_connections_with_relative_or_rotary_positions(family, solver, tmp_path, capsys):
    model = imkern.apply(tiny_classifier(family, 30, layers=1), IMConfig(solver=solver, steps=2))
    exported(capsys, save(model, tmp_path / "model"), out := tmp_path / "out")
    batch = batch_of(19, 1, 5)
    truth = clone(model, torch.float64)(**batch)
    assert_as_accurate({"logits": run(out, batch)}, model(**batch), truth, MODEL)


def test_an_embedder_with_andersons_history_and_local_attention(tmp_path, capsys):
    config = IMConfig(layers=[1], solver="anderson", steps=8, tol=1e-3)
    model = imkern.apply(tiny_model("modernbert", dtype=torch.float32), config)
    found = exported(capsys, save(model, tmp_path / "model"), out := tmp_path / "out")
    assert (found["output"], found["not_carried"]) == ("sentence_embedding", [])

    def mean(model):
        real = batch["attention_mask"][..., None]
        return {"mean": (model(**batch)[0] * real).sum(1) / real.sum(1)}

    batch = batch_of(19, 1, 5, 7, 6)
    truth = mean(clone(model, torch.float64))
    assert_as_accurate({"mean": run(out, batch)}, mean(model), truth, MODEL)


@pytest.mark.parametrize("fault", ["outputs", "certificate"])
def test_a_graph_that_disagrees_leaves_nothing(fault, tmp_path, capsys, monkeypatch):
    model = tiny_classifier(layers=1)
    imkern.repair(model, TOKENIZER, *problem(model)).save(tmp_path / "fixed")

    class Wrong:
        def __init__(self, path, model, thresholds):
            self.config, self.device = model.config, model.device

        def __call__(self, **batch):
            (output := model(**batch)).logits.mul_(0.9)
            return output

    monkeypatch.setattr(export, "write_graph", lambda *given: None)
    monkeypatch.setattr(export, "_Session", Wrong)
    monkeypatch.setattr(export, "AGREEMENT", 1 if fault == "certificate" else export.AGREEMENT)
    status, _, message = command(capsys, "export", tmp_path / "fixed", "--out", tmp_path / "out")
    said = "in onnxruntime, below" if fault == "certificate" else "differ from imkern's by 1.0e-01"
    assert (status, said in message) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fixed", "fixed.evidence"]


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_thresholds_are_in_the_graph_and_not_in_the_config(problem_type, tmp_path, capsys):
    model = tiny_classifier(labels=2, layers=1)
    model.config.update({"problem_type": problem_type, "thresholds": {"LABEL_1": 0.9}})
    found = exported(capsys, save(model, tmp_path / "model"), out := tmp_path / "out")
    assert found["subtracted"] == pytest.approx([0, math.log(9)])
    assert found["activation"] == ("sigmoid" if problem_type else "softmax")
    expected = model(**(batch := batch_of(4, 2))).logits - torch.tensor([0, math.log(9)])
    torch.testing.assert_close(run(out, batch), expected.float())
    assert "thresholds" not in json.loads((out / "config.json").read_text())


def test_a_filter_is_exported_only_on_request_and_judged_without_windows(tmp_path, capsys):
    model, flag = tiny_classifier(labels=2, layers=1), Flag("LABEL_1", 6, (5.0,) * 4)
    model.config.update({"thresholds": {"LABEL_1": 0.01}, "imkern_flag": flag.record()})
    long = [{"text": " ".join(sentences(6)), "label": 0}]  # which only the correction lets pass
    imkern.repair(model, TOKENIZER, long, []).save(tmp_path / "fixed")
    words = "export", tmp_path / "fixed", "--out", (out := tmp_path / "out")
    assert "add --no-windows" in command(capsys, *words)[2]
    assert "in onnxruntime, below" in command(capsys, *words, "--no-windows")[2]
    found = exported(capsys, words[1], out, "--no-windows", "--no-verify")
    assert found["not_carried"][0].startswith("windows.")
    assert "imkern_flag" not in json.loads((out / "config.json").read_text())


def test_an_embedders_prompt_is_refused_and_its_lower_case_is_carried(tmp_path, capsys):
    def change(name, **settings):
        saved = json.loads(file.read_text()) if (file := model / name).exists() else {}
        file.write_text(json.dumps(saved | settings))

    save_embedder(model := tmp_path / "model")
    change("tokenizer_config.json", do_lower_case=False)
    change("sentence_bert_config.json", do_lower_case=True)
    words, prompts = ("export", model, "--out", (out := tmp_path / "out")), {"query": "the "}
    for default, pooled in ("query", True), (None, False):
        change("config_sentence_transformers.json", prompts=prompts, default_prompt_name=default)
        change("1_Pooling/config.json", include_prompt=pooled)
        assert "add --no-prompt" in command(capsys, *words)[2]
    assert exported(capsys, model, out, "--no-prompt")["prompts"] == prompts
    text = sentences(1)[0]
    given, written = map(AutoTokenizer.from_pretrained, (model, out))
    assert written(text.upper()) == given(text) != given(text.upper())
