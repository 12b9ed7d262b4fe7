"""The scripts in benches run, at sizes too small to measure anything."""

import json

import imkern
from benches import gpu, serving
from tests.support import assert_exact, batch_of, run_python, tiny_model


def test_the_rivals_of_optimize_compute_the_same_thing():
    options = ("latency", "2x5", "--layers", "1", "--rounds", "1", "--rivals", "apply", "eager")
    (case,) = json.loads(run_python("benches/serving.py", *options, CUDA_VISIBLE_DEVICES=""))[
        "results"
    ]
    assert list(case["contenders"]) == ["optimize", "apply", "eager"]
    assert max(result["difference"] for result in case["contenders"].values()) < 1e-5


def test_the_functional_rival_is_the_default_connection():
    model, ids = tiny_model(), batch_of(4, 4)["input_ids"]
    got = serving.by_functional(model, serving.functional, ids)
    assert_exact({"h": got}, {"h": imkern.apply(model)(ids)[0]})


def test_the_gpu_command_records_how_each_part_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "SECONDS", 1)
    assert gpu.run({"a": ("a.log", "echo {out}")}, tmp_path) == 0
    parts = {"b": ("b.log", "false"), "c": ("c.log", "sleep 9"), "d": ("d.log", "no-such-program")}
    assert gpu.run(parts, tmp_path) == 1
    assert (tmp_path / "a.log").read_text() == f"{tmp_path}\n"
    assert json.loads((tmp_path / "status.json").read_text()) == {
        "format": 1,
        "a": "passed",
        "b": "failed",
        "c": "timed out",
        "d": "a program is missing",
    }
