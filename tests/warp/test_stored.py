"""Patches, certificates, and the commands that write and check them."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification as Auto

import imkern
from imkern import IMConfig
from imkern.runtime.certificates.certificate import FORMAT
from imkern.runtime.storage.evidence import evidence_of
from imkern.tools.warp.reports import plot
from tests.support import clone, command, save, tiny_classifier, write_rows
from tests.warp.cases import INNER, TOKENIZER, assert_holds, changed, gaps_of, impossible, problem


@pytest.fixture
def patched():
    model = tiny_classifier()
    before = clone(model)
    return model, before, imkern.repair(model, TOKENIZER, *problem(model), holdout=False)


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = tiny_classifier(), tmp_path_factory.mktemp("repaired")
    imkern.repair(clone(model), TOKENIZER, *problem(model), holdout=False).save(folder)
    return model, folder


@pytest.fixture
def saved(saved_once, tmp_path):
    """A model, and a folder with its repair that a test may spoil."""
    shutil.copytree(evidence_of(saved_once[1]), tmp_path / "repaired.evidence")
    return saved_once[0], shutil.copytree(saved_once[1], tmp_path / "repaired")


def test_a_patch_applies_and_reverts_bit_for_bit(patched, tmp_path):
    model, before, result = patched
    result.patch.save(tmp_path / "a.safetensors")
    patch = imkern.Patch.load(tmp_path / "a.safetensors")
    other = patch.apply(clone(before))
    assert changed(other, model) == []
    with pytest.raises(ValueError, match="has this patch already"):
        patch.apply(other)
    assert changed(patch.revert(other), before) == []
    with pytest.raises(ValueError, match="does not have this patch"):
        patch.revert(other)


def test_a_patch_for_other_weights_is_refused(patched):
    _, before, result = patched
    elsewhere = clone(before)
    elsewhere.bert.embeddings.LayerNorm.bias.data[0] += 1e-6
    for other in elsewhere, clone(before, torch.bfloat16), imkern.apply(clone(before)):
        kept = clone(other)
        with pytest.raises(ValueError, match="for other weights"):
            result.patch.apply(other)
        assert changed(other, kept) == []


def test_a_damaged_or_later_patch_is_refused(patched, tmp_path):
    _, before, result = patched
    result.patch.save(path := tmp_path / "patch.safetensors")
    tensors = {name: 2 * tensor for name, tensor in load_file(path).items()}
    ends = {"base": result.patch.base_fingerprint, "repaired": result.patch.repaired_fingerprint}
    for metadata, message in [
        (ends | {"imkern_patch": "1"}, "damaged"),
        (ends | {"imkern_patch": "2"}, "upgrade imkern"),
        (None, "not a patch"),
    ]:
        save_file(tensors, path, metadata)
        with pytest.raises(ValueError, match=message):
            imkern.Patch.load(tmp_path).apply(before)


def test_a_second_repair_of_one_object_inherits(patched):
    model, _, first = patched
    second = imkern.repair(model, TOKENIZER, problem(model, 2, 0, seed=1)[0])
    assert sum(row["role"] == "inherited" for row in second.rows) == len(first.rows)
    with pytest.raises(ValueError, match="has changed since"):
        first.save("never written")


def arguments(folder, model, repair, remain, source=None):
    given = write_rows(folder / "repair.jsonl", repair), write_rows(folder / "remain.jsonl", remain)
    source = source or save(model, folder / "model")
    return "repair", source, "--repair", given[0], "--remain", given[1]


@pytest.mark.parametrize(
    ("kind", "layer"), [("stock", None), ("stock", INNER), ("im", INNER), ("bf16", None)]
)
def test_the_saved_model_is_still_repaired(kind, layer, tmp_path, capsys):
    model = tiny_classifier(dtype=torch.bfloat16 if kind == "bf16" else torch.float32)
    load = Auto.from_pretrained
    if kind == "im":
        model, load = (
            imkern.apply(model, IMConfig(solver="polyak", steps=2)),
            imkern.from_pretrained,
        )
    rows, out = problem(model), tmp_path / "out"
    words = *arguments(tmp_path, model, *rows), "--out", out, *(["--layer", layer] if layer else [])
    status, printed, _ = command(capsys, *words, "--json")
    assert (status, json.loads(printed)) == (
        0,
        json.loads((evidence_of(out) / "report.json").read_text()),
    )
    assert_holds(loaded := load(out), model, *rows)
    assert changed(imkern.Patch.load(out).revert(loaded), model) == []
    assert (evidence_of(out) / "gaps.png").read_bytes().startswith(b"\x89PNG")
    certificate = json.loads((evidence_of(out) / "certificate.json").read_text())
    assert "holds the text" in certificate["notice"]
    assert command(capsys, "verify", out)[0] == 0


def test_five_repairs_in_a_row_and_a_label_that_changes(tmp_path, capsys):
    model = tiny_classifier(hidden=64)
    source, everything = save(model, tmp_path / "0"), []
    for turn in range(1, 6):
        repair, remain = problem(model, 2, 4, seed=turn)
        if turn == 5:
            repair.append(everything.pop(0))
            repair[-1]["label"] ^= 1
        words = arguments(tmp_path, model, repair, remain, source)
        status, printed, _ = command(capsys, *words, "--out", source := tmp_path / str(turn))
        assert status == 0
        model, everything = Auto.from_pretrained(source), everything + repair
    assert gaps_of(model, everything).min() >= 1
    assert "is overridden by" in printed
    assert "holds for all 30 rows" in command(capsys, "verify", source)[1]


def test_one_row_is_spoken_of_as_one(tmp_path, capsys):
    model = tiny_classifier()
    repair, remain = problem(model, 1, 1)
    words = arguments(tmp_path, model, repair, remain, save(model, tmp_path / "base"))
    command(capsys, *words, "--out", out := tmp_path / "out")
    (page,) = (path.read_text() for path in evidence_of(out).glob("*.html"))
    assert ("1 row to repair" in page, "1 row to keep" in page) == (True, True)


def edit_certificate(change, private=True):
    def edit(folder):
        folder = evidence_of(folder) if private else folder
        certificate = json.loads((folder / "certificate.json").read_text())
        change(certificate)
        (folder / "certificate.json").write_text(json.dumps(certificate))

    return edit


def revert(folder):
    imkern.Patch.load(folder).revert(Auto.from_pretrained(folder)).save_pretrained(folder / "b")
    (folder / "b/model.safetensors").replace(folder / "model.safetensors")


def edit_patch(change):
    def edit(folder):
        with safe_open(path := folder / "patch.safetensors", "pt") as file:
            metadata = file.metadata()
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors, metadata)
        save_file(tensors, path, metadata)

    return edit


POOLER = "bert.pooler.dense.weight"
DAMAGES = [
    edit_patch(lambda tensors, _: tensors[f"after/{POOLER}"][0].zero_()),
    edit_patch(lambda tensors, _: tensors[f"before/{POOLER}"][0].zero_()),
    edit_patch(lambda tensors, _: tensors.pop(f"after/{POOLER}")),
    edit_patch(lambda tensors, _: tensors.pop(f"before/{POOLER}")),
    edit_patch(lambda tensors, _: tensors.clear()),
]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_patch_with_either_side_damaged_does_not_apply(saved, damage):
    before, folder = saved
    damage(folder)
    with pytest.raises(ValueError, match="is damaged"):
        imkern.Patch.load(folder).apply(model := clone(before))
    assert changed(model, before) == []


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (revert, "below its margin"),
        *((damage, "patch is damaged") for damage in DAMAGES),
        (edit_patch(lambda _, metadata: metadata.update(base="0")), "patch is damaged"),
        (edit_patch(lambda _, metadata: metadata.update(repaired="0")), "another repair"),
        (edit_patch(lambda _, metadata: metadata.update(imkern_patch="one")), "has format 'one'"),
        (lambda folder: os.truncate(folder / "patch.safetensors", 999), "is damaged"),
        (edit_certificate(lambda c: c.pop("cushion")), "is damaged"),
        (edit_certificate(lambda c: c["rows"][0].update(margin=9)), "below its margin 9"),
        (edit_certificate(lambda c: c["rows"][0].update(radius=9)), "has the radius"),
        (edit_certificate(lambda c: c["rows"][0].update(label="good")), "labels are not"),
        (edit_certificate(lambda c: c.update(dtype="float16"), False), "evidence of another"),
        (edit_certificate(lambda c: c["rows"].pop()), "evidence of another"),
        (edit_certificate(lambda c: c.pop("conditions"), False), "is damaged"),
        (lambda folder: (folder / "patch.safetensors").unlink(), "patch.safetensors is missing"),
        (edit_certificate(lambda c: c.update(rows=[])), "is damaged"),
        (edit_certificate(lambda c: c.update(format=FORMAT + 1)), "upgrade imkern"),
        (lambda folder: (folder / "certificate.json").unlink(), "not the output of a repair"),
        (lambda folder: os.truncate(folder / "model.safetensors", 999), "damaged"),
    ],
)
def test_verify_fails(saved, spoil, message, capsys):
    spoil(folder := saved[1])
    status, printed, said = command(capsys, "verify", folder)
    assert status == 1
    assert message in printed + said


def test_exit_codes_of_a_stall_and_of_a_partial_repair(tmp_path, capsys):
    words = *arguments(tmp_path, *impossible()), "--out", tmp_path / "out"
    status, printed, _ = command(capsys, *words)
    assert (status, (tmp_path / "out").exists()) == (1, False)
    assert "repair.jsonl, line 4" in printed
    assert command(capsys, *words, "--allow-partial")[0] == 3
    assert "holds for all 14 rows" in command(capsys, "verify", tmp_path / "out")[1]


def test_layers_are_ranked(tmp_path, capsys):
    model = tiny_classifier(layers=1)
    words = arguments(tmp_path, model, *problem(model, 3, 30))
    scores = json.loads(command(capsys, *words, "--rank-layers", "--json")[1])["layers"]
    linears = {name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    assert {score["layer"] for score in scores} == linears
    tried = [score for score in scores if score["drift"] is not None]
    assert (len(tried), tried) == (4, scores[:4])
    assert scores[0]["shortfall"] <= 0.05
    assert "predicted drift" in command(capsys, *words, "--rank-layers")[1]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [(OSError(28, "No space left"), 1, "No space left"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_a_failed_write_leaves_no_file(failure, status, message, tmp_path, capsys, monkeypatch):
    def fail(*_):
        raise failure

    monkeypatch.setattr(plot, "plot_gaps", fail)
    model = tiny_classifier()
    words, before = arguments(tmp_path, model, *problem(model)), contents(tmp_path)
    for out, said in [("model", "input model's folder"), ("repair.jsonl", "exists")]:
        assert said in command(capsys, *words, "--out", tmp_path / out)[2]
    found = command(capsys, *words, "--out", tmp_path / "out")
    assert (found[0], message in found[2], contents(tmp_path)) == (status, True, before)


def test_a_kill_while_saving_leaves_no_model_and_the_next_run_works(tmp_path, capsys):
    model = tiny_classifier()
    words = *arguments(tmp_path, model, *problem(model)), "--out", str(tmp_path / "out")
    before = contents(tmp_path / "model")
    script = (
        "import os, sys, imkern.cli, imkern.tools.warp.reports.plot as plot\n"
        "plot.plot_gaps = lambda *_: os.kill(os.getpid(), 9)\n"
        "imkern.cli.main(sys.argv[1:])"
    )
    killed = subprocess.run([sys.executable, "-c", script, *words], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert (contents(tmp_path / "model"), (tmp_path / "out").exists()) == (before, False)
    assert "every margin holds" in command(capsys, *words)[1]


def test_a_rows_text_cannot_drive_the_terminal():
    model = tiny_classifier()
    (row,), _ = problem(model, 1, 0)
    rows = [row | {"text": "\x1b[2J " + row["text"]}]
    result = imkern.repair(model, TOKENIZER, problem(model, 1, 0, seed=1)[0], rows, remain_margin=9)
    assert "\\x1b" in str(result)
    assert "\x1b" not in str(result)
