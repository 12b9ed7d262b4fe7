"""A wheel of the checkout, used from another folder."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.judging import ROOT, run_python
from tests.support import save, tiny_classifier, write_rows
from tests.warp.cases import problem


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("imkern", "csrc"):
        shutil.copytree(ROOT / name, folder / "source" / name)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    alone = ("--no-deps", "--no-index", "--no-build-isolation")
    run_python("-m", "pip", "wheel", *alone, "--wheel-dir", folder, folder / "source")
    run_python("-m", "pip", "install", *alone, "--target", folder / "site", *folder.glob("*.whl"))
    shutil.rmtree(folder / "source")
    return folder / "site"


def test_it_holds_every_file(installed):
    def files(folder):
        return {f.relative_to(folder) for f in folder.rglob("*.*") if f.suffix != ".pyc"}

    sources = {"csrc" / file for file in files(ROOT / "csrc")}
    assert files(installed / "imkern") == files(ROOT / "imkern") | sources


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_it_runs_the_benchmark_and_a_repair(installed, tmp_path, backend):
    variables = {"PYTHONPATH": str(installed), "CUDA_VISIBLE_DEVICES": ""}
    if backend == "torch":
        variables |= {"CXX": "no-such-compiler", "IMKERN_CACHE": str(tmp_path / "cache")}
    torch.manual_seed(0)
    save(model := tiny_classifier(), tmp_path / "model")
    for name, rows in zip(("wrong", "right"), problem(model), strict=True):
        write_rows(tmp_path / f"{name}.jsonl", rows)
    script = f"""if True:
        import imkern.cli
        assert imkern.cli.__file__.startswith({str(installed)!r})
        for line in (
            "bench model --batch-sizes 1 --lengths 8 --rounds 1 --seconds 0 --json",
            "repair model --repair wrong.jsonl --remain right.jsonl --out fixed",
            "verify fixed",
        ):
            assert imkern.cli.main(line.split()) == 0
    """
    command, variables = [sys.executable, "-c", script], os.environ | variables
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.JSONDecoder().raw_decode(done.stdout)[0]["backend"] == backend
    assert ("no-such-compiler" in done.stderr) == (backend == "torch")
