"""A wheel of the checkout, used from another folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import imkern
from benches import first_answer
from imkern.runtime.compiled import extensions, native
from tests.commands.serving import Caller
from tests.judging import ROOT, run_python
from tests.support import save, tiny_classifier, tiny_model, write_rows
from tests.warp.cases import problem

NO_COMPILER = {"CXX": "absent", "IMKERN_CACHE": None}
FILTER = ROOT / "tests" / "stored" / "format5" / "filter"  # it is hardened and repaired


def install(folder, **variables):
    for name in ("imkern", "csrc", "requirements"):
        shutil.copytree(ROOT / name, folder / "source" / name)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    alone = ("--no-deps", "--no-index", "--no-build-isolation")
    run_python("-m", "pip", "wheel", *alone, "--wheel-dir", folder, folder / "source", **variables)
    (wheel,) = folder.glob("*.whl")
    assert "none-any" not in wheel.name
    run_python("-m", "pip", "install", *alone, "--target", folder / "site", wheel)
    shutil.rmtree(folder / "source")
    return folder / "site"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel"), IMKERN_CACHE=str(native.cache_root()))


def without_a_compiler(site, folder, script, **variables):
    variables |= {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": "", "PATH": "", "CXX": ""}
    variables = os.environ | variables | {"IMKERN_CACHE": str(folder / "cache")}
    start = f"import imkern.cli; assert imkern.cli.__file__.startswith({str(site)!r})\n"
    command = [sys.executable, "-c", start + script]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def test_it_holds_every_file(installed):
    def files(folder):
        return {f.relative_to(folder) for f in folder.rglob("*.*") if f.suffix != ".pyc"}

    sources = {"csrc" / file for file in files(ROOT / "csrc")}
    built = {Path("prebuilt", extension.filename) for extension in extensions.for_wheel()}
    assert files(installed / "imkern") == files(ROOT / "imkern") | sources | built


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_an_older_processor_gets_its_own_kernels(installed, tmp_path, capability):
    if capability == "avx2" and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("This processor lacks AVX2.")
    script = """if True:
        import torch
        from imkern.cli.doctor import _try
        from imkern.runtime.compiled.processor import library
        from imkern.runtime.text.learning import learn
        spelling = learn([("a fine film",)], [])
        print(library().__name__, _try("cpu", torch.device("cpu")), spelling.correct("t3rr1ble"))
    """
    done = without_a_compiler(installed, tmp_path, script, ATEN_CPU_CAPABILITY=capability)
    assert done.stdout == f"imkern_{capability.replace('default', 'baseline')} works terrible\n"
    assert not (tmp_path / "cache").exists()


def test_a_build_that_cannot_compile_fails(tmp_path):
    with pytest.raises(AssertionError, match="set IMKERN_ALLOW_UNCOMPILED=1"):
        install(tmp_path, **NO_COMPILER)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_it_runs_the_benchmark_and_a_repair(installed, tmp_path, backend):
    """A wheel that was built with no compiler falls back, and says so."""
    going_on = NO_COMPILER | {"IMKERN_ALLOW_UNCOMPILED": "1"}
    site = installed if backend == "cpu" else install(tmp_path, **going_on)
    torch.manual_seed(0)
    save(model := tiny_classifier(), tmp_path / "model")
    for name, rows in zip(("wrong", "right"), problem(model), strict=True):
        write_rows(tmp_path / f"{name}.jsonl", rows)
    script = """if True:
        for line in (
            "bench model --batch-sizes 1 --lengths 8 --rounds 1 --seconds 0 --json",
            "repair model --repair wrong.jsonl --remain right.jsonl --out fixed",
            "verify fixed",
        ):
            assert imkern.cli.main(line.split()) == 0
    """
    done = without_a_compiler(site, tmp_path, script)
    assert json.JSONDecoder().raw_decode(done.stdout)[0]["backend"] == backend
    assert ("no C++ compiler" in done.stderr) == (backend == "torch")


@pytest.fixture(scope="module")
def slim(installed, tmp_path_factory):
    """Starts the Python of a fresh environment that was installed as the manual says."""
    folder = tmp_path_factory.mktemp("slim")
    python = first_answer.environment(folder / "venv", "--no-compile", "-r", first_answer.SLIM)
    first_answer.pip(python, "install", "--no-deps", *installed.parent.glob("*.whl"))
    assert first_answer.megabytes(folder) < 250
    variables = os.environ | {"PATH": "", "CXX": "", "IMKERN_CACHE": str(folder / "cache")}

    def start(*words):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        command = python, "-I", *words
        return subprocess.Popen(command, cwd=folder, env=variables, text=True, **pipes)

    return start


def printed(process):
    out, log = process.communicate(timeout=120)
    assert process.returncode == 0, (out + log)[-3000:]
    return out


@pytest.mark.pretrained
def test_the_slim_install_loads_predicts_and_serves(slim, tmp_path):
    stored = json.loads(FILTER.with_name("answers.json").read_text())
    texts, labels = ([answer[key] for answer in stored] for key in ("text", "label"))
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    found = json.loads(printed(slim("-m", "imkern", "predict", FILTER, rows, "--json")))
    assert [answer["label"] for answer in found["predictions"]] == labels
    with slim("-m", "imkern", "serve", FILTER, "--port", "0") as process:
        try:
            ready = process.stdout.readline()
            assert ready, process.stderr.read()
            site = Caller(int(ready.rsplit(":", 1)[1]))
            served = site.ok("/predict", inputs=[[text] for text in texts])
            assert site.ok("/info")["imkern"]["certificate"] == "verified"
        finally:
            process.terminate()
    assert [scores[0]["label"] for scores in served] == labels
    folder = save(tiny_model(dtype=torch.float32), tmp_path / "encoder")
    script = f"import imkern; print(imkern.load({folder!r}, 'int8').embed(['a film']).tolist())"
    expected = imkern.load(folder, "int8", "cpu").embed(["a film"])
    assert json.loads(printed(slim("-c", script))) == [pytest.approx(expected[0], abs=1e-5)]


@pytest.mark.pretrained
def test_what_the_slim_install_lacks_is_named(slim, tmp_path):
    model = save(tiny_classifier(), tmp_path / "model")
    encoder = save(tiny_model(dtype=torch.float32), tmp_path / "encoder")
    unknown = tiny_model("squeezebert", dtype=torch.float32, embedding_size=24)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a film", "label": 0}])
    lines = [
        f"bench {model} --mode training",
        f"diagnose {model}",
        f"eval {model} {rows}",
        f"export {model} --out new",
        f"harden {model} {rows} --out new",
        f"repair {model} --repair {rows} --out new",
        f"train {model} {rows} --out new",
        f"verify {FILTER}",
        f"serve {model} --port 0 --device cuda",
        f"predict {encoder} {rows} --out new.parquet",
        "doctor",
    ]
    calls = [
        "imkern.apply",
        "import imkern.auto",
        f"imkern.load({model!r}, device='cuda')",
        f"imkern.load({save(unknown, tmp_path / 'unknown')!r})",
    ]
    script = f"""if True:
        import sys, imkern.cli
        sys.stderr = sys.stdout
        for line in {lines}:
            assert imkern.cli.main(line.split()) == 1, line
        for call in {calls}:
            try:
                exec(call)
            except imkern.ImkernError as error:
                print(error)
    """
    said = printed(slim("-c", script))
    assert said.count('run: pip install ".') == len(lines) + len(calls), said
