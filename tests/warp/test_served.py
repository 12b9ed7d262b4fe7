"""A certificate holds in the model that answers, or the command refuses to answer."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from transformers import AutoTokenizer

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.spelling import with_spelling
from imkern.runtime.certificates.stored import published
from imkern.runtime.predict.decisions import gaps
from imkern.runtime.predict.runner import PlanRunner
from imkern.runtime.storage.evidence import evidence_of
from imkern.runtime.text.lexicon import Lexicon
from tests.support import WORDS, command, sentences, tiny_classifier, tiny_tokenizer, write_rows
from tests.warp.cases import TOKENIZER, logits_of, problem

LENGTH = 6


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    """Rows that are repaired as they read when cut on the left, to four words."""
    torch.manual_seed(0)
    root, model, tokenizer = tmp_path_factory.mktemp("served"), tiny_classifier(), tiny_tokenizer()
    tokenizer.truncation_side = "left"
    texts = [f"{text} {other}" for text, other in zip(sentences(8), sentences(8, 1), strict=True)]
    read = logits_of(model, [{"text": " ".join(text.split()[-4:])} for text in texts]).argmax(1)
    rows = [{"text": text, "label": 1 - int(y)} for text, y in zip(texts, read, strict=True)]
    imkern.repair(model, tokenizer, rows, max_length=LENGTH).save(root / "fixed")
    write_rows(root / "rows.jsonl", rows)
    return root, [f"LABEL_{row['label']}" for row in rows]


@pytest.fixture
def labels(once, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(once[0], tmp_path / "copy"))
    return once[1]


def edit(name, **changes):
    with open(f"fixed/{name}") as file:
        fields = json.load(file)
    with open(f"fixed/{name}", "w") as file:
        json.dump(fields | changes, file)


def test_every_road_cuts_texts_as_they_were_certified(labels, capsys):
    found = json.loads(command(capsys, "predict", "fixed", "rows.jsonl", "--json")[1])
    assert [(one["label"], one["truncated"]) for one in found["predictions"]] == [
        (label, True) for label in labels
    ]
    scored = command(capsys, "eval", "fixed", "rows.jsonl", "--attack", "0", "--json")[1]
    assert json.loads(scored)["groups"][0]["accuracy"] == [1]
    text, kept = "a good film . the city", TOKENIZER.encode("film . the city")
    assert AutoTokenizer.from_pretrained("fixed").encode(text, truncation=True) == kept
    assert tokenizers.Tokenizer.from_file("fixed/tokenizer.json").encode(text).ids == kept


def respell():
    spelt = with_spelling(AutoTokenizer.from_pretrained("fixed"), Lexicon(WORDS))
    spelt.save_pretrained("fixed")


CHANGES = {
    "The tokenizer is not": lambda: edit("tokenizer_config.json", do_lower_case=False),
    "cut on the right": lambda: edit("tokenizer_config.json", truncation_side="right"),
    "The spelling": respell,
    "The thresholds are": lambda: edit("config.json", thresholds={"LABEL_1": 0.9}),
    "labels are not": lambda: edit("config.json", id2label={0: "LABEL_1", 1: "LABEL_0"}),
    "layer_norm_eps=0.1": lambda: edit("config.json", layer_norm_eps=0.1),
    "in bfloat16": lambda: edit("config.json", dtype="bfloat16"),
}


@pytest.mark.parametrize("evidence", [True, False], ids=["evidence", "alone"])
@pytest.mark.parametrize("message", CHANGES)
def test_a_change_of_what_decides_an_answer_is_refused(labels, message, evidence, capsys):
    if not evidence:
        shutil.rmtree("fixed.evidence")
    CHANGES[message]()
    exporting = "export", "fixed", "--out", "onnx", "--no-spelling"
    predicting = "predict", "fixed", "rows.jsonl"
    for words in ("verify", "fixed"), ("serve", "fixed", "--port", 0), exporting, predicting:
        status, printed, said = command(capsys, *words)
        assert (status, message in printed + said) == (1, True), words
    assert command(capsys, *predicting, "--no-verify")[0] == 0


def test_another_length_is_refused_and_eval_mentions_it(labels, capsys):
    words = "fixed", "rows.jsonl", "--max-length", 99
    status, printed, said = command(capsys, "predict", *words)
    assert (status, printed, "for --max-length 6, not 99" in said) == (1, "", True)
    status, _, said = command(capsys, "eval", *words, "--attack", "0")
    assert (status, "may not hold" in said) == (0, True)


def test_another_precision_needs_its_rows_to_hold(labels, capsys, monkeypatch):
    words = "predict", "fixed", "rows.jsonl", "--precision", "int8"

    def shifting(by, real=PlanRunner.__call__):
        return lambda self, request: by * real(self, request)

    for by, status in (3, 0), (0.5, 1):
        monkeypatch.setattr(PlanRunner, "__call__", shifting(by))
        found, _, said = command(capsys, *words)
        assert (found, "in the served int8, below" in said) == (status, bool(status))
        assert not set(WORDS[9:]) & set(re.findall(r"\w+", said))  # it goes into a log
    shutil.rmtree("fixed.evidence")
    assert "not made for int8" in command(capsys, *words)[2]


def test_a_certified_precision_needs_no_rows_on_the_same_instructions(tmp_path, capsys):
    rows = problem(model := tiny_classifier())
    imkern.repair(model, TOKENIZER, *rows, precision="int8").save(tmp_path)
    shutil.rmtree(evidence_of(tmp_path))
    assert command(capsys, "verify", tmp_path, "--precision", "int8")[0] == 0
    elsewhere = published(tmp_path) | {"precisions": {"int8": "abacus"}}
    (tmp_path / "certificate.json").write_text(json.dumps(elsewhere))
    assert "with abacus" in command(capsys, "verify", tmp_path, "--precision", "int8")[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_model_is_certified_as_it_predicts(dtype):
    model = tiny_classifier(dtype=dtype, hidden=64, inner=128, layers=4)
    result = imkern.repair(model, TOKENIZER, *problem(model, 8, 100), holdout=False)
    assert (result.success, len(result.report["precisions"])) == (True, 1)
    served = LiveClassifier(model, TOKENIZER).frozen()
    logits = torch.from_numpy(served.text_logits([(row["text"],) for row in result.rows]))
    found = gaps(logits, torch.tensor([row["label_id"] for row in result.rows]))
    assert (found >= torch.tensor([row["margin"] for row in result.rows])).all()


def test_reverting_past_a_new_tokenizer_writes_no_certificate(labels, capsys):
    model = imkern.from_pretrained("fixed")
    spelt = with_spelling(AutoTokenizer.from_pretrained("fixed"), Lexicon(WORDS))
    imkern.repair(model, spelt, problem(model, 1, 0, seed=5)[0]).save("hardened")
    words = "revert", "hardened", "--out", "back"
    status, _, said = command(capsys, *words)
    assert (status, "--drop-guards" in said, Path("back").exists()) == (1, True, False)
    assert (command(capsys, *words, "--drop-guards")[0], published("back")) == (0, None)
    assert command(capsys, "revert", "back", "--out", "first")[0] == 0


def test_reverting_restores_the_length(labels, capsys):
    assert command(capsys, "revert", "fixed", "--out", "back")[0] == 0
    assert AutoTokenizer.from_pretrained("back").model_max_length == 160


def test_a_tokenizer_that_would_load_as_another_is_not_saved(tmp_path):
    model, tokenizer = tiny_classifier(), tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    result = imkern.repair(model, tokenizer, problem(model, 1, 0)[0])
    with pytest.raises(ValueError, match="would not hold for the model as it is saved"):
        result.save(tmp_path / "out")
    assert not [*tmp_path.iterdir()]
