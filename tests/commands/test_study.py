"""`imkern study`."""

import json
import shutil
from itertools import product

import pytest
import torch

from imkern.runtime.text.decoder import Decoder
from imkern.tools.study import report
from imkern.tools.study.grid import read_grid
from tests.commands.cases import reviews, write_csv
from tests.support import command, save, tiny_model

GRID = """format = 1
[defaults]
model = "{model}"
task = "sst2"
epochs = 1
attack_rows = 2
[[table]]
title = "Settings"
seed = [0, 1]
setting = ["stock", "anderson"]
[[table]]
title = "Settings"
setting = "paper"
lr = 1e9
"""


def study(folder, grid):
    """The command's words."""
    data = folder / "data"
    for name in "sst2", "advglue":
        (data / name).mkdir(parents=True)
    write_csv(data / "sst2/train.tsv", reviews(16), delimiter="\t")
    write_csv(data / "sst2/dev.tsv", reviews(10, seed=1), delimiter="\t")
    attacked = {"sst2": [{"sentence": "a fine film", "label": 1, "method": "T3"}]}
    (data / "advglue/dev_ann.json").write_text(json.dumps(attacked))
    model = save(tiny_model(dtype=torch.float32), folder / "model")
    (folder / "grid.toml").write_text(grid.format(model=model))
    return "study", folder / "grid.toml", "--data", data, "--out", folder / "out", "--json"


def test_a_study_saves_predictions_records_divergence_and_resumes(tmp_path, capsys):
    words, data, out = study(tmp_path, GRID), tmp_path / "data", tmp_path / "out"
    first = json.loads(command(capsys, *words)[1])
    stock, anderson, paper = first["tables"][0]["lines"]
    assert [(line["finished"], line["diverged"]) for line in (stock, paper)] == [(2, 0), (1, 1)]
    (path,) = out.glob("runs/sst2-anderson-1-*")
    run = json.loads(path.read_text())
    dev = run["predictions"]["dev"]
    assert (dev["row"], dev["label"]) == ([*range(10)], [0, 1] * 5)
    right = sum(a == b for a, b in zip(dev["label"], dev["prediction"], strict=True))
    assert anderson["accuracy"]["dev"]["1"] == right / 10
    assert 0 < run["residual"] < 1
    assert "1 diverged" in (out / "report.md").read_text()

    path.unlink()
    _, printed, said = command(capsys, *words)
    assert (json.loads(printed), said.count("Run ")) == (first, 1)
    save(tiny_model(dtype=torch.float32), tmp_path / "model")
    assert "whose files have changed" in command(capsys, *words)[2]
    write_csv(data / "sst2/dev.tsv", reviews(10, seed=2), delimiter="\t")
    assert "on other data" in command(capsys, *words)[2]


def test_lists_of_layers_flops_attacks_and_the_average_over_tasks(tmp_path, capsys):
    table = 'task = ["sst2", "other"]\nsteps = 2\nlayers = [[1], [0, 1]]'
    words = study(tmp_path, GRID.partition("seed =")[0] + table)
    shutil.copytree(tmp_path / "data/sst2", tmp_path / "data/other")
    write_csv(tmp_path / "data/other/dev.tsv", reviews(7, seed=4), delimiter="\t")
    sst2, other, average = (t["lines"] for t in json.loads(command(capsys, *words)[1])["tables"])
    one_pass = 2 * (4 * 24 * 24 + 2 * 24 * 40)
    assert [line["flops"] / one_pass for line in sst2] == [1 + 3, 3 + 3]
    assert [(line["by_method"].keys(), line["by_method"]["T3"][0]) for line in sst2] == [
        ({"T3"}, 1)
    ] * 2
    for lines in zip(sst2, other, average, strict=True):
        first, second, mean = (line["accuracy"]["dev"]["0"] for line in lines)
        assert mean == (first + second) / 2 != first
    assert not average[0]["accuracy"]["advglue"]  # one task has none


