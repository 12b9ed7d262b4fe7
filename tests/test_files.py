"""Writing over what is there, and what a killed command leaves."""

import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from imkern.runtime.storage.files import check_free, staged, staged_text, write_json
from tests.judging import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes and signals")
WRITER = """
import sys, pathlib
from imkern.runtime.storage.files import staged
with staged(pathlib.Path(sys.argv[1])) as one, staged(pathlib.Path(sys.argv[2])) as other:
    one.write_text("private")
    other.mkdir()
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def fill(folder):
    with staged(folder) as draft:
        write_json(draft / "config.json", {})
        save_file({"w": torch.ones(1)}, draft / "model.safetensors")


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "lost+found").mkdir()
    out.chmod(0o711)
    before = out.stat().st_ino, tmp_path.stat().st_mtime_ns
    with chdir(out):
        check_free(Path())
        fill(Path())
        assert sorted(os.listdir()) == ["config.json", "lost+found", "model.safetensors"]
    assert (out.stat().st_ino, tmp_path.stat().st_mtime_ns) == before  # its parent is untouched
    assert mode(out) == 0o711


def test_new_files_get_the_umasks_mode_and_old_ones_keep_theirs(tmp_path):
    fill(out := tmp_path / "out")
    assert [mode(out), *map(mode, out.iterdir())] == [0o750, 0o640, 0o640]
    for chosen in 0o600, 0o664:
        (out / "config.json").chmod(chosen)
        write_json(out / "config.json", chosen)
        assert mode(out / "config.json") == json.loads((out / "config.json").read_text()) == chosen


def test_a_failure_while_filling_leaves_the_folder_empty(tmp_path, monkeypatch):
    replace = Path.replace

    def fail_last(self, target):
        if target == tmp_path / "config.json":
            assert (tmp_path / "model.safetensors").exists()
            raise OSError("full")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", fail_last)
    with pytest.raises(OSError, match="is as it was: full"):
        fill(tmp_path)
    assert not os.listdir(tmp_path)


def test_what_appears_meanwhile_is_not_overwritten(tmp_path):
    def race():
        with staged(tmp_path) as draft:
            write_json(draft / "config.json", "ours")
            (tmp_path / "config.json").write_text("theirs")

    with pytest.raises(OSError, match=r"something else has put config\.json"):
        race()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


def test_drafts_are_swept_once_their_process_is_dead(tmp_path):
    (out := tmp_path / "out").mkdir()
    words = [sys.executable, "-c", WRITER, tmp_path / "a.txt", out]
    with subprocess.Popen(words, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        write_json(tmp_path / "b.json", 1)
        (draft,) = tmp_path.rglob("a.txt")
        assert (draft.read_text(), mode(draft.parents[1])) == ("private", 0o700)
        with pytest.raises(FileExistsError):
            check_free(out)
        child.send_signal(signal.SIGKILL)
        child.wait()
    check_free(out)
    write_json(tmp_path / "b.json", 2)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["b.json", "out"]


def test_drafts_without_a_lock_are_swept_after_a_day(tmp_path):
    names = [".imkern-a.partial", ".imkern-b.partial", ".theirs.partial"]
    for name in names:
        (tmp_path / name).mkdir()
    for name in names[::2]:
        os.utime(tmp_path / name, (0, 0))
    write_json(tmp_path / "a.json", 1)
    assert sorted(os.listdir(tmp_path)) == [*names[1:], "a.json"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        with staged_text(pipe) as file:
            file.write("rows")
        assert (reader.read(), pipe.is_fifo()) == ("rows", True)


def test_json_holds_no_nan(tmp_path):
    write_json(path := tmp_path / "a.json", {"NaN": [float("nan"), -float("inf"), 0.1]})
    assert json.loads(path.read_text()) == {"NaN": [None, None, 0.1]}
