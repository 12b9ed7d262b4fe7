"""`imkern build`, `imkern doctor`, and the cache that they share with every first call."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest
import torch

from imkern.cli import main
from imkern.on_torch.kernels import cpu
from imkern.runtime.compiled.processor import own_target
from tests.judging import ROOT, run_python
from tests.support import tiny_classifier

# Builds one source with a compiler that notes each call, and can be made to hang.
BUILD = """
import sys
from pathlib import Path
from imkern.runtime.compiled.native import Command, Extension, cxx
Extension("one", [("one.cpp", Command(cxx, ()))], Command(cxx, ()), Path(sys.argv[1])).build()
"""


@pytest.fixture
def start_build(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "one.cpp").write_text("int one = 1;")
    (compiler := tmp_path / "compiler").write_text(
        f'#!/bin/sh\necho call >> {tmp_path}/calls\nsleep "$PAUSE"\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)

    def start(pause):
        variables = {"CXX": str(compiler), "IMKERN_CACHE": str(tmp_path / "cache"), "PAUSE": pause}
        command = [sys.executable, "-c", BUILD, tmp_path / "src"]
        return subprocess.Popen(command, cwd=ROOT, env=os.environ | variables)

    return start


def test_two_processes_share_one_build(start_build, tmp_path):
    assert [build.wait() for build in [start_build("1"), start_build("1")]] == [0, 0]
    assert (tmp_path / "calls").read_text().count("call") == 2  # one compile, and one link


def test_a_killed_build_does_not_block_the_next(start_build, tmp_path):
    build = start_build("5")
    while not (tmp_path / "calls").exists():
        assert build.poll() is None
        time.sleep(0.05)
    build.send_signal(signal.SIGKILL)
    build.wait()
    assert not list(tmp_path.glob("cache/*/*.so"))
    assert start_build("0").wait(timeout=120) == 0
    assert len(list(tmp_path.glob("cache/*/*.so"))) == 1


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_what_was_built_loads_with_no_compiler_and_writes_nothing(capsys, tmp_path):
    assert main(["build", "--arch", own_target(), "--json"]) == 0
    built = json.loads(capsys.readouterr().out)["built"]
    assert [one["backend"] for one in built] == ["cpu", "text"]
    for folder in (Path(one["path"]).parent for one in built):
        shutil.copytree(folder, tmp_path / folder.name)
    before = stamps(tmp_path)
    report = run_python(
        "-m", "imkern", "doctor", "--json", IMKERN_CACHE=str(tmp_path), CXX="absent"
    )
    assert next(iter(json.loads(report)["devices"].values()))["cpu"] == "works"
    assert stamps(tmp_path) == before


FEW_TILES = """
import sys
from imkern.on_torch.kernels.triton.tiles import TABLE
TABLE.pop("sm_90")
for name, tiles in (table := TABLE["default"]).items():
    table[name] = table["product up to 128"][:1] if "product" in name else tiles[:1]
"""


def test_tritons_kernels_are_built_for_any_later_shape_and_need_no_compiler(tmp_path):
    pytest.importorskip("triton")
    tiny_classifier(hidden=64, inner=64, dtype=torch.bfloat16).save_pretrained(tmp_path / "model")
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "TRITON_INTERPRET": None}
    variables["TRITON_LIBCUDA_PATH"] = str(tmp_path / "driver")
    options = ("--arch", "sm_90", "--backend", "triton", "--backward", "first_order")
    options += ("--solver", "anderson")
    build = FEW_TILES + "from imkern.cli import main; sys.exit(main(sys.argv[1:]))"
    assert "sm_90" in run_python("-c", build, "build", tmp_path / "model", *options, **variables)
    before = stamps(tmp_path / "cache")
    assert any(path.name.startswith("cuda_utils") for path in before)
    built = {path.stem for path in before if path.suffix == ".cubin"}
    assert {"forward", "vjp", "_product", "_embed", "_pool"} <= built
    later = """
import torch, imkern
from imkern.on_torch.autograd import first_use
from imkern.on_torch.engine import choices
from imkern.on_torch.engine import graphs
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.runtime.engine.spec import outline
from imkern.runtime.folders import checkpoint, folder
from imkern.on_transformers import dry_run
from imkern.on_transformers import folders
from imkern.on_torch.kernels import triton as kernels
from imkern.on_torch.kernels.triton.ahead import build_launchers, compiling_for
meta = torch.device("meta")
saved = checkpoint.read_checkpoint(sys.argv[1], "ForSequenceClassification", meta)
shapes, tensors = outline(saved.spec)
with compiling_for(90) as compiled:
    recipe = imkern.IMConfig.recipe()
    config = folders.read_config(folder.Folder.open(sys.argv[1]))[0]
    dry_run.trace_layers(config, recipe, torch.bfloat16, first_use.forward, [(3, 5)])
    for number in range(2):  # as a graph launches them, on inputs that share a buffer
        run = Interpreter(tensors, kernels, torch.bfloat16, meta, choices.nth_candidate(number))
        lazy = graphs.Graphs(run.plan(shapes), run.run, meta, (8, 32), False, None)
        lazy._work(graphs.bucket_for(15, 3, 5, False))
    build_launchers(compiled)
"""
    # CC is Triton's compiler.
    run_python("-c", FEW_TILES + later, tmp_path / "model", CC="false", **variables)
    assert not (tmp_path / "driver").exists()
    assert stamps(tmp_path / "cache") == before


@pytest.mark.parametrize("arch", ["sm_70", "90", "neon"])
def test_an_unknown_architecture_is_named(capsys, arch):
    assert main(["build", "--arch", arch]) == 1
    assert f"--arch {arch!r}" in capsys.readouterr().err


def test_doctor_says_what_works_and_why_the_rest_does_not(capsys):
    assert main(["doctor"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"torch works", "cpu works", f"torch {metadata.version('torch')}"} <= set(lines)
    assert any("'cuda' back end cannot run on cpu" in line for line in lines)


def test_doctor_fails_if_a_back_end_that_should_work_does_not(capsys, monkeypatch):
    monkeypatch.setattr(cpu, "attention_vjp", lambda qkv, *_: 0 * qkv)
    assert main(["doctor", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["broken"] == ["cpu on cpu"]
    assert "gives a wrong answer" in next(iter(report["devices"].values()))["cpu"]
