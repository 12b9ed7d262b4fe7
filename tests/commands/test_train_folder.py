"""`imkern train` on a folder, or from a base model, that is no longer what it was."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from imkern.cli import main
from imkern.runtime.folders.folder import Folder
from imkern.tools.training.run import base_checksum
from tests.commands.cases import reviews, write_csv
from tests.support import command, save, tiny_model

WORDS = "train", "base", "rows.csv", "--batch-size", "4", "--epochs", "1", "--save-every", "0"
CHECKPOINT = Path("cut/checkpoint.safetensors")


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A finished run, and one that was cut after its last step."""
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("runs"))
        save(tiny_model(dtype=torch.float32, layers=1), "base")
        write_csv(Path("rows.csv"), reviews(8))
        assert main([*WORDS, "--out", "done"]) == 0
        patch.setattr(PreTrainedModel, "save_pretrained", interrupt)
        assert main([*WORDS, "--out", "cut"]) == 130
    return root


@pytest.fixture(autouse=True)
def _in_a_copy(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs, tmp_path / "runs"))


def refusal(capsys, out):
    before = {path: path.read_bytes() for path in Path(out).glob("[!.]*")}
    status, _, said = command(capsys, *WORDS, "--out", out)
    assert (status, {path: path.read_bytes() for path in Path(out).glob("[!.]*")}) == (1, before)
    return said


def zero_bytes(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-64] + bytes(64))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_sound_folders_give_one_model(capsys):
    done, cut = (
        json.loads(command(capsys, *WORDS, "--out", out, "--json")[1]) for out in ("done", "cut")
    )
    assert (done["format"], done["runs"][0]["resumed_at"], cut["runs"][0]["resumed_at"]) == (
        1,
        0,
        2,
    )
    assert Path("cut/model.safetensors").read_bytes() == Path("done/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("spoil", "name", "message"),
    [
        (os.remove, "model.safetensors", "model.safetensors is missing"),
        (os.remove, "tokenizer.json", "tokenizer.json is missing"),
        (zero_bytes, "model.safetensors", "model.safetensors has changed"),
        (lambda path: edit_json(path, run=None), "training.json", "is damaged"),
    ],
)
def test_a_finished_folder_must_hold_its_model(spoil, name, message, capsys):
    spoil(f"done/{name}")
    assert message in refusal(capsys, "done")


@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 999)])
def test_a_finished_folder_without_checksums_must_load(spoil, capsys):
    record = json.loads((path := Path("done/training.json")).read_text())
    path.write_text(json.dumps({"format": 1, "run": record["run"], "results": record["results"]}))
    assert command(capsys, *WORDS, "--out", "done")[0] == 0
    spoil("done/model.safetensors")
    assert "not its model any more" in refusal(capsys, "done")


@pytest.mark.parametrize("out", ["done", "cut"])
@pytest.mark.parametrize(
    "change",
    [
        lambda: zero_bytes("base/model.safetensors"),
        lambda: edit_json("base/config.json", layer_norm_eps=1e-3),
        lambda: edit_json("base/tokenizer_config.json", do_lower_case=False),
    ],
    ids=["weights", "config", "tokenizer"],
)
def test_a_changed_base_model_is_refused(out, change, capsys):
    change()
    assert "base model base have changed" in refusal(capsys, out)


def test_each_shard_of_a_base_model_counts():
    os.remove("base/model.safetensors")
    tiny_model(dtype=torch.float32, layers=1).save_pretrained("base", max_shard_size="10KB")
    before = base_checksum(Folder.open("base"))
    zero_bytes(max(Path("base").glob("model-*")))
    assert base_checksum(Folder.open("base")) != before


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors, _: tensors["weight/classifier.weight"][0].zero_(),
        lambda tensors, _: tensors["exp_avg/classifier.weight"][0].zero_(),
        lambda tensors, _: tensors.pop("exp_avg_sq/classifier.weight"),
        lambda _, metadata: metadata.update(history=metadata["history"].replace("0.", "1.", 1)),
        lambda _, metadata: metadata.pop("checksum"),
        lambda _, metadata: metadata.pop("history"),
    ],
)
def test_a_damaged_checkpoint_does_not_resume(change, capsys):
    with safe_open(CHECKPOINT, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(CHECKPOINT).items()}
    change(tensors, metadata)
    save_file(tensors, CHECKPOINT, metadata)
    assert "is damaged" in refusal(capsys, "cut")


def test_a_checkpoint_knows_its_base_model(capsys):
    """A study has no other record of an unfinished run."""
    zero_bytes("base/model.safetensors")
    edit_json("cut/training.json", base=base_checksum(Folder.open("base")))
    assert "from another base model" in refusal(capsys, "cut")
