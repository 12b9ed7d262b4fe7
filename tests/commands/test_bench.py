"""`imkern bench`. These check what it measures and reports, never how fast anything is."""

import json
import re
import sys

import pytest
import torch

import imkern
from imkern.cli import main
from imkern.on_torch.kernels import cpu
from imkern.runtime.folders.families import position_limit
from imkern.tools.bench import contenders, meters, run
from imkern.tools.bench.contenders import Contender
from tests.judging import run_python
from tests.support import save, tiny_model

QUICK = ("--seconds", "0", "--device", "cpu")
SMALL = ("--batch-sizes", "2", "--solver", "polyak", "--steps", "2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(tiny_model(dtype=torch.float32), tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _no_onnxruntime(monkeypatch, request):
    """An export takes seconds, so one test has it."""
    if "every_contender" not in request.node.name:
        monkeypatch.setattr(contenders, "find_spec", lambda name: None)


@pytest.fixture
def bench(folder, capsys):
    def call(*options, model=folder):
        assert main(["bench", model, *QUICK, "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def test_with_no_model_one_screen_has_every_contender_in_every_case(folder, capsys, monkeypatch):
    monkeypatch.setattr("imkern.cli.options.DEFAULT_MODEL", folder)
    assert main(["bench", *QUICK]) == 0
    out = capsys.readouterr().out
    assert len(out.splitlines()) <= 24
    for words in "1 x 16", "1 x 128", "Training, 8 texts", "'cpu' back end":
        assert words in out
    recipe, unrolled = out.split("The unrolled gradient loop")
    assert ("solver=anderson" in recipe, "solver=polyak" in unrolled) == (True, True)

    def times(table):
        rows = (re.split(" {2,}", line) for line in table.splitlines())
        return {name: len(cells) for name, *cells in rows if cells and cells[0].endswith(" ms")}

    served = dict.fromkeys(("stock, imkern", "stock, onnxruntime"), 3)
    assert times(recipe) == dict.fromkeys(("imkern", "eager", "stock", "floor"), 4) | served
    assert times(unrolled) == dict.fromkeys(("imkern", "eager", "floor"), 2)


@pytest.mark.parametrize(("options", "most"), [((), 1e-5), (("--precision", "int8"), 0.1)])
def test_every_contender_for_the_stock_model_computes_it(bench, options, most):
    (case,) = bench(*SMALL, "--mode", "inference", *options)["cases"]
    apart = case["difference_from_stock"]
    assert apart.keys() == {"stock, imkern", "stock, onnxruntime"}
    assert all(most / 1000 < difference < most for difference in apart.values())


def test_a_grid_as_json(bench):
    record = bench("--batch-sizes", "1,3", "--lengths", "5,9", "--rounds", "3", "--layers", "1")
    assert (record["format"], record["config"]["layers"]) == (1, [1])
    assert [(case["training"], case["tokens"]) for case in record["cases"]] == [
        (training, tokens) for training in (False, True) for tokens in (5, 9, 15, 27)
    ]
    for case in record["cases"]:
        assert ("gradients" in case["difference_from_eager"]) == case["training"]
        for result in case["contenders"].values():
            assert result["runs"] == 3
            assert result["p99_s"] is None
            per_second = 3 / sum(result["samples_s"])
            assert result["tokens_per_s"] == pytest.approx(case["tokens"] * per_second)
            assert result["texts_per_s"] == pytest.approx(case["batch_size"] * per_second)


def test_a_model_gets_no_connections_unless_an_option_asks_for_them(bench):
    record = bench("--batch-sizes", "1", "--mode", "training")
    assert (record["config"]["steps"], "unrolled" in record) == (0, False)
    assert [*record["cases"][0]["contenders"]] == ["imkern", "eager", "floor"]
    config = bench("--batch-sizes", "1", "--mode", "inference", "--steps", "5")["config"]
    assert (config["solver"], config["layers"], config["steps"]) == ("anderson", None, 5)


def test_the_users_own_text(bench, tmp_path):
    (path := tmp_path / "mine.csv").write_text("id;review\n1;the film\n2;" + "a " * 500)
    (case,) = bench(*SMALL, "--mode", "inference", "--text", str(path), "--text-column", "review")[
        "cases"
    ]
    assert case["name"] == "Inference, 2 texts (164 tokens, padded to 2 x 160, 1 truncated)"


def test_a_saved_im_model_brings_its_settings(bench, tmp_path):
    model = imkern.apply(tiny_model(dtype=torch.float32), imkern.IMConfig.equation9())
    config = bench(*SMALL, model=save(model, tmp_path))["config"]
    assert (config["step_size"], config["steps"]) == (0.1, 2)


def test_contenders_take_turns_after_an_untimed_first_call(bench, monkeypatch):
    order, call = [], Contender.__call__

    def recorded(self, *args):
        order.append("e" if self.eager else "s" if not self.served else "i" if self.model else "f")
        return call(self, *args)

    monkeypatch.setattr(Contender, "__call__", recorded)
    bench(*SMALL, "--mode", "inference", "--rounds", "3")
    assert [sorted(order[start : start + 4]) for start in range(0, 20, 4)] == [[*"efis"]] * 4 + [[]]


def test_16_bits_are_judged_against_fp64(bench):
    (case,) = bench(*SMALL, "--mode", "training", "--dtype", "bf16")["cases"]
    assert case["difference_from_eager"]["gradients"] > 1e-3
    assert case["judged_on_one_step"]


@pytest.mark.parametrize(
    ("kernel", "kind"), [("gelu_vjp", "outputs"), ("gelu_vjp_tangent", "gradients")]
)
def test_a_wrong_kernel_is_never_timed(folder, capsys, monkeypatch, kernel, kind):
    right = getattr(cpu, kernel)
    monkeypatch.setattr(cpu, kernel, lambda *args: 1.5 * right(*args))
    monkeypatch.setattr(run, "floor_of", lambda *_: pytest.fail("timing began"))
    assert main(["bench", folder, *QUICK, *SMALL, "--mode", "training"]) == 1
    out, err = capsys.readouterr()
    assert f"imkern's {kind} are" in err
    assert not out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lengths", "161"], "range of 3 to 160"),
        (["--batch-sizes", "99999999", "--steps", "2"], "past the benchmark's limit"),
        (["--steps", "2", "--precision", "fp32,int8"], "in one --precision"),
        (["--layers", "7"], "out of range"),
        (["--steps", "-1"], "steps=-1"),
        (["--backend", "fast"], "backend='fast'"),
        (["--device", "cuda:99"], "no cuda:99"),
        (["--seconds", "nan"], "--seconds"),
        (["--text", "absent\x1b[2J.txt"], r"absent\x1b[2J.txt"),
    ],
)
def test_bad_input_gets_a_message(folder, capsys, options, message):
    assert main(["bench", folder, *QUICK, *options]) == 1
    assert message in capsys.readouterr().err


def test_a_folder_without_a_tokenizer_is_refused(tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path)
    assert main(["bench", str(tmp_path)]) == 1
    assert "tokenizer" in capsys.readouterr().err


def test_robertas_positions_start_after_its_padding():
    assert (position_limit(tiny_model()), position_limit(tiny_model("roberta"))) == (160, 158)


@pytest.mark.skipif(sys.platform != "linux", reason="measured on Linux only")
def test_peak_memory_sees_a_tensor_that_has_been_freed():
    torch.ones(2**27, dtype=torch.uint8)  # an earlier peak, which must not count
    peak = meters.watch_memory(torch.device("cpu"))
    torch.ones(2**26, dtype=torch.uint8)
    assert peak() == pytest.approx(2**26, rel=0.1)


def test_the_command_starts_without_torch():
    assert run_python("-c", "import imkern.cli, sys; print('torch' in sys.modules)") == "False\n"
