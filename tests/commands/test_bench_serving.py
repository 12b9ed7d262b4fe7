"""`imkern bench MODEL`. These check what it measures and advises, never how fast anything is."""

import io
import json
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

import imkern
from imkern.runtime import container
from imkern.runtime.predict.heads import Labels, Reranker
from imkern.runtime.predict.tagger import Tagger
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.reading import read_model
from imkern.tools.bench import timing
from imkern.tools.bench.serving import report, sweep, traffic
from imkern.tools.bench.serving.changes import Changes, changes, texts_to_compare
from imkern.tools.bench.serving.sweep import Contender, Limits, Setting
from imkern.tools.bench.serving.traffic import Traffic
from imkern.tools.reports import terminal
from tests.judging import run_python
from tests.support import command, save, sentences, tiny_classifier, tiny_model, write_rows
from tests.warp.cases import TOKENIZER, decoder, problem

QUICK = "--seconds", 0, "--device", "cpu", "--budget", 10**6
ONE = "--precision", "fp32", "--batch-sizes", 2
TEXTS = sentences(12)
NLI = {"labels": 2, "id2label": {0: "contradiction", 1: "entailment"}}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    save(tiny_classifier(layers=1), tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def bench(capsys):
    def call(*options, model="model"):
        status, out, said = command(capsys, "bench", model, *QUICK, "--json", *options)
        assert status == 0, said
        return json.loads(out)

    return call


def test_every_setting_answers_the_files_texts_in_its_own_threads(bench, monkeypatch):
    calls, answers = [], TextModel.answers

    def watched(self, texts):
        calls.append((self.runner.precision, container.threads(), len(texts), texts))
        return answers(self, texts)

    monkeypatch.setattr(TextModel, "answers", watched)
    sweeps = "--precision", "fp32,int8", "--batch-sizes", "3,2", "--threads", "1,2"
    threads, record = container.threads(), bench("--text", "rows.jsonl", *sweeps, "--rounds", 10)
    assert container.threads() == threads
    assert [(case["threads"], case["batch_size"]) for case in record["cases"]] == [
        *((1, 2), (1, 3), (2, 2), (2, 3))
    ]
    rates = {}
    for case in record["cases"]:
        assert [*case["contenders"]] == ["imkern, fp32", "imkern, int8"]
        for name, found in case["contenders"].items():
            key = name.removeprefix("imkern, "), case["threads"], case["batch_size"]
            seen = {text for *own, texts in calls if tuple(own) == key for (text,) in texts}
            assert seen == {*TEXTS}
            assert (len(found["samples_s"]), found["p90_s"], found["p99_s"]) == (10, None, None)
            assert found["texts_per_s"] == pytest.approx(10 * key[2] / sum(found["samples_s"]))
            if not record["changes"][name]["changed"]:
                rates[key] = found["texts_per_s"]
    assert [*record["best"].values()] == ["imkern", *max(rates, key=rates.get)]


def tagger():
    return tiny_model(head="AutoModelForTokenClassification", dtype=torch.float32, num_labels=3)


@pytest.mark.parametrize(
    ("make", "pairs", "options", "what"),
    [
        (lambda: tiny_classifier("deberta-v2"), True, (), "labels"),
        (lambda: tiny_model("mpnet", dtype=torch.float32), False, (), "neighbours"),
        (lambda: tiny_classifier(labels=1), True, (), "orders of scores"),
        (tagger, False, (), "entities"),
        (lambda: tiny_classifier(**NLI), False, ("--candidate-labels", "good,bad"), "labels"),
        (lambda: tiny_classifier(problem_type="multi_label_classification"), False, (), "labels"),
    ],
)
def test_each_kind_of_model_is_timed_with_its_own_changes(
    bench, tmp_path, make, pairs, options, what
):
    more = {"text_pair": "a film"} if pairs else {}
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text} | more for text in TEXTS])
    given = "--text", rows, "--precision", "fp32,int8", "--batch-sizes", 2, *options
    found = bench(*given, model=save(make(), tmp_path / "kind"))["changes"]
    assert (found["imkern, fp32"]["changed"], found["imkern, int8"]["what"]) == (0, what)
    assert found["imkern, int8"]["of"] >= len(TEXTS)


