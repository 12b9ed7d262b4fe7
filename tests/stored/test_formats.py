"""Files that released versions wrote. Never regenerate them: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import imkern
from imkern.tools.study import report
from imkern.tools.study.grid import read_grid
from tests.support import command


@pytest.fixture(autouse=True)
def _format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "files"))


def test_a_patch_applies():
    base, repaired = map(AutoModelForSequenceClassification.from_pretrained, ("base", "repaired"))
    assert not torch.equal(base.bert.pooler.dense.weight, repaired.bert.pooler.dense.weight)
    imkern.Patch.load("repaired").apply(base)
    torch.testing.assert_close(base.state_dict(), repaired.state_dict(), rtol=0, atol=0)


def test_a_certificate_verifies(capsys):
    status, output, _ = command(capsys, "verify", "repaired", "--json")
    assert (status, json.loads(output)["rows"]) == (0, 4)


def test_an_interrupted_run_resumes(capsys):
    line = "train base rows.csv --out interrupted --batch-size 4 --epochs 2 --device cpu --json"
    (run,) = json.loads(command(capsys, *line.split())[1])["runs"]
    assert (run["resumed_at"], run["steps"]) == (2, 4)


def assert_answers(name, logits_of):
    answers = load_file("answers.safetensors")
    logits = logits_of(answers["input_ids"], answers["attention_mask"])
    torch.testing.assert_close(logits, answers[name])
    return logits


@pytest.mark.parametrize("folder", ["connected", "adapter"])
def test_an_im_model_gives_its_answers(folder):
    assert_answers(folder, lambda *batch: imkern.from_pretrained(folder)(*batch).logits)


@pytest.mark.parametrize("solver", ["polyak", "anderson"])
def test_an_exported_program_gives_its_answers_and_gradients(solver):
    config = imkern.IMConfig(solver=solver, steps=2, **{"lr": 0.1} if solver == "polyak" else {})
    model = imkern.apply(imkern.from_pretrained("base"), config)
    program = torch.export.load(f"{solver}.pt2").module()
    assert "imkern.connection.default" in program.code
    assert_answers(solver, program).sum().backward()
    assert_answers(solver, lambda *batch: model(*batch).logits).sum().backward()
    name = "bert.encoder.layer.0.output.dense.weight"
    torch.testing.assert_close(
        program.get_parameter(f"model.{name}").grad, model.get_parameter(name).grad
    )


def test_a_studys_runs_are_tabulated():
    """They have no checksum of the model, no FLOPs and no record of the attack."""
    cells = [cell for cell in read_grid("small")["Settings"] if cell.task == "sst2"]
    (table,) = report.tabulate({"Settings": cells}, Path("study"))["tables"]
    stock, _, paper, *_ = table["lines"]
    assert (stock["accuracy"]["dev"], paper["diverged"]) == ({0: 0.794}, 1)
