"""The scripts in benches run, at sizes too small to measure anything."""

import json
from itertools import product
from types import SimpleNamespace

import pytest
import torch

import imkern
from benches import frozen, limits, pages, race, rivals, training
from imkern.runtime.engine import PRECISIONS
from imkern.tools.bench import timing
from tests.judging import assert_exact, run_python
from tests.support import batch_of, clone, save, sentences, tiny_classifier, tiny_model


@pytest.mark.parametrize("rival", [rivals.eager, rivals.functional])
@pytest.mark.parametrize("order", [lambda run: run, rivals.by_length], ids=["as given", "sorted"])
@torch.no_grad()
def test_the_rivals_compute_the_default_connection(rival, order):
    model, batch = tiny_model(), batch_of(4, 7, 2, 7, 1)
    real, expected = (
        batch["attention_mask"].bool(),
        imkern.apply(clone(model), rivals.CONFIG)(**batch)[0],
    )
    assert_exact({"h": order(rival(model))(batch)[real]}, {"h": expected[real]})


def test_a_lead_is_the_least_of_the_runs_over_the_fastest_rival_of_its_width():
    times = {
        "imkern, int16": [1, 2, 1],
        "imkern, bf16": [1, 1, 1],
        "a, bf16": [4, 3, 9],
        "b, fp16, fused": [2, 8, 5],
        "b, int8, with bf16": [1, 1, 1],
    }
    others = race.rivals_of("imkern, int16", times)
    assert others == ["a, bf16", "b, fp16, fused"]
    assert race.least_lead(times, "imkern, int16", others) == 1.5


def test_only_close_contenders_take_more_turns_until_the_time_is_spent(monkeypatch):
    seconds = {"imkern, fp32": 9, "imkern, fp32, recipe": 9, "a, fp32": 4, "b, fp32": 5}
    seconds |= {"c, fp32": 6, "c, int8": 7}
    taken = []

    def now():
        return sum(map(seconds.get, taken))

    for module in race, timing:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=now, perf_counter=now))
    monkeypatch.setattr(race, "turn", lambda name: taken.append(name) or seconds[name])
    monkeypatch.setattr(race, "peak_gflops", lambda: 100)
    cases = {"1x16": {name: name for name in seconds}}
    found = race.race(cases, runs=2, deadline=190, once=["imkern, fp32, recipe"])
    assert [taken.count(name) for name in seconds] == [6, 2, 6, 6, 2, 6]
    assert found["peak_gflops"] == [100, 100]
    assert race.milliseconds_of(found)["1x16"]["b, fp32"] == [5000, 5000]


def test_a_prepared_rival_is_timed_beside_each_precision(tmp_path, monkeypatch):
    save(tiny_classifier(), tmp_path / "model")
    for task, split in product(("sst2", "rte"), ("train", "dev")):
        (tmp_path / task).mkdir(exist_ok=True)
        (tmp_path / task / f"{split}.tsv").write_text("\n".join(["sentence", *sentences(8)]))
    monkeypatch.setattr(frozen, "MODELS", {"Tiny": (str(tmp_path / "model"), 1)})
    monkeypatch.setattr(frozen, "CALIBRATION", ["2xrte"])
    monkeypatch.setattr(race, "keep_freed_memory", lambda: None)  # it would outlast the test
    monkeypatch.setattr(race, "TURN_SECONDS", 1e-9)
    words = [str(tmp_path), str(tmp_path / "cache"), "--runtimes", "onnxruntime"]
    frozen.main([*words, "--prepare"])
    words += ["--shapes=8xsst2", "--runs=2", "--seconds=0", f"--out={tmp_path}"]
    frozen.main(words)
    record = json.loads((tmp_path / "frozen-tiny.json").read_text())
    errors, times = record["errors"], race.milliseconds_of(record)["8xsst2"]
    assert max(errors["imkern, fp32"], errors["onnxruntime, fp32, fused"]) < 1e-5
    assert 1e-5 < errors["onnxruntime, int8"] < 0.1
    assert {f"imkern, {precision}, classifier" for precision in PRECISIONS} < {*times}
    assert {len(runs) for runs in (*times.values(), record["peak_gflops"])} == {2}

    frozen.main(words, limits.compare)
    record = json.loads((tmp_path / "limits-tiny.json").read_text())
    times = race.milliseconds_of(record)[limits.SHORT]
    assert {"onnxruntime, int8", "imkern, int8, in cache", "imkern, int8, reading"} < {*times}
    for own in record["shares"]["8xsst2"].values():
        assert 0 < own["products"] < own["products"] + own["attention"] < 1


def test_training_runs_in_parts_that_join_one_record(tmp_path, monkeypatch):
    (tmp_path / "sst2").mkdir()
    rows = [f"{text}\t{number % 2}" for number, text in enumerate(sentences(12))]
    for split in "train", "dev":
        (tmp_path / "sst2" / f"{split}.tsv").write_text("\n".join(["sentence\tlabel", *rows]))
    folder = save(tiny_classifier(dropout=0.1, layers=1), tmp_path / "model")
    monkeypatch.setattr(training, "MODELS", {training.TUNED: folder})
    monkeypatch.setattr(training, "BATCH", 4)
    monkeypatch.setattr(race, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")  # so that it is put back
    assert pages.training_step() == "It has not been measured yet."
    words = [str(tmp_path), str(tmp_path), f"--out={tmp_path / pages.ZEN5}", "--runs=2", "--rivals"]
    training.main([*words, "--parts", "step"])
    training.main([*words, "--parts", "tuning", "--rows=8", "--seeds=2"])
    training.main([*words, "--parts", "step", "--precisions", "fp32"])
    fp32, bf16, *tunings = (case["contenders"] for case in pages.read("training")["cases"])
    assert fp32["imkern"]["gradient_error"] < 1e-5 < bf16["imkern"]["gradient_error"] < 0.1
    assert {len(own["samples_s"]) for own in fp32.values()} == {2}
    assert [own["imkern"]["runs"] for own in tunings] == [2, 2]
    assert [table().count("\n") for table in (pages.training_step, pages.fine_tuning)] == [3, 3]


def test_the_one_entry_lists_the_scripts():
    listed = {line.split()[0] for line in run_python("-m", "benches").splitlines()}
    assert {"frozen", "pages", "training"} <= listed
    assert "race" not in listed


def test_a_suite_saves_a_versioned_record_with_every_contender(tmp_path):
    suite, path = "benches/test_kernels.py::test_product[apply-16]", tmp_path / "kernels.json"
    options = "--rounds=2", f"--record={path}"
    run_python("-m", "pytest", suite, *options)
    record = json.loads(path.read_text())
    assert list(record) == ["format", "hardware", "threads", "versions", "cases"]
    assert record["versions"]["torch"] == torch.__version__
    assert [record["cases"][0]["contenders"][name]["runs"] for name in ("imkern", "torch")] == [
        2,
        2,
    ]


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_manuals_tables_are_those_of_the_results(page):
    assert "<!-- end -->" in page.read_text()
    assert pages.filled(page) == page.read_text(), "run python -m benches.pages"