def test_spelling_is_a_line_of_its_own_and_is_attacked(tmp_path, capsys, monkeypatch):
    corrected, correct = [], Decoder.correct
    monkeypatch.setattr(Decoder, "correct", lambda *given: corrected.append(1) or correct(*given))
    grid = GRID.partition("seed =")[0] + 'setting = "stock"\nspelling = [false, true]'
    (table,) = json.loads(command(capsys, *study(tmp_path, grid))[1])["tables"]
    assert [line["name"] for line in table["lines"]] == ["stock", "stock, spelling"]
    assert len(corrected) > 10 + 1 + 2  # the dev rows, AdvGLUE's, and the attacked ones unchanged


def test_runs_in_bf16_and_in_fp32_share_a_process(tmp_path, capsys):
    grid = GRID.partition("seed =")[0] + "bf16 = [true, false]"
    assert command(capsys, *study(tmp_path, grid))[0] == 0
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("out/runs/*")]
    low, full = sorted(runs, key=lambda run: not run["cell"]["training"]["bf16"])
    assert 0 < abs(low["training"]["loss"] - full["training"]["loss"]) < 0.05
    assert low["residual"] == pytest.approx(full["residual"], rel=0.05)  # both are scored in fp32


def test_the_grid_for_bert_has_three_seeds_of_three_settings_on_two_tasks():
    (cells,) = read_grid("bert").values()
    found = {(cell.task, cell.setting, cell.training.seed, cell.training.rows) for cell in cells}
    assert found == {*product(("sst2", "qqp"), ("stock", "anderson", "paper"), range(3), [500])}


def test_a_line_with_a_list_of_layers_is_not_also_said_to_have_all(tmp_path):
    lines = report.tabulate(read_grid("bert"), tmp_path)["tables"][0]["lines"]
    assert [line["name"] for line in lines if line["name"].startswith("paper")] == [
        "paper, layers=(3, 4, 5)",
        "paper, layers=(3, 4, 5), first_order",
    ]


@pytest.mark.parametrize("name", ["small", "full"])
def test_the_supplied_grids_cover_the_papers_comparisons(name):
    cells = [cell for cells in read_grid(name).values() for cell in cells]
    runs = [cell.training for cell in cells]
    settings = {"stock", "explicit", "paper", "equation9", "polyak", "anderson", "exact"}
    assert {cell.setting for cell in cells} == settings
    assert {run.connection.steps for run in runs if run.connection} >= {1, 5, 10, 15}
    assert {run.rows for run in runs} >= {500, 1000}
    assert len({(run.adversary, run.connection is None) for run in runs}) == 8
    assert len({(cell.spelling, cell.training.connection is None) for cell in cells}) == 4
    papers = [cell.training.connection for cell in cells if cell.setting == "paper"]
    assert {(one.backward, one.layers) for one in papers} >= {
        ("first_order", None),
        ("first_order", (3, 4, 5)),
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", r"\['epoch'\] are unknown"),
        ('"paper"', '"Paper"', "setting='Paper'"),
        ('"sst2"', '"../sst2"', "plain name"),
        ("format = 1", "format = 3", "upgrade imkern"),
        ("[0, 1]", "[0, 1", "not TOML"),
        ("[0, 1]", "[]", "is empty"),
    ],
)
def test_a_bad_grid_says_why(tmp_path, old, new, message):
    (path := tmp_path / "grid.toml").write_text(GRID.replace(old, new))
    with pytest.raises(ValueError, match=message):
        read_grid(str(path))


def test_format_1_means_what_it_did_and_format_2_refuses_an_idle_lr(tmp_path):
    def cells(version, lines):
        table = f'format = {version}\n[[table]]\nmodel = "m"\ntask = "sst2"\n{lines}'
        (path := tmp_path / "grid.toml").write_text(table)
        return read_grid(str(path))["Table 1"]

    (old,), (new,) = cells(1, 'setting = "default"'), cells(2, 'setting = "polyak"')
    assert (old.name, old.training.connection.solver) == (new.name, "polyak")
    assert cells(1, "lr = 0.1")[0].training.connection.lr == 0.1
    for lines, message in ("lr = 0.1", "has no effect"), ('setting = "default"', "polyak"):
        with pytest.raises(ValueError, match=message):
            cells(2, lines)
