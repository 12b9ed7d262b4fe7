"""benches/gpu.py and what it runs, as far as they go without a GPU."""

import json
import shlex
import shutil
import tarfile
import tomllib

import pytest
import torch

from benches import gpu, gpu_report, targets
from benches.gpu import Part
from tests.judging import ROOT


def test_a_run_survives_its_parts_and_leaves_one_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "SHARED_SECONDS", 1)
    parts = {
        "timing.json": Part("sh -c 'echo 1; echo 2 >&2'", alone=True),
        "a.log": Part("false"),
        "b.log": Part("no-such-program"),
        "c.log": Part("true", needs=("no_such_module",)),
        "d.log": Part("sh -c 'pwd; sleep 60'"),
    }
    assert gpu.run("check", parts, "card", tmp_path) == 1
    (archive,) = tmp_path.iterdir()
    with tarfile.open(archive) as tar:
        files = {name: tar.extractfile(name).read() for name in tar.getnames()}
    assert [files[name] for name in ("timing.json", "timing.log", "d.log")] == [
        b"1\n",
        b"2\n",
        b".\n",
    ]
    assert list(json.loads(files["status-check.json"])["parts"].values()) == [
        *("passed", "failed", "a program is missing", "skipped: needs no_such_module", "timed out")
    ]


def test_every_part_names_files_that_exist():
    words = [w for run in gpu.runs().values() for p in run.values() for w in shlex.split(p.command)]
    files = [w for w in words if w.startswith(("tests/", "benches/"))]
    files += [w.replace(".", "/") + ".py" for w in words if w.startswith("benches.")]
    assert files
    assert not [file for file in files if not (ROOT / file).exists()]


def test_the_page_is_that_of_the_results():
    assert gpu_report.filled() == gpu_report.PAGE.read_text("utf-8"), "run benches/gpu.py report"


def test_timings_and_tiles_reach_the_page_and_the_table(tmp_path, monkeypatch, capsys):
    for name in ("PAGE", "TILES"):
        monkeypatch.setattr(
            gpu_report, name, tmp_path / shutil.copy(vars(gpu_report)[name], tmp_path)
        )
    monkeypatch.setattr(gpu_report, "RESULTS", tmp_path)
    sizes, parts = [f"--{name}=1" for name in ("rounds", "layers", "heads", "batch")], {}
    for part in ("inference", "training", "stock"):
        targets.main([part, "--length=4", *sizes])
        (tmp_path / part).write_text(capsys.readouterr().out + '{"cut short')
        parts[f"{part}.json"] = Part(f"cat {tmp_path / part}")
    best = {"format": 1, "architecture": 90, "name": "product small", "best": [64, 32, 64, 4, 4]}
    (tmp_path / "best").write_text(json.dumps(best))
    gpu.run("check", parts | {"tiles.json": Part(f"cat {tmp_path / 'best'}")}, "card", tmp_path)
    before = tomllib.loads(gpu_report.TILES.read_text())
    gpu_report.report([tmp_path / "card-check.tar.gz"])
    after, page = tomllib.loads(gpu_report.TILES.read_text()), gpu_report.PAGE.read_text("utf-8")
    assert after["default"] == before["default"]
    assert after["sm_90"]["product small"] == best["best"]
    assert "| card | check | 4 of 4 |" in page
    assert "p99 over the median | ≤ 1.1 | 1.00 |" in page  # of one round
    assert page.count("not measured") == (0 if torch.cuda.is_available() else 3)


def test_the_search_passes_over_a_tile_that_gives_another_answer(monkeypatch):
    pytest.importorskip("triton")
    from benches import tiles

    def call():
        return torch.tensor([1.0 + (tiles.tiles.tile("product small", 90)[0] == 16)])

    monkeypatch.setattr(tiles.graphs, "replay_seconds", lambda call, device: 1.0)
    monkeypatch.setattr(tiles.launch, "architecture", lambda device: 90)
    assert list(tiles.search("product small", call, [[16], [32]])) == [(1.0, [32])]
