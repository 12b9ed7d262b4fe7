"""benches/gpu.py and what it runs, as far as they go without a GPU."""

import json
import os
import shlex
import shutil
import tarfile
import tomllib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benches import gpu, gpu_report, rivals, targets
from benches.gpu import Part
from imkern import IMConfig
from imkern.tools.bench.contenders import Contender
from tests.judging import ROOT, assert_exact, run_python
from tests.support import batch_of, tiny_model


def test_a_run_survives_its_parts_and_leaves_one_archive(tmp_path):
    parts = {
        "timing.json": Part("sh -c 'echo 1; echo 2 >&2'", alone=True),
        "a.log": Part("false"),
        "b.log": Part("no-such-program"),
        "c.log": Part("true", needs=("no_such_module",)),
        "d.log": Part("sh -c 'pwd; sleep 60'", seconds=1),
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


def test_a_part_keeps_the_packages_that_were_carried(tmp_path, monkeypatch):
    (tmp_path / "carried.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["absent", "."]))
    part = Part(f"{gpu.PYTHON} -c 'import carried, benches'")
    assert gpu.run("check", {"a.log": part}, "card", tmp_path) == 0


def test_a_figure_is_shown_and_kept_before_its_part_ends(tmp_path, capsys):
    times = {"imkern, graph": {"median_s": 0.0004}}
    case = {"format": 1, "name": "stock, one", "shape": [1, 128], "contenders": times, "failed": {}}
    (tmp_path / "case").write_text(json.dumps(case) + "\n")
    waiting = f"until [ -e {tmp_path}/card-check.tar.gz ]; do sleep 0.1; done"
    part = Part(f"sh -c 'cat {tmp_path / 'case'}; {waiting}'", seconds=30, alone=True)
    assert gpu.run("check", {"table-stock.json": part}, "card", tmp_path) == 0
    before_the_end = capsys.readouterr().out.partition("table-stock.json: passed")[0]
    assert "| stock | 1 × 128 | 0.400 |" in before_the_end
    assert "in ms | ≤ 0.25 | 0.40, missed |" in before_the_end


# imkern's own dependencies, but for those that come with torch, transformers and pytest.
ONLY_FOUR_PACKAGES = """
import importlib, sys
absent = "accelerate chardet confusable_homoglyphs datasets matplotlib ninja openpyxl osqp peft"
absent += " pyarrow pybind11 scipy symspellpy hypothesis psutil pandas sklearn"
sys.modules.update(dict.fromkeys([*absent.split(), "sentence_transformers"]))
import tests.conftest
for name in sys.argv[1:]:
    importlib.import_module(name)
from benches import targets
sizes = [f"--{name}=1" for name in ("rounds", "layers", "heads", "batch", "length")]
sys.exit(targets.main(["table", "--models=stock", "--backend=torch", "--compiler=eager", *sizes]))
"""


def test_the_check_needs_only_torch_triton_transformers_and_pytest():
    pytest.importorskip("triton")
    parts = [part for part in gpu.runs()["check"].values() if not part.needs]
    files = {word for part in parts for word in part.command.split() if word.endswith(".py")}
    modules = [file.removesuffix(".py").replace("/", ".") for file in files]
    assert len(modules) > 4
    lines = run_python("-c", ONLY_FOUR_PACKAGES, "benches.tiles", *modules).splitlines()
    assert set(json.loads(lines[-1])["contenders"]) == {
        "imkern",
        "int8",
        "eager",
        "eager, graph",
        "compile, graph",
    }


@pytest.mark.parametrize(
    ("family", "config"),
    [("bert", rivals.CONFIG), ("bert", IMConfig(layers=[1], steps=6)), ("deberta-v2", None)],
)
def test_a_rival_is_the_eager_model_and_can_be_captured(family, config):
    class NoHost(TorchDispatchMode):
        """The meta device has no values to wait for. A scalar may stay on the host."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            copies = op.overloadpacket.__name__ == "_to_copy" and args[0].device != result.device
            assert not copies, "a copy from the host"
            return result

    options = {} if config else targets.DEBERTA_V3
    model, batch = tiny_model(family, **options), batch_of(6, 3)
    with torch.no_grad():
        got = rivals.functional(model, config)(batch) * batch["attention_mask"][..., None]
        assert_exact({"h": got}, {"h": rivals.eager(model, config)(batch)})
        run, ids = rivals.functional(model.to("meta"), config), batch["input_ids"].to("meta")
        with NoHost():
            run({"input_ids": ids})


def test_the_training_rival_has_the_loops_gradients_and_dropout():
    model, batch = tiny_model(layers=1).train(), batch_of(6, 3)
    expected = Contender(model, rivals.CONFIG)(batch, True)["gradients"]
    rival = rivals.functional(model)
    # `Contender` calls the model and reads its parameters.
    model.forward = lambda **given: (rival(given),)
    got = Contender(model)(batch, True)["gradients"]
    assert_exact(*({"all": torch.cat([*map(torch.flatten, own)])} for own in (got, expected)))
    for site in "hidden_dropout_prob", "attention_probs_dropout_prob":
        setattr(model.config, site, 0.1)
        assert not torch.equal(rival(batch), rival(batch))
        setattr(model.config, site, 0.0)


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
    for part in ("table", "training", "repair"):
        words = [part, "--length=8", "--compiler=eager", *sizes, "--models", "polyak", "stock"]
        words += ["--rows", "2", "6"]
        assert targets.main(words) == 0
        (tmp_path / part).write_text(capsys.readouterr().out + '{"cut short')
        parts[f"{part}.json"] = Part(f"cat {tmp_path / part}")
    figures = {"share": 0.9, "request_ratio": 2, "text_ratio": 1, "batches_waited": 1}
    (tmp_path / "server").write_text(json.dumps({"format": 1} | figures, indent=1))
    parts |= {
        f"server-{name}.json": Part(f"cat {tmp_path / 'server'}") for name in ("card", "cost")
    }
    best = {
        "format": 1,
        "architecture": 90,
        "name": "product large",
        "best": [[64, 32, 64, 4, 4, 1, 1, "tma"]],
    }
    (tmp_path / "best").write_text(json.dumps(best))
    gpu.run("check", parts | {"tiles.json": Part(f"cat {tmp_path / 'best'}")}, "card", tmp_path)
    before = tomllib.loads(gpu_report.TILES.read_text())
    gpu_report.report([tmp_path / "card-check.tar.gz"])
    after, page = tomllib.loads(gpu_report.TILES.read_text()), gpu_report.PAGE.read_text("utf-8")
    assert after["default"] == before["default"]
    assert after["sm_90"]["product large"] == best["best"]
    assert "| polyak | 1 × 8 | " in page
    printed = gpu_report.so_far(tmp_path / "card")
    missing = [line for line in printed.splitlines() if "not measured" in line]
    needs_a_card = {gpu_report.GRAPH, "int8, graph"}
    assert len(missing) == sum(bool(needs_a_card & {*own}) for own in gpu_report.TARGETS.values())
    assert "engine's rate | ≥ 0.8 | 0.90 |" in printed
    gpu.run("check", {"training.json": Part("false")}, "card", tmp_path)
    gpu_report.report([tmp_path / "card-check.tar.gz"])
    endings = json.loads((tmp_path / "card" / "status-check.json").read_text())["parts"]
    assert (endings["training.json"], endings["table.json"]) == ("failed", "passed")
    gpu.run("check", parts, gpu_report.REHEARSAL, tmp_path)
    with pytest.raises(SystemExit, match="says nothing of a GPU"):
        gpu_report.report([tmp_path / "rehearsal-check.tar.gz"])


def test_the_search_passes_over_a_tile_that_gives_another_answer(monkeypatch):
    pytest.importorskip("triton")
    from benches import tiles

    def call():
        return torch.tensor([1.0 + (tiles.tiles.tiles("attention vjp", 90)[0] == (16,))])

    monkeypatch.setattr(tiles.launch, "architecture", lambda device: 90)
    assert list(tiles.search("attention vjp", call, [[16], [32]], lambda call: 1.0)) == [
        (1.0, [32])
    ]


def test_the_search_keeps_the_few_tiles_that_gain_and_that_every_job_can_take():
    pytest.importorskip("triton")
    from benches import tiles

    first = {"cublas": 10.0, (1,): 8.0, (2,): 12.0, (3,): 7.99, (4,): 7.0}
    second = {"cublas": 10.0, (1,): 11.0, (2,): 9.0, (3,): 11.0}
    assert tiles.fewest([first, second]) == [(3,), (2,)]


def test_the_search_keeps_a_tile_for_long_texts_behind_one_for_whole_texts():
    pytest.importorskip("triton")
    from benches import tiles

    found = [(3.0, [64]), (1.0, [128, "whole"]), (2.0, [32])]
    assert tiles.best_of_each_style(found) == [[128, "whole"], [32]]
