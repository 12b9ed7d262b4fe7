"""A hardening's final repair is held to its cost, and loses no earlier guarantee unasked."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import imkern
from imkern.tools.warp.certify.verify import verify
from tests.commands.cases import write_csv
from tests.support import command, save, sentences, tiny_classifier
from tests.warp.cases import TOKENIZER, changed, logits_of

QUICK = "--no-spelling --no-training --cover none --attack 1 --certify 0 --queries 2"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Half of the model's answers are of each label, and the rows that must hold oppose it."""
    torch.manual_seed(0)
    root, model = tmp_path_factory.mktemp("guards"), tiny_classifier(layers=1)
    texts = [{"text": text} for text in dict.fromkeys(sentences(400))]
    model.classifier.bias.data[0] += logits_of(model, texts).diff().median() + 1e-3
    answers = logits_of(model, texts).argmax(1).tolist()
    rows = [row | {"label": answer} for row, answer in zip(texts, answers, strict=True)]
    save(model, root / "plain")
    imkern.repair(model, TOKENIZER, rows[:1], margin=0.01).save(root / "repaired")
    write_csv(root / "must.csv", [row | {"label": 1 - row["label"]} for row in rows[1:9]])
    write_csv(root / "labelled.csv", rows[9:40])
    write_csv(root / "unlabelled.csv", texts[9:110])
    write_csv(root / "held.csv", rows[110:])
    return root


@pytest.fixture(autouse=True)
def _in_a_copy(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "copy"))


def harden(capsys, words):
    return command(capsys, "harden", *f"{words} --must-hold must.csv --out out {QUICK}".split())


@pytest.mark.parametrize("rows", ["labelled.csv --holdout held.csv", "unlabelled.csv"])
def test_a_repair_that_costs_too_much_is_refused(rows, capsys):
    status, printed, _ = harden(capsys, f"plain {rows}")
    assert (status, "would cost too much" in printed.splitlines()[0]) == (3, True)
    assert "check their labels: must.csv" in printed
    assert not Path("out/certificate.json").exists()
    assert not changed(imkern.from_pretrained("out"), imkern.from_pretrained("plain"))


def test_max_cost_lets_it_through_and_its_cost_is_on_record(capsys):
    assert harden(capsys, "repaired labelled.csv --holdout held.csv --max-cost 100")[0] == 0
    effects = json.loads(Path("out.evidence/report.json").read_text())["side_effects"]
    assert (effects["source"], effects["broken"] > 2) == ("holdout", True)
    assert verify("out")["problems"] == []


def test_no_folder_is_written_without_the_earlier_guarantees_unless_told(capsys):
    status, _, said = harden(capsys, "repaired labelled.csv --holdout held.csv")
    assert (status, "--drop-guards" in said, Path("out").exists()) == (1, True, False)
    status, printed, _ = harden(capsys, "repaired labelled.csv --holdout held.csv --drop-guards")
    assert (status, "earlier repairs are lost" in printed) == (3, True)
    assert not Path("out/certificate.json").exists()


def test_python_refuses_too_and_guards_a_model_that_was_cast():
    model = imkern.from_pretrained("repaired").double()
    options = {"spelling": False, "training": False, "cover": (), "attack": 1, "certify": 0}
    with pytest.raises(imkern.ImkernError, match="drop_guards=True"):
        imkern.harden(
            model, TOKENIZER, "labelled.csv", holdout="held.csv", must_hold="must.csv", **options
        )
    imkern.harden(model, TOKENIZER, "labelled.csv", **options).save("out")
    rows = json.loads(Path("out.evidence/certificate.json").read_text())["rows"]
    (certified,) = json.loads(Path("repaired.evidence/certificate.json").read_text())["rows"]
    assert certified["text"] in [row["text"] for row in rows]
