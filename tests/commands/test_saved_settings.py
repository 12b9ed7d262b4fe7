"""What the commands do with a folder's settings, and what they never write over."""

import json
import math
import os

import openpyxl
import pytest
import torch

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.solvers.config import TRAITS
from tests.judging import run_python
from tests.support import command, save, sentences, tiny_classifier, write_rows
from tests.warp.cases import TOKENIZER, logits_of

ROWS = [{"text": text, "label": i % 2} for i, text in enumerate(sentences(20))]


def predicted(capsys, model, folder, rows=ROWS):
    words = save(model, folder / "model"), write_rows(folder / "rows.jsonl", rows), "--json"
    status, printed, said = command(capsys, "predict", *words)
    return said if status else json.loads(printed)["predictions"]


def test_a_two_class_threshold_decides(tmp_path, capsys):
    chances = logits_of(model := tiny_classifier(), ROWS).softmax(1)[:, 1]
    middle = float(chances.sort().values[9:11].mean())
    for thresholds in {"LABEL_1": middle}, {"LABEL_0": 1 - middle, "LABEL_1": middle}:
        model.config.thresholds = thresholds
        found = predicted(capsys, model, tmp_path)
        assert [one["label"] == "LABEL_1" for one in found] == (chances > middle).tolist()
        sure = chances.where(chances > middle, 1 - chances).tolist()
        assert [one["confidence"] for one in found] == pytest.approx(sure, abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "thresholds", "message"),
    [
        (3, {"LABEL_1": 0.9}, "two labels"),
        (2, {"LABEL_0": 0.9, "LABEL_1": 0.9}, "or neither"),
        (2, {"spam": 0.9}, "must map"),
        (2, 0.9, "must map"),
    ],
)
def test_thresholds_that_cannot_be_used_are_refused(labels, thresholds, message, tmp_path, capsys):
    (model := tiny_classifier(labels=labels)).config.thresholds = thresholds
    assert message in predicted(capsys, model, tmp_path)


def test_a_model_reads_its_own_length_and_a_cut_row_is_marked(tmp_path, capsys):
    model = tiny_classifier(max_position_embeddings=3000, layers=1)
    assert LiveClassifier(model, TOKENIZER).max_length == 3000
    rows = [{"text": "city " * words} for words in (2998, 2999)]
    assert [one["truncated"] for one in predicted(capsys, model, tmp_path, rows)] == [False, True]


def test_predict_prints_under_an_ascii_locale(tmp_path):
    words = (
        save(tiny_classifier(), tmp_path / "m"),
        write_rows(tmp_path / "a.jsonl", [{"text": "Zoë"}]),
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Zoë" in run_python("-m", "imkern", "predict", *words, **ascii_only)


@pytest.mark.parametrize(
    "words",
    [
        "predict m a.jsonl --out m/config.json",
        "predict m a.jsonl --out m/new.jsonl",
        "predict m a.jsonl --out m.evidence/certificate.json",
        "predict m a.jsonl --out link.jsonl",
        "eval m a.jsonl --predictions m/model.safetensors",
        "eval m book.xlsx:Test --predictions book.xlsx",
        "eval m texts --predictions texts/0/a.txt",
        "diagnose m --plot m.evidence/gaps.png",
    ],
)
def test_no_output_replaces_an_input(words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tiny_classifier(layers=1), "m"), write_rows(tmp_path / "a.jsonl", ROWS)
    os.link("a.jsonl", "link.jsonl")
    (book := openpyxl.Workbook()).active.title = "Test"
    book.save("book.xlsx")
    for path in tmp_path / "texts/0/a.txt", tmp_path / "m.evidence/certificate.json":
        path.parent.mkdir(parents=True)
        path.write_text("a film")
    (tmp_path / "m.evidence/gaps.png").touch()
    status, _, said = command(capsys, *words.split())
    assert (status, "is an input" in said or "folder of the model" in said) == (1, True)


def test_a_repair_measures_gaps_from_the_threshold(tmp_path, capsys):
    (model := tiny_classifier()).config.thresholds = {"LABEL_1": 0.95}
    imkern.repair(model, TOKENIZER, ROWS[:4]).save(tmp_path)
    above = logits_of(model, ROWS[:4]).diff()[:, 0] - math.log(0.95 / 0.05)
    assert (above * torch.tensor([-1, 1, -1, 1])).min() >= 1
    assert command(capsys, "verify", tmp_path)[0] == 0


@pytest.mark.parametrize(("labels", "kept"), [([0, 1], True), (["x", "y"], False)])
def test_training_keeps_thresholds_only_with_their_head(labels, kept, tmp_path, capsys):
    (model := tiny_classifier(layers=1)).config.thresholds = {"LABEL_1": 0.95}
    rows = write_rows(tmp_path / "a.jsonl", [row | {"label": labels[row["label"]]} for row in ROWS])
    command(capsys, "train", save(model, tmp_path / "m"), rows, "--out", tmp_path / "out")
    assert ("thresholds" in json.loads((tmp_path / "out/config.json").read_text())) == kept


def test_a_run_resumes_with_the_defaults_that_it_began_with(tmp_path, capsys, monkeypatch):
    base = save(tiny_classifier("modernbert", max_position_embeddings=3000), tmp_path / "m")
    words = "train", base, write_rows(tmp_path / "a.jsonl", ROWS), "--json", "--out"

    def begun(out, *more):
        run = json.loads(command(capsys, *words, tmp_path / out, *more)[1])["runs"][0]["run"]
        return run["connection"]["layers"], run["max_length"]

    with monkeypatch.context() as earlier:
        earlier.setitem(TRAITS, "anderson", TRAITS["anderson"]._replace(needs_norm=False))
        assert begun("old", "--max-length", 2048) == ([0], 2048)
    assert (begun("old"), begun("new")) == (([0], 2048), ([1], 3000))
