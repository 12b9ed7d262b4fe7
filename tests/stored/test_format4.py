"""Files of the formats that keep the evidence apart. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, BertForSequenceClassification

import imkern
import imkern.auto
from imkern.on_transformers.spelling import spelling_of
from imkern.tools.study.grid import read_grid
from tests.support import command

FORMAT_1, FORMAT_4 = (Path(__file__).with_name(f"format{number}") for number in (1, 4))


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_4, tmp_path / "files"))
    shutil.copytree(FORMAT_1 / "base", "base")


@pytest.mark.parametrize("folder", ["repaired", "adapter"])
@pytest.mark.parametrize(
    "load",
    [imkern.from_pretrained, BertForSequenceClassification.from_pretrained],
    ids=["ours", "theirs"],
)
def test_a_model_gives_its_answers(folder, load):
    answers = load_file("answers.safetensors")
    torch.testing.assert_close(load(folder)(answers["ids"]).logits, answers[folder])


def test_a_certificate_verifies_with_its_evidence_and_without_and_reverts(capsys):
    def verified(folder):
        found = json.loads(command(capsys, "verify", folder, "--json")[1])
        return found["holds"], found["checked"], found["rows"]

    assert verified("repaired") == (True, "rows", 2)
    assert command(capsys, "revert", "repaired", "--out", "once")[0] == 0
    assert verified("once") == (True, "rows", 1)
    shutil.rmtree("repaired.evidence")
    assert verified("repaired") == (True, "fingerprint", 2)


def test_a_lexicon_spares_the_words_that_it_lists_and_no_others():
    correct = spelling_of(AutoTokenizer.from_pretrained("repaired")).correct
    assert correct("food hood flim &Tab;") == "food good film &Tab;"


def test_a_grid_names_its_run():
    assert [cell.name for cell in read_grid("grid.toml")["Table 1"]] == [
        "sst2-default-0-2788859c12"
    ]
