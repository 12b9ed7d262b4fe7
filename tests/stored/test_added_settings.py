"""A setting that a later release adds changes no name or fingerprint until it is used."""

import json
from dataclasses import dataclass

import pytest
import torch

import imkern
from imkern import IMConfig
from imkern.on_torch.autograd import ops
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.data.rows import read_rows
from imkern.runtime.folders import record
from imkern.runtime.folders.folder import Folder
from imkern.runtime.storage.formats import added
from imkern.tools.study import report
from imkern.tools.study.grid import Cell, read_grid
from imkern.tools.training.machine import Machine
from imkern.tools.training.run import TrainingRun, train_into
from imkern.tools.training.settings import Training
from tests.commands.cases import reviews
from tests.judging import ROOT
from tests.support import clone, save, tiny_classifier

EARLIER = 5


@dataclass(frozen=True)
class LaterConfig(IMConfig):
    novelty: int = added(7, before=EARLIER)


@dataclass(frozen=True)
class LaterTraining(Training):
    novelty: int = added(7, before=EARLIER)


@dataclass(frozen=True)
class LaterCell(Cell):
    novelty: int = added(7, before=EARLIER)


def cell(kind=Cell, training=None, **others):
    return kind(
        "model",
        "sst2",
        "polyak",
        None,
        9,
        training or Training(IMConfig(solver="polyak")),
        **others,
    )


@pytest.mark.parametrize(
    "later",
    [
        lambda value: cell(LaterCell, novelty=value),
        lambda value: cell(training=LaterTraining(IMConfig(solver="polyak"), novelty=value)),
        lambda value: cell(training=Training(LaterConfig(solver="polyak", novelty=value))),
    ],
    ids=["cell", "training", "connection"],
)
def test_a_study_runs_name(later):
    assert later(EARLIER).name == cell().name
    assert len({later(value).name for value in (EARLIER, 6, 7)}) == 3


def test_a_studys_lines_are_told_apart_by_it(tmp_path):
    cells = [
        cell(training=LaterTraining(IMConfig(solver="polyak"), novelty=value))
        for value in (EARLIER, 7)
    ]
    lines = report.tabulate({"Table": cells}, tmp_path)["tables"][0]["lines"]
    assert [line["name"].rpartition(", ")[2] for line in lines] == ["novelty=5", "novelty=7"]


def test_the_stored_study_runs_keep_their_names():
    tables = [cells for grid in ("small", "bert") for cells in read_grid(grid).values()]
    cells = {cell.name: cell for cells in tables for cell in cells}
    paths = list((ROOT / "benches/results/study/runs").iterdir())
    assert paths
    for path in paths:
        assert cells[path.stem].as_json() == json.loads(path.read_text())["cell"]


def test_a_fingerprint(monkeypatch):
    model = tiny_classifier()
    (now,) = fingerprints(imkern.apply(clone(model), IMConfig(solver="polyak")))
    monkeypatch.setattr(record, "IMConfig", LaterConfig)
    later = [
        fingerprints(imkern.apply(clone(model), LaterConfig(solver="polyak", novelty=value)))[0]
        for value in (EARLIER, 6, 7)
    ]
    assert (later[0], len(set(later))) == (now, 3)


@pytest.mark.parametrize(
    "later",
    [
        lambda value: LaterTraining(IMConfig(solver="polyak", steps=1), epochs=1, novelty=value),
        lambda value: Training(LaterConfig(solver="polyak", steps=1, novelty=value), epochs=1),
    ],
    ids=["training", "connection"],
)
def test_a_training_runs_identity(later, tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "IMConfig", LaterConfig)
    monkeypatch.setattr(record, "IMConfig", LaterConfig)
    base, rows = save(tiny_classifier(layers=1), tmp_path / "base"), read_rows(reviews(4), most=4)

    def train(settings, out):
        run = TrainingRun(Folder.open(base), rows, settings, Machine(torch.device("cpu")))
        return train_into(tmp_path / out, run)

    results = train(Training(IMConfig(solver="polyak", steps=1), epochs=1), "old")
    assert train(later(EARLIER), "old") == results  # with its seconds, so nothing ran again
    train(later(7), "new")
    for value, out in (7, "old"), (EARLIER, "new"), (6, "new"):
        with pytest.raises(ValueError, match=r"holds another run.*novelty"):
            train(later(value), out)
