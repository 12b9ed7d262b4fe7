"""Files of format 2 and of the formats that came with it. Never regenerate them."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.loading import load_classifier
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.tools.training.loop import Loop
from tests.support import command

FORMAT_1, FORMAT_2 = (Path(__file__).with_name(f"format{number}") for number in (1, 2))
TRAIN = "train base rows.csv --batch-size 4 --epochs 2 --device cpu --json --out"
HARDEN = "harden base texts.csv --synonyms synonyms.txt --epochs 10 --certify 1 --json --out"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "files"))
    shutil.copytree(FORMAT_1 / "base", "base")
    shutil.copy(FORMAT_1 / "rows.csv", ".")


def test_a_certificate_verifies(capsys):
    status, output, _ = command(capsys, "verify", "repaired", "--json")
    assert (status, json.loads(output)["format"], json.loads(output)["rows"]) == (0, 1, 4)


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_a_certificates_rows_are_inherited(folder):
    model = AutoModelForSequenceClassification.from_pretrained("base")
    imkern.Patch.load(folder / "repaired").apply(model)
    rows = [{"text": "a film", "label": 1}]
    result = imkern.repair(model, AutoTokenizer.from_pretrained("base"), rows, margin=0)
    assert [row["role"] for row in result.rows] == ["repair", *["inherited"] * 4]


@pytest.mark.parametrize(("folder", "resumed_at"), [("interrupted", 2), ("finished", 0)])
def test_a_training_run_resumes_or_is_found_finished(folder, resumed_at, capsys):
    (run,) = json.loads(command(capsys, *TRAIN.split(), folder)[1])["runs"]
    assert (run["resumed_at"], run["steps"]) == (resumed_at, 4)


def test_an_im_model_keeps_the_fingerprint_that_format_1_gave_it():
    recorded = "f0465837d6d618c173330bcbe5d5bc7c8e86f156274daca4a6fb71eb5b57cf2e"
    assert fingerprints(imkern.from_pretrained(FORMAT_1 / "connected")) == [recorded]


def test_spelling_covers_and_history_open(capsys):
    with_spelling = LiveClassifier(*load_classifier("covered", torch.device("cpu")))
    assert len({*with_spelling.encoder.tokens([("the film",), ("the flim",)])}) == 1
    status, output, _ = command(capsys, "verify", "covered", "--json")
    assert (status, json.loads(output)["rows"], json.loads(output)["variants"]) == (0, 2, 135)
    assert command(capsys, "revert", "covered", "--out", "once")[0] == 0
    assert json.loads(command(capsys, "verify", "once", "--json")[1])["rows"] == 1


@pytest.mark.parametrize(("folder", "steps_left"), [("hardening", 2), ("hardened", 0)])
def test_a_hardening_resumes_or_is_found_finished(folder, steps_left, capsys):
    with patch.object(Loop, "_step", autospec=True, side_effect=Loop._step) as step:
        stages = json.loads(command(capsys, *HARDEN.split(), folder)[1])["stages"]
    assert (step.call_count, len(stages)) == (steps_left, 3)
