"""`imkern train`."""

import json
import subprocess
import sys

import pytest
import torch
from accelerate import PartialState
from safetensors.torch import load_file

import imkern
from imkern.runtime.data.rows import read_rows
from imkern.runtime.folders.folder import Folder
from imkern.tools.training import checkpoint, objectives, precision
from imkern.tools.training.machine import Machine
from imkern.tools.training.processes import launched
from imkern.tools.training.run import TrainingRun
from imkern.tools.training.schedule import Schedule, subset
from imkern.tools.training.settings import Training
from tests.commands.cases import reviews, write_csv
from tests.judging import error, run_python
from tests.support import command, save, tiny_classifier, tiny_model, tiny_tokenizer, write_rows


@pytest.fixture
def words(tmp_path):
    """27 rows, so that the last batch is short and uneven."""
    model = save(tiny_model(dtype=torch.float32, layers=3, dropout=0.1), tmp_path / "base")
    data = write_csv(tmp_path / "rows.csv", reviews(27))
    return "train", model, data, "--batch-size", "8", "--epochs", "2", "--learning-rate", "1e-3"


def weights(folder):
    """A key's bias has no true gradient, and Adam makes steps of its rounding."""
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([w.flatten() for name, w in sorted(tensors.items()) if "key.bias" not in name])


def test_from_a_csv_to_a_trained_evaluated_and_repaired_model(words, tmp_path, capsys):
    data, out = write_csv(tmp_path / "many.csv", reviews(200)), tmp_path / "trained"
    assert command(capsys, *words[:2], data, "--learning-rate", "1e-2", "--out", out)[0] == 0
    saved = imkern.from_pretrained(out).config
    assert (saved.imkern["solver"], saved.imkern["layers"]) == ("anderson", [0])
    assert saved.id2label == {0: "negative", 1: "positive"}
    assert not [file for file in out.iterdir() if file.suffix not in (".json", ".safetensors")]

    unseen = write_csv(tmp_path / "dev.csv", reviews(40, seed=1))
    groups = json.loads(command(capsys, "eval", out, unseen, "--json")[1])["groups"]
    assert groups[0]["accuracy"][0] >= 0.9

    wrong = write_rows(tmp_path / "wrong.jsonl", [{"text": "a bad bad film", "label": "positive"}])
    fixed = "--repair", wrong, "--remain", unseen, "--out", tmp_path / "fixed"
    assert command(capsys, "repair", out, *fixed)[0] == 0


def test_a_resumed_run_ends_at_the_same_weights(words, tmp_path, capsys, monkeypatch):
    command(capsys, *words, "--out", tmp_path / "whole")
    real = checkpoint.save

    def save_and_stop(path, model, optimizer, history):
        real(path, model, optimizer, history)
        if len(history.losses) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", save_and_stop)
    again = *words, "--out", tmp_path / "cut", "--save-every", "0"
    assert command(capsys, *again)[0] == 130
    assert not (tmp_path / "cut/config.json").exists()

    assert "epochs was 2 and is 3" in command(capsys, *again, "--epochs", "3")[2]
    write_csv(tmp_path / "rows.csv", reviews(27, seed=1))
    assert "the data differs" in command(capsys, *again)[2]
    write_csv(tmp_path / "rows.csv", reviews(27), delimiter=";")  # the same rows, saved otherwise
    assert json.loads(command(capsys, *again, "--json")[1])["runs"][0]["resumed_at"] == 5
    assert torch.equal(weights(tmp_path / "cut"), weights(tmp_path / "whole"))


def test_it_resumes_after_a_kill(words, tmp_path, capsys):
    script = (
        "import os, sys, imkern.cli, imkern.tools.training.checkpoint as c\n"
        "save = c.save_file\n"
        "c.save_file = lambda *a: (save(*a), os.path.exists(f'{sys.argv[-3]}/{a[1].name}')"
        " and os.kill(os.getpid(), 9))\n"
        "imkern.cli.main(sys.argv[1:])"
    )
    again = *words, "--out", str(tmp_path / "out"), "--save-every", "0"
    assert (
        subprocess.run([sys.executable, "-c", script, *again], capture_output=True).returncode == -9
    )
    assert json.loads(command(capsys, *again, "--json")[1])["runs"][0]["resumed_at"] == 1
    assert not list((tmp_path / "out").glob(".*"))


def test_two_processes_give_the_weights_of_one(words, tmp_path, capsys):
    command(capsys, *words, "--out", tmp_path / "one", "--device", "cpu")
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    two = "--nproc-per-node=2", "-m", "imkern", *words, "--out", tmp_path / "two", "--json"
    assert len(json.loads(run_python(*launch, *two, "--device", "cpu"))["runs"]) == 1
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-6


def test_the_launchers_precision_is_used_or_refused(words, tmp_path, capsys, monkeypatch):
    short = *words, "--rows", "8"
    command(capsys, *short, "--bf16", "--out", tmp_path / "flag")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    command(capsys, *short, "--out", tmp_path / "launcher")
    assert torch.equal(weights(tmp_path / "launcher"), weights(tmp_path / "flag"))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert "fp32 or bf16" in command(capsys, *short, "--out", tmp_path / "other")[2]


