"""`imkern eval` and `imkern predict`."""

import csv
import io
import json
import tracemalloc

import pytest
import torch
from scipy import stats

from imkern.models.classifier import Classifier
from imkern.statistics import mcnemar, wilson
from imkern.tasks.evaluation.attack import MAX_CHANGES, Attack, read_synonyms
from tests.support import clone, command, save, sentences, tiny_classifier, write_rows
from tests.tasks.cases import reviews, write_csv
from tests.warp.cases import TOKENIZER, logits_of

NAMES = ["negative", "positive"]


@pytest.fixture
def model():
    """It gives each label to half of the reviews."""
    model = tiny_classifier(id2label=dict(enumerate(NAMES)), layers=1)
    model.classifier.bias.data[0] += logits_of(model, reviews(40)).diff().quantile(0.5)
    return model


def guesses(model, rows):
    return [model.config.id2label[int(i)] for i in logits_of(model, rows).argmax(1)]


def groups(capsys, *words):
    record = json.loads(command(capsys, "eval", *words, "--json")[1])
    return {(group["task"], group["kind"]): group for group in record["groups"]}


def test_models_are_compared_by_their_labels_names(model, tmp_path, capsys):
    mirrored, other, rows = clone(model), clone(model), reviews(39, seed=1)
    mirrored.config.id2label = {0: "POSITIVE", 1: "NEGATIVE"}
    for weight in mirrored.classifier.parameters():
        weight.data = weight.data.flip(0)
    other.classifier.bias.data[0] += 99
    folders = [save(one, tmp_path / str(i)) for i, one in enumerate((model, mirrored, other))]
    found = groups(capsys, *folders, write_csv(tmp_path / "a.csv", rows), "--attack", "0")
    right = [row["label"] == guess for row, guess in zip(rows, guesses(model, rows), strict=True)]
    clean = found["data", "clean"]
    assert clean["accuracy"] == [sum(right) / 39, sum(right) / 39, 20 / 39]
    assert clean["majority"] == 20 / 39
    assert clean["paired"][0] == {"models": [0, 1], "only_right": [0, 0], "p": 1}
    assert clean["paired"][1]["only_right"] == [sum(right[1::2]), 20 - sum(right[::2])]


def test_advglue_is_scored_by_kind_beside_its_originals(model, tmp_path, capsys):
    texts = sentences(6)
    rows = [
        {"sentence": texts[i], "original_sentence": texts[i + 3], "label": 1, "method": method}
        for i, method in enumerate(["T3", "T3", "SCPN"])
    ]
    (path := tmp_path / "dev_ann.json").write_text(json.dumps({"sst2": rows, "rte": []}))
    found = groups(capsys, folder := save(model, tmp_path / "model"), path)
    right = [guess == "positive" for guess in guesses(model, [{"text": text} for text in texts])]
    expected = {"adversarial": right[:3], "T3": right[:2], "SCPN": right[2:3], "clean": right[3:]}
    for kind, marks in expected.items():
        assert found["sst2", kind]["accuracy"] == [sum(marks) / len(marks)]
    assert "a worse classifier can score higher" in command(capsys, "eval", folder, path)[1]


def test_the_attack_changes_few_words_and_reports_real_predictions(model):
    rows = reviews(40)
    labels = logits_of(model, rows).argmax(1).tolist()
    attack = Attack(Classifier(model, TOKENIZER), read_synonyms())
    found = attack([(row["text"],) for row in rows], labels)
    assert [guess for _, guess in found["none"]] == labels
    for kind in "synonyms", "typos":
        texts, claimed = zip(*found[kind], strict=True)
        assert [*claimed] == logits_of(model, [{"text": t} for (t,) in texts]).argmax(1).tolist()
        assert [*claimed] != labels
        for row, (text,) in zip(rows, texts, strict=True):
            pairs = zip(row["text"].split(), text.split(), strict=True)
            assert sum(a != b for a, b in pairs) <= MAX_CHANGES


@pytest.mark.parametrize(("a", "b"), [(0, 9), (3, 12), (20, 20)])
def test_statistics_agree_with_scipy(a, b):
    test = stats.binomtest(a, a + b)
    assert mcnemar(a, b) == pytest.approx(test.pvalue)
    assert wilson(a, a + b) == pytest.approx(test.proportion_ci(method="wilson"), abs=1e-6)


def test_an_unknown_label_is_found_before_anything_is_written(model, tmp_path, capsys):
    data = write_csv(tmp_path / "a.csv", [*reviews(3), {"text": "a", "label": "so-so"}])
    out = tmp_path / "predictions.jsonl"
    status, _, said = command(
        capsys, "eval", save(model, tmp_path / "m"), data, "--predictions", out
    )
    assert (status, "line 5 has the label 'so-so'" in said, out.exists()) == (1, True, False)


def test_predict_keeps_the_order_of_a_file_or_standard_input(model, tmp_path, capsys, monkeypatch):
    rows, folder = reviews(9), save(model, tmp_path / "model")
    printed = command(capsys, "predict", folder, write_csv(tmp_path / "a.csv", rows), "--json")[1]
    assert [one["label"] for one in json.loads(printed)["predictions"]] == guesses(model, rows)
    typed = "\n".join(row["text"] for row in rows).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    assert command(capsys, "predict", folder, "--json")[1] == printed


def test_predicted_text_stays_text(model, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "=1+1"}, {"text": "a\x1b[2J\nb"}])
    words = "predict", save(model, tmp_path / "model"), data
    assert command(capsys, *words)[1].splitlines()[2].endswith("a\\x1b[2J\\nb")
    command(capsys, *words, "--out", out := tmp_path / "out.csv")
    assert next(csv.DictReader(out.read_text().splitlines()))["text"] == "'=1+1"
    assert "is an input" in command(capsys, *words, "--out", data)[2]


@pytest.mark.parametrize("words", ["eval --attack 0 --predictions", "predict --out"])
def test_memory_is_flat_at_ten_times_the_rows(model, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("imkern.tasks.evaluation.scoring.windows.__defaults__", (64,))
    torch.use_deterministic_algorithms(False)
    name, *options = words.split()
    folder, peaks = save(model, tmp_path / "model"), []
    for count in 10, 400, 4000:  # the first run imports
        data = write_csv(tmp_path / "a.csv", reviews(count))
        tracemalloc.start()
        assert command(capsys, name, folder, data, *options, tmp_path / "out.jsonl")[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len((tmp_path / "out.jsonl").read_text().splitlines()) == count
    assert peaks[2] - peaks[1] < 3600 * 100  # a Row alone takes over 300 bytes