def test_the_model_is_timed_as_it_was_saved(bench, tmp_path, monkeypatch):
    plans, answers = set(), TextModel.answers

    def watched(self, texts):
        plans.add("anderson_step" in str(self.runner.engine.plan))
        return answers(self, texts)

    monkeypatch.setattr(TextModel, "answers", watched)
    bench(*ONE)
    assert plans == {False}
    plans.clear()
    bench(*ONE, model=save(imkern.apply(tiny_classifier()), tmp_path / "connected"))
    assert plans == {True}


def test_a_family_with_no_kernels_runs_as_predict_runs_it(tmp_path, capsys):
    folder = save(decoder("gpt2"), tmp_path / "gpt2")
    with pytest.warns(RuntimeWarning, match="so transformers does"):
        status, out, _ = command(capsys, "bench", folder, *QUICK, "--batch-sizes", 2, "--profile")
    assert (status, "--precision" in out, "aten::" in out) == (0, False, True)


def test_a_precision_that_the_certificate_does_not_cover_is_never_advised(bench, tmp_path, capsys):
    model = tiny_classifier()
    imkern.repair(model, TOKENIZER, *problem(model, 1, 4)).save(tmp_path / "fixed")
    (tmp_path / "fixed.evidence").rename(tmp_path / "elsewhere")
    record = bench("--batch-sizes", 1, model="fixed")
    assert [*record["changes"]] == ["imkern, fp32"]
    assert all("certificate" in reason for reason in record["left_out"].values())
    status, _, said = command(capsys, "bench", "fixed", *QUICK, "--precision", "int8")
    assert (status, "not made for int8" in said) == (1, True)
    assert bench("--precision", "int8", "--no-verify", model="fixed")["changes"]["imkern, int8"]


@pytest.mark.parametrize("make", [tagger, lambda: tiny_model(dtype=torch.float32, layers=1)])
def test_rivals_give_the_same_answers(bench, tmp_path, make):
    chosen = "--contenders", "transformers,onnxruntime", "--text", "rows.jsonl"
    found = bench(*ONE, *chosen, model=save(make(), tmp_path / "kind"))["changes"]
    assert [*found] == ["transformers, fp32", "onnxruntime, fp32"]
    assert all(own["changed"] == 0 < own["of"] for own in found.values())


def test_openvino_is_a_contender(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")  # or importing it would send telemetry
    pytest.importorskip("openvino")
    pytest.importorskip("nncf")
    monkeypatch.setattr(TextModel, "batch_tokens", 20)  # so that outputs outlast later calls
    chosen = "--precision", "fp32,int8", "--contenders", "openvino", "--text", "rows.jsonl"
    folder = save(tiny_model(dtype=torch.float32, layers=1), tmp_path / "embedder")
    found = bench(*chosen, model=folder)["changes"]
    assert [*found] == ["openvino, fp32", "openvino, int8"]
    assert found["openvino, fp32"]["changed"] == 0


def test_a_profile_has_the_tokenizer_and_each_kind_of_operation(bench):
    parts = bench(*ONE, "--profile")["profile"]["seconds"]
    kinds = "tokenizer", "embeddings", "matrix products", "attention", "norms"
    assert all(parts[kind] > 0 for kind in kinds)
    assert [*parts.values()] == sorted(parts.values(), reverse=True)


def test_the_advice_fits_a_screen_and_needs_no_torch(tmp_path):
    words = "bench", "model", *map(str, QUICK)
    script = f"""if True:
        import os, sys, imkern.cli
        os.chdir({str(tmp_path)!r})
        imkern.cli.main({words})
        print("torch" in sys.modules)
    """
    *lines, has_torch = run_python("-c", script).splitlines()
    assert (lines[0].startswith("Serve it with --precision "), has_torch) == (True, "False")
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


def test_standard_input_is_read_and_a_batch_is_no_larger_than_it(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(b"a film\nthe city\n")))
    _, out, said = command(capsys, "bench", "model", *QUICK, "--text", "-", "--json")
    assert [case["batch_size"] for case in json.loads(out)["cases"]] == [1, 2]
    assert "cut to 2" in said