@pytest.mark.parametrize("passes", [True, False])
def test_bf16_is_taken_where_it_is_faster_and_passes_its_check(
    words, passes, tmp_path, capsys, monkeypatch, recwarn
):
    def trained(name, *options):
        given = "--rows", "8", "--json", "--device", "cpu", *options, "--out", tmp_path / name
        command(capsys, *words, *given)
        return weights(tmp_path / name)

    fp32, bf16 = trained("narrow"), trained("asked for", "--bf16")
    monkeypatch.setattr(precision, "NARROWEST", 24)
    monkeypatch.setattr(precision, "native_instructions", lambda name: "some")
    if not passes:
        monkeypatch.setattr(precision, "TOLERANCE", 1e-4)
    assert not torch.equal(fp32, bf16)
    assert torch.equal(trained("declined", "--no-bf16"), fp32)
    assert torch.equal(trained("default"), bf16 if passes else fp32)
    assert any("so it trains in fp32" in str(one.message) for one in recwarn) != passes


def test_the_model_goes_to_the_gpu_that_was_named(words, monkeypatch):
    def stop(device):
        raise LookupError(device)

    base, rows = Folder.open(words[1]), read_rows(words[2], most=99)
    run = TrainingRun(base, rows, Training(), Machine(torch.device("cuda:1")))
    monkeypatch.setattr(run.classifier.model, "to", stop)
    with pytest.raises(LookupError, match="cuda:1"):
        run.train()

    monkeypatch.setitem(PartialState._shared_state, "num_processes", 2)
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        launched(torch.device("cuda:1"))


def test_a_run_that_blows_up_says_so_and_saves_no_model(words, tmp_path, capsys):
    unstable = "--preset", "paper", "--lr", "1e9"
    status, _, said = command(capsys, *words, *unstable, "--out", tmp_path / "out")
    assert (status, (tmp_path / "out/config.json").exists()) == (1, False)
    assert "diverged at step 1 of 8" in said


@pytest.mark.parametrize(
    "options",
    [
        "--stock --adversary freelb",
        "--adversary smart",
        "--preset explicit --bf16",
        "--preset anderson --steps 1 --layers 1 --adversary freelb --warm-start 0.5",
    ],
)
def test_each_option_changes_what_is_learnt(words, options, tmp_path, capsys):
    plain = [word for word in options.partition("--adv")[0].split() if word != "--bf16"]
    for name, given in ("with", options.split()), ("without", plain):
        assert command(capsys, *words, "--rows", "8", *given, "--out", tmp_path / name)[0] == 0
    assert 0 < error(weights(tmp_path / "with"), weights(tmp_path / "without")) < 0.1


def test_each_seed_has_its_folder(words, tmp_path, capsys):
    command(capsys, *words, "--rows", "8", "--seeds", "0,1", "--out", tmp_path / "out")
    assert not torch.equal(weights(tmp_path / "out/seed-0"), weights(tmp_path / "out/seed-1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--stock --steps 3", "--stock trains without"),
        ("--lr 1e-4", "--learning-rate"),
        ("--rows 99", "the data has 27"),
        ("--layers 7", "layers 0 to 2"),
        ("--label-column text --dropout 1", "dropout=1"),
        ("--label-map negative=positive", "1 different labels"),
    ],
)
def test_bad_options_write_nothing(words, options, message, tmp_path, capsys):
    status, _, said = command(capsys, *words, *options.split(), "--out", tmp_path / "out")
    assert (status, message in said, (tmp_path / "out").exists()) == (1, True, False), said


@pytest.mark.parametrize("name", ["freelb", "smart"])
def test_an_adversary_raises_the_loss_and_its_gradient_reaches_the_weights(name):
    model = tiny_classifier(dtype=torch.float64)
    texts = [row["text"] for row in reviews(6)]
    batch, losses = dict(tiny_tokenizer()(texts, padding=True, return_tensors="pt")), []
    run = objectives.Passes(
        model, model, lambda loss: (losses.append(loss.item()), loss.backward())
    )
    labels = torch.tensor([0, 1] * 3)
    objectives.OBJECTIVES[name](run, batch, labels)
    assert all(weight.grad is not None for weight in model.parameters())
    objectives.plain(run, batch, labels)
    assert sum(losses[:-1]) > losses[-1]
    assert losses[:-1] == sorted(losses[:-1])


def test_each_epoch_sees_each_row_once_whatever_the_processes():
    schedule = Schedule(rows=27, epochs=2, batch_size=8, parts=4, seed=3)
    alone = list(schedule.micro_batches(0, 0, 1))
    shared = [micro for rank in (0, 1) for micro in schedule.micro_batches(0, rank, 2)]
    assert sorted(alone) == sorted(shared)
    assert sorted(i for micro in alone if micro.share for i in micro.rows) == sorted(
        [*range(27)] * 2
    )
    assert set(subset(99, 10, 0)) < set(subset(99, 20, 0))


@pytest.mark.parametrize(
    ("placement", "layers"), [("lower", (0, 1, 2, 3)), ("upper", (8, 9, 10, 11)), ("all", None)]
)
def test_placements_are_thirds(placement, layers):
    assert Training(placement=placement).placed(12).layers == layers
