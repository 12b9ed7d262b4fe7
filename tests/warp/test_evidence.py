"""A model's folder quotes no row. All that does is in the evidence beside it."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import imkern
from imkern.runtime.storage import files
from imkern.tools.private_folders import staged_with_evidence
from tests.support import command, save, sentences, tiny_classifier, write_rows
from tests.warp.cases import TOKENIZER, problem

SECRET = "zorblat"
AGAIN = "repair", "1", "--repair", "2.jsonl", "--out", "out", "--json"


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    torch.manual_seed(0)
    root, model = tmp_path_factory.mktemp("evidence"), tiny_classifier(layers=1)
    save(model, root / "0")
    for turn in 1, 2:
        (row,), remain = problem(model, 1, 3, turn)
        write_rows(root / f"{turn}.jsonl", [row | {"text": f"{SECRET} {row['text']}"}, *remain])
    imkern.repair(model, TOKENIZER, root / "1.jsonl").save(root / "1")
    return root


@pytest.fixture
def _in_a_copy(once, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(once, tmp_path / "copy"))


pytestmark = pytest.mark.usefixtures("_in_a_copy")


def quoting(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.name for path in found if SECRET.encode() in path.read_bytes()}


def inherited(printed):
    return sum(row["role"] == "inherited" for row in json.loads(printed)["rows"])


def test_only_the_evidence_quotes_a_row(capsys):
    Path("config.json").write_text("{}")  # a project's own, which makes this no model's folder
    assert inherited(command(capsys, *AGAIN)[1]) == 4
    write_rows(Path("held.jsonl"), [{"text": f"{SECRET} good film", "label": 0}])
    write_rows(Path("texts.jsonl"), [{"text": text} for text in (*sentences(10), f"a {SECRET}")])
    hardening = "harden", "out", "texts.jsonl", "--holdout", "held.jsonl", "--must-hold", "2.jsonl"
    options = "--out", "hard", "--no-training", "--cover", "none", "--certify", "0"
    status, _, said = command(capsys, *hardening, *options)
    assert status == 0, said
    for name in "out", "hard":
        assert quoting(name) == set()
        assert quoting(f"{name}.evidence") >= {"certificate.json", "report.json"}
        assert os.stat(f"{name}.evidence").st_mode & 0o777 == 0o700
        assert Path(f"{name}.evidence/earlier/1/patch.safetensors").exists()
    assert sorted(os.listdir("out.evidence")) == [
        *("certificate.json", "earlier", "gaps.png", "report.html", "report.json")
    ]


def test_without_it_verify_says_what_it_checked(capsys):
    os.rename("1.evidence", "moved")
    status, printed, _ = command(capsys, "verify", "1")
    assert (status, "only the fingerprint was checked" in printed) == (0, True)
    assert "holds for all 4 rows" in command(capsys, "verify", "1", "--evidence", "moved")[1]
    assert "no readable" in command(capsys, "verify", "1", "--evidence", "0")[2]
    assert command(capsys, "revert", "1", "--list")[0] == 0


def test_without_it_a_repair_drops_no_guard_unless_told(capsys):
    os.rename("1.evidence", "moved")
    hardening = "harden", "1", "1.jsonl", "--must-hold", "2.jsonl", "--out", "out"
    for words in AGAIN, hardening:
        status, _, said = command(capsys, *words)
        assert (status, "--drop-guards" in said, [*Path().glob("out*")]) == (1, True, [])
    printed = command(capsys, *AGAIN, "--drop-guards")[1]
    assert (inherited(printed), "are not guarded" in printed) == (0, True)


def test_other_places_are_told_apart_by_what_they_hold(capsys):
    os.rename("1.evidence", "moved")
    os.mkdir("new", 0o755)
    assert inherited(command(capsys, *AGAIN, "--evidence", "new", "--evidence", "moved")[1]) == 4
    assert (Path("out.evidence").exists(), os.stat("new").st_mode & 0o777) == (False, 0o700)
    assert "--evidence" in command(capsys, "revert", "out", "--out", "back")[2]
    assert command(capsys, "revert", "out", "--out", "back", "--evidence", "new")[0] == 0
    assert "holds for all 4 rows" in command(capsys, "verify", "back")[1]


@pytest.mark.parametrize("place", ["out", "out/private", "1/private", "0", "."])
def test_it_never_lies_in_a_models_folder(place, capsys):
    status, _, said = command(capsys, *AGAIN, "--evidence", place)
    assert (status, "must lie apart" in said) == (1, True)


def test_earlier_evidence_is_never_overwritten(capsys):
    shutil.copytree("1.evidence", "out.evidence")
    status, _, said = command(capsys, *AGAIN)
    assert (status, "out.evidence exists" in said, Path("out").exists()) == (1, True, False)


def write_both():
    with staged_with_evidence(Path("a"), Path("b")) as drafts:
        for draft in drafts:
            (draft / "file").touch()


def stop_between(monkeypatch, stop):
    real = files._inherit
    monkeypatch.setattr(
        files, "_inherit", lambda new, old: stop() if old.name == "a" else real(new, old)
    )


def test_the_two_folders_appear_together_or_not_at_all(monkeypatch):
    def full():
        assert Path("b/file").exists()
        raise OSError("No space left")

    stop_between(monkeypatch, full)
    with pytest.raises(OSError, match="No space"):
        write_both()
    assert (Path("a").exists(), Path("b").exists()) == (False, False)


def test_evidence_that_a_kill_left_alone_is_replaced(monkeypatch):
    if not (child := os.fork()):
        stop_between(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        try:
            write_both()
        finally:
            os._exit(1)
    assert (os.waitpid(child, 0)[1], Path("a").exists()) == (signal.SIGKILL, False)
    write_both()
    assert (os.listdir("a"), os.listdir("b")) == (["file"], ["file"])