def test_a_name_stays_text_in_the_terminal_and_the_plot(tmp_path, capsys):
    (tmp_path / "model").rename(tmp_path / (name := "$a_$<b>\x1b[2J"))
    status, out, _ = command(capsys, "bench", name, *QUICK, *ONE, "--plot", "plot.svg")
    assert (status, "\x1b" in out, r"$a_$<b>\x1b[2J" in out) == (0, False, True)
    assert r"$a_$&lt;b&gt;\x1b[2J" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--budget", "nan"], "--budget nan"),
        (["--budget", "0"], "--budget 0"),
        (["--max-changed", "5"], "--max-changed 5"),
        (["--batch-sizes", "99999999"], "past the benchmark's limit"),
        (["--plot", "plot.txt"], "must end in .png"),
        (["--text", "rows.jsonl", "--out", "rows.jsonl"], "is an input"),
        (["--steps", "2"], "--budget is for a MODEL as it is served"),
        (["--compare", "a", "b"], "Leave out MODEL"),
        (["--contenders", "onnxruntime", "--precision", "bf16"], "is timed in fp32, int8"),
        (["--contenders", "transformers", "--profile"], "Add imkern"),
    ],
)
def test_bad_input_gets_a_message(capsys, options, message):
    status, out, said = command(capsys, "bench", "model", *QUICK, *options)
    assert (status, out, message in said) == (1, "", True)


def test_texts_are_drawn_from_all_of_a_file_and_no_batch_repeats_one(monkeypatch):
    monkeypatch.setattr(traffic, "MOST_TEXTS", 10)
    texts = [(text,) for text in sentences(200)]
    drawn = Traffic.drawn(texts, read_model("model", "cpu"))
    assert len(drawn.texts) == 10
    assert {texts.index(text) // 100 for text in drawn.texts} == {0, 1}
    for batch, tokens in islice(drawn.batches(7), 20):
        assert len({*batch}) == 7
        assert tokens == sum(len(text.split()) + 2 for (text,) in batch)


def test_answers_are_compared_on_different_texts_within_a_number_of_tokens():
    texts = [(str(number // 2),) for number in range(4000)]
    counts = [len(texts_to_compare(Traffic(texts, [n] * 4000, 0))) for n in (5, 512, 10**5)]
    assert counts == [1000, 64, 32]
    assert texts_to_compare(Traffic(texts[:4], [5] * 4, 0)) == [("0",), ("1",)]


def entities(*starts):
    return {"entities": [{"start": at, "end": at + 1, "entity_group": "A"} for at in starts]}


def test_changes_count_what_a_user_acts_on():
    def between(head, field, before, after):
        return changes(head, *([{field: one} for one in values] for values in (before, after)))[:2]

    classes = SimpleNamespace(names=["a"])
    assert between(Labels(classes), "label", "aab", "abb") == (1, 3)
    assert between(Reranker(classes, "none"), "score", [1, 2, 3], [5, 7, 6]) == (1, 3)
    before, after = [entities(0, 4), entities()], [entities(0), entities(4)]
    assert changes(Tagger(classes), before, after)[:2] == (2, 3)
    before = [[1, 0], [1, 0.1], [0, 1], [0.1, 1]]
    assert between(Vectors(), "embedding", before, [[9, 0], *before[1:]]) == (0, 4)
    assert between(Vectors(), "embedding", before, [[-0.2, 1], *before[1:]]) == (2, 4)


class Scripted:
    """A model on a clock of its own. Every `period`th batch takes `slow`, and not `usual`."""

    device, runner = "cpu", SimpleNamespace(precision="chosen")

    def __init__(self, clock, usual, slow=0, period=10**9):
        self.clock, self.times, self.period, self.calls = clock, (usual, slow), period, 0

    def groups(self, texts):
        return [texts] if len(texts) > 1 else []  # so that warming up takes no time

    def answers(self, texts):
        self.calls += 1
        self.clock.now += self.times[self.calls % self.period == 0]
        return []


@pytest.fixture
def swept(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def run(budget, seconds):
        scripts = [  # the precision, the batch's size, changed labels, and the times
            ("fp32", 2, 0, 0.02),
            ("int16", 2, 1, 0.01),
            ("int16", 8, 1, 0.02, 0.2, 60),
            ("int16", 32, 1, 0.11),
            ("int8", 8, 2, 0.01),
        ]
        settings = [
            Setting(Contender("imkern", name, None), 1, size, model, Changes(lost, 100, "labels"))
            for name, size, lost, *times in scripts
            for model in [Scripted(clock, *times)]
        ]
        texts, limits = Traffic([("a",)] * 32, [3] * 32, 0), Limits(budget, 0.01)
        sweep.measure(settings, texts, limits, 1, seconds)
        results = report.Results("model", "rows", texts, settings, limits, "fp32", {})
        return settings, terminal.render(report.document(results)).split("\n\n")[0].splitlines()

    return run


def test_the_best_is_confirmed_and_one_with_a_slow_tail_gives_way(swept):
    settings, advice = swept(budget=0.1, seconds=1)
    plain, steady, with_a_tail, *_ = (len(setting.seconds) for setting in settings)
    assert plain < 60 < 230 < with_a_tail < 300 <= steady
    assert advice == [
        "Serve it with --precision int16 --threads 1, in batches of 2 texts.",
        "It answers 200 texts a second, the most within a p99 of 100 ms. Its own p99 is 10 ms.",
        "It is 2.0 times as fast as fp32, and changes 1 of 100 (1%) labels.",
        "Faster, but over --max-changed 1%: int8 in batches of 8, at 800 texts a second.",
        "Faster, but over --budget 100: int16 in batches of 8, at 348 texts a second.",
    ]


def test_the_advice_says_when_p99_is_unknown_or_no_setting_will_do(swept):
    assert "p99 needs 300 runs" in swept(budget=0.1, seconds=0)[1][2]
    assert swept(budget=0.005, seconds=0)[1] == [
        "No setting is within the limits.",
        "The quickest is over --budget 5: int16 in batches of 2 took up to 10 ms.",
    ]


def saved(path, **medians):
    contenders = {name: {"median_s": own, "noise": noise} for name, (own, noise) in medians.items()}
    path.write_text(
        json.dumps({"format": 1, "cases": [{"name": "\x1b", "contenders": contenders}]})
    )
    return path


def test_two_runs_are_compared_with_their_noise(tmp_path, capsys):
    old = saved(tmp_path / "old.json", a=(1, 0.1), b=(1, 0.1), c=(1, 0.1), d=(1, None), e=(1, 0))
    new = saved(tmp_path / "new.json", a=(1.15, 0.1), b=(1.3, 0.1), c=(0.8, 0.1), d=(2, 0.1))
    record = json.loads(command(capsys, "bench", "--compare", old, new, "--json")[1])
    verdicts = [own["verdict"] for own in record["changes"]]
    assert (verdicts, record["unmatched"]) == (
        ["within noise", "slower", "faster", "noise unknown"],
        1,
    )
    out = command(capsys, "bench", "--compare", old, new)[1]
    assert ("+30.0%" in out, "±23.0%" in out, "\x1b" in out) == (True, True, False)


def test_a_saved_run_is_compared_and_any_other_file_is_refused(bench, tmp_path, capsys):
    bench(*ONE, "--rounds", 5, "--out", "old.json")
    bench(*ONE, "--rounds", 5, "--out", "new.json", "--text", "rows.jsonl")
    assert "differ in: texts." in command(capsys, "bench", "--compare", "old.json", "new.json")[1]
    (tmp_path / "empty.json").write_text('{"format": 1, "cases": 3}')
    others = {
        "rows.jsonl": "is damaged",
        "empty.json": "holds no times",
        saved(tmp_path / "zero.json", a=(0, 0)): "holds no times",
        saved(tmp_path / "other.json", a=(1, 0)): "no contender in the same case",
    }
    for path, message in others.items():
        status, _, said = command(capsys, "bench", "--compare", "old.json", path)
        assert (status, message in said) == (1, True)
