"""`imkern eval` and `imkern predict`."""

import csv
import io
import json
import tracemalloc

import peft
import pytest
import torch
import transformers
from scipy import stats

from imkern.on_transformers.live import LiveClassifier
from imkern.tools.statistics import mcnemar, wilson
from tests.commands.cases import reviews, write_csv
from tests.support import clone, command, save, sentences, tiny_classifier, tiny_model, write_rows
from tests.warp.cases import TOKENIZER, logits_of

NAMES = ["negative", "positive"]


@pytest.fixture
def model():
    """It gives each label to half of the reviews."""
    model = tiny_classifier(id2label=dict(enumerate(NAMES)), layers=1)
    model.classifier.bias.data[0] += logits_of(model, reviews(40)).diff().quantile(0.5)
    return model


def guesses(model, rows):
    return [model.config.id2label[int(i)] for i in logits_of(model, rows).argmax(1)]


def groups(capsys, *words):
    record = json.loads(command(capsys, "eval", *words, "--json")[1])
    return {(group["task"], group["kind"]): group for group in record["groups"]}


def test_models_are_compared_by_their_labels_names(model, tmp_path, capsys):
    mirrored, other, rows = clone(model), clone(model), reviews(39, seed=1)
    mirrored.config.id2label = {0: "POSITIVE", 1: "NEGATIVE"}
    for weight in mirrored.classifier.parameters():
        weight.data = weight.data.flip(0)
    other.classifier.bias.data[0] += 99
    folders = [save(one, tmp_path / str(i)) for i, one in enumerate((model, mirrored, other))]
    found = groups(capsys, *folders, write_csv(tmp_path / "a.csv", rows), "--attack", "0")
    right = [row["label"] == guess for row, guess in zip(rows, guesses(model, rows), strict=True)]
    clean = found["data", "clean"]
    assert clean["accuracy"] == [sum(right) / 39, sum(right) / 39, 20 / 39]
    assert clean["majority"] == 20 / 39
    low, high = clean["paired"][0].pop("change")
    assert 0 < high == -low < 0.05
    assert clean["paired"][0] == {"models": [0, 1], "only_right": [0, 0], "p": 1}
    assert clean["paired"][1]["only_right"] == [sum(right[1::2]), 20 - sum(right[::2])]


def test_advglue_is_scored_by_kind_beside_its_originals(model, tmp_path, capsys):
    texts = sentences(6)
    rows = [
        {"sentence": texts[i], "original_sentence": texts[i + 3], "label": 1, "method": method}
        for i, method in enumerate(["T3", "T3", "SCPN"])
    ]
    (path := tmp_path / "dev_ann.json").write_text(json.dumps({"sst2": rows, "rte": []}))
    found = groups(capsys, folder := save(model, tmp_path / "model"), path)
    right = [guess == "positive" for guess in guesses(model, [{"text": text} for text in texts])]
    expected = {"adversarial": right[:3], "T3": right[:2], "SCPN": right[2:3], "clean": right[3:]}
    for kind, marks in expected.items():
        assert found["sst2", kind]["accuracy"] == [sum(marks) / len(marks)]
    assert "a worse classifier can score higher" in command(capsys, "eval", folder, path)[1]


@pytest.mark.parametrize(("a", "b"), [(0, 9), (3, 12), (20, 20)])
def test_statistics_agree_with_scipy(a, b):
    test = stats.binomtest(a, a + b)
    assert mcnemar(a, b) == pytest.approx(test.pvalue)
    assert wilson(a, a + b) == pytest.approx(test.proportion_ci(method="wilson"), abs=1e-6)


def test_an_unknown_label_is_found_before_anything_is_written(model, tmp_path, capsys):
    data = write_csv(tmp_path / "a.csv", [*reviews(3), {"text": "a", "label": "so-so"}])
    out = tmp_path / "predictions.jsonl"
    status, _, said = command(
        capsys, "eval", save(model, tmp_path / "m"), data, "--predictions", out
    )
    assert (status, "line 5 has the label 'so-so'" in said, out.exists()) == (1, True, False)


def test_predict_keeps_the_order_of_a_file_or_standard_input(model, tmp_path, capsys, monkeypatch):
    rows, folder = reviews(9), save(model, tmp_path / "model")
    printed = command(capsys, "predict", folder, write_csv(tmp_path / "a.csv", rows), "--json")[1]
    assert [one["label"] for one in json.loads(printed)["predictions"]] == guesses(model, rows)
    typed = "\n".join(row["text"] for row in rows).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    assert command(capsys, "predict", folder, "--json")[1] == printed


def test_predicted_text_stays_text(model, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "=1+1"}, {"text": "a\x1b[2J\nb"}])
    words = "predict", save(model, tmp_path / "model"), data
    assert command(capsys, *words)[1].splitlines()[2].endswith("a\\x1b[2J\\nb\tfalse")
    command(capsys, *words, "--out", out := tmp_path / "out.csv")
    assert next(csv.DictReader(out.read_text().splitlines()))["text"] == "'=1+1"
    assert "is an input" in command(capsys, *words, "--out", data)[2]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_glues_own_rows_in_advglue_are_clean(model, tmp_path, capsys):
    rows = [{"sentence": "a", "label": 1, "method": method} for method in ("glue", "glue", "T3")]
    (path := tmp_path / "test_ann.json").write_text(json.dumps({"sst2": rows}))
    folder, data = save(model, tmp_path / "model"), write_csv(tmp_path / "a.csv", reviews(2))
    for sources in [path], [data, "--adversarial", path]:
        found = groups(capsys, folder, *sources, "--attack", "0")
        counts = {kind: one["rows"] for (task, kind), one in found.items() if task == "sst2"}
        assert counts == {"clean": 2, "adversarial": 1, "T3": 1}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_answer(value, model, tmp_path, capsys):
    """Only rows with one word are spoilt."""
    model.bert.embeddings.word_embeddings.weight.data[TOKENIZER.vocab["bad"]] = value
    folder, data = save(model, tmp_path / "m"), write_csv(tmp_path / "a.csv", reviews(4)[::-1])
    out = tmp_path / "out.jsonl"
    for name, *words in (
        ["predict", "--json"],
        ["predict", "--out", out],
        ["eval", "--mistakes", out],
    ):
        status, printed, said = command(capsys, name, folder, data, *words)
        assert (status, printed, out.exists()) == (1, "", False)
        assert f"not finite on {reviews(4)[2]['text']!r}" in said
    said = command(capsys, "repair", folder, "--repair", data, "--out", tmp_path / "new")[2]
    assert "not finite on" in said
    assert "a.csv, line 3" in said


@pytest.mark.parametrize("head", ["QuestionAnswering", "MultipleChoice"])
def test_another_head_is_refused_by_name(head, tmp_path, capsys):
    """One that kept its pooler has every weight of a sequence classifier."""
    other = tiny_model(head=f"AutoModelFor{head}", layers=1)
    other.bert.pooler = tiny_classifier(layers=1).bert.pooler.double()
    status, _, said = command(capsys, "predict", save(other, tmp_path), "a.txt")
    assert (status, f"the head of BertFor{head}" in said) == (1, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["BertForMaskedLM"]}, ""),
        ({"id2label": dict(enumerate("abc"))}, "no weights for classifier.bias"),
    ],
)
def test_the_weights_decide_where_the_config_is_stale(change, message, model, tmp_path, capsys):
    folder, path = save(model, tmp_path / "m"), tmp_path / "m" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    status, _, said = command(capsys, "predict", folder, write_csv(tmp_path / "a.csv", reviews(1)))
    assert (status, message in said) == (bool(message), True)


@pytest.mark.parametrize("in_python", [False, True])
def test_texts_are_tokenized_once_and_the_cut_ones_counted(in_python, model, monkeypatch):
    tokenizer = transformers.ByT5Tokenizer() if in_python else TOKENIZER
    texts = [("a " * n,) for n in (2, 6, 7, 40)] + [("a", "a " * n) for n in (1, 4, 5)]
    texts += [("a" * 7,), ("a" * 8,)]
    whole = [tokenizer(*text)["input_ids"] for text in texts]
    cut = [tuple(tokenizer(*text, truncation=True, max_length=8)["input_ids"]) for text in texts]
    encoded = LiveClassifier(model, tokenizer, 8).encode(texts)
    assert [text.windows[0].ids for text in encoded] == cut
    assert [text.truncated for text in encoded] == [len(ids) > 8 for ids in whole]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_batch_is_padded_as_the_tokenizer_would(side, model):
    model.config.summary_type = "last" if side == "left" else None
    classifier, texts = (
        LiveClassifier(model, TOKENIZER),
        [("a", "good film"), ("a bad story", "a city")],
    )
    expected = TOKENIZER(texts, padding=True, padding_side=side)
    with classifier.padded(classifier.encoder.tokens(texts)) as batch:
        assert {name: rows.tolist() for name, rows in batch.items()} == dict(expected)


@pytest.mark.parametrize(("task", "status"), [("SEQ_CLS", 0), ("TOKEN_CLS", 1)])
def test_an_adapter_is_judged_by_its_own_task(task, status, tmp_path, capsys):
    """Both start from a tagger, whose head the adapter replaces."""
    base = tiny_classifier(layers=1)
    config = tmp_path / "base" / "config.json"
    base.name_or_path = save(base, config.parent)
    config.write_text(config.read_text().replace("ForSequence", "ForToken"))
    adapter = save(peft.get_peft_model(base, peft.LoraConfig(task_type=task)), tmp_path / "adapter")
    found = command(capsys, "predict", adapter, write_csv(tmp_path / "a.csv", reviews(1)))
    assert (found[0], "a TOKEN_CLS adapter" in found[2]) == (status, bool(status))


def test_predict_carries_columns_through(model, tmp_path, capsys):
    rows = [{"ID": f"={i}", **row} for i, row in enumerate(reviews(5))]
    words = "predict", save(model, tmp_path / "m"), write_csv(tmp_path / "a.csv", rows)
    keep = "--keep-columns", "id,label"
    command(capsys, *words, *keep, "--out", out := tmp_path / "out.jsonl")
    assert [(one["id"], one["input_label"], one["label"]) for one in lines(out)] == [
        (row["ID"], row["label"], guess)
        for row, guess in zip(rows, guesses(model, rows), strict=True)
    ]
    command(capsys, *words, *keep, "--out", out := tmp_path / "out.csv")
    header, first, *_ = csv.reader(out.read_text().splitlines())
    assert (header[3:], first[3:]) == (
        ["id", "input_label", "truncated"],
        ["'=0", "negative", "false"],
    )
    assert command(capsys, *words, *keep)[1].splitlines()[2].endswith("\t=1\tpositive\tfalse")
    status, printed, said = command(capsys, *words, "--keep-columns", "key")
    assert (status, printed, "cannot keep 'key'" in said) == (1, "", True)


def test_mistakes_and_predictions_feed_repair_and_train(model, tmp_path, capsys):
    rows = [
        {"id": str(i), "review": r["text"], "label": r["label"]} for i, r in enumerate(reviews(8))
    ]
    folder, data = save(model, tmp_path / "m"), write_csv(tmp_path / "a.csv", rows)
    every, wrong = tmp_path / "every.jsonl", tmp_path / "wrong.jsonl"
    flags = "--predictions", every, "--mistakes", wrong, "--keep-columns", "id"
    words = "eval", folder, data, "--text-column", "review", *flags
    assert command(capsys, *words)[0] == 0
    missed = [
        row
        for row, guess in zip(rows, guesses(model, reviews(8)), strict=True)
        if guess != row["label"]
    ]
    assert [line["text"] for line in lines(wrong)] == [row["review"] for row in missed] != []
    assert command(capsys, *words, "--with-attacks")[0] == 0
    failures = [one for one in lines(every) if one["labels"] != one["predictions"]]
    mistakes = lines(wrong)
    assert [one["text"] for one in mistakes] == [*dict.fromkeys(f["texts"][0][0] for f in failures)]
    assert {one["kind"] for one in mistakes} > {"clean"}
    for one, guess in zip(mistakes, guesses(model, mistakes), strict=True):
        assert rows[int(one["id"])]["label"] == one["label"] != guess == one["predictions"][0]

    flags = "--remain", data, "--text-column", "review", "--out", (new := tmp_path / "new")
    assert command(capsys, "repair", folder, "--repair", wrong, *flags)[0] == 0
    assert groups(capsys, new, wrong, "--attack", "0")["data", "clean"]["accuracy"] == [1]
    flags = "--stock", "--epochs", "1", "--json", "--out", tmp_path / "trained"
    (run,) = json.loads(command(capsys, "train", folder, every, *flags)[1])["runs"]
    assert (run["labels"], run["rows"]) == (NAMES, 8 * 8)  # each row, and seven searches on it


@pytest.mark.parametrize(
    "words",
    [
        "predict {model} {data}",
        "bench {model} --text {data} --precision fp32 --batch-sizes 1 --seconds 0",
        "eval {model} {data} --attack 0",
        "repair {model} --repair {data} --out {out}",
        "train {model} {data} --stock --epochs 1 --out {out}",
    ],
)
def test_commands_skip_bad_rows_only_when_told(words, model, tmp_path, capsys):
    data = write_csv(tmp_path / "a.csv", [{"text": " ", "label": "positive"}, *reviews(2)])
    names = {"model": save(model, tmp_path / "m"), "data": data, "out": tmp_path / "out"}
    words = [word.format(**names) for word in words.split()]
    status, _, said = command(capsys, *words)
    assert (status, "line 2: 'text' is ''" in said) == (1, True)
    status, printed, said = command(capsys, *words, "--skip-bad-rows", "--json")
    assert (status, said.count("line 2: 'text' is ''"), said.count("bad rows: 1.")) == (0, 1, 1)
    assert words[0] != "eval" or json.loads(printed)["left_out"] == {"bad rows": 1}


@pytest.mark.parametrize(
    "words",
    [
        "diagnose {model} {data}",
        "bench {model} --text {data} --preset recipe",
        "study small --data {root}",
    ],
)
def test_the_other_commands_skip_bad_rows_before_they_need_a_model(words, tmp_path, capsys):
    (tmp_path / "sst2").mkdir()
    (data := tmp_path / "sst2" / "train.tsv").write_text("text\tlabel\n\t1\n" + "a\t0\n" * 9)
    names = {"model": tmp_path / "sst2", "data": data, "root": tmp_path}
    words = [word.format(**names) for word in words.split()]
    words += ["--out", tmp_path / "out"] * (words[0] == "study")
    assert "--skip-bad-rows leaves such rows out" in command(capsys, *words)[2]
    assert f"Left out of {data}, bad rows: 1." in command(capsys, *words, "--skip-bad-rows")[2]


def test_train_takes_scores_only_with_a_class_for_each(tmp_path, capsys):
    data = write_csv(tmp_path / "a.csv", [{"text": "a", "label": y} for y in (0.25, 3.8)])
    base = save(tiny_model(layers=1), tmp_path / "m")
    words = "train", base, data, "--stock", "--out", tmp_path / "out"
    assert "The labels are scores" in command(capsys, *words)[2]
    printed = command(capsys, *words, "--epochs", "1", "--label-map", "0.25=low,3.8=high")[1]
    assert printed.startswith("Labels: high, low")


@pytest.mark.parametrize("words", ["eval --attack 0 --predictions", "predict --out"])
def test_memory_is_flat_at_ten_times_the_rows(model, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("imkern.runtime.data.row.in_groups.__defaults__", (64,))
    torch.use_deterministic_algorithms(False)
    name, *options = words.split()
    folder, peaks = save(model, tmp_path / "model"), []
    for count in 10, 400, 4000:  # the first run imports
        data = write_csv(tmp_path / "a.csv", reviews(count))
        tracemalloc.start()
        assert command(capsys, name, folder, data, *options, tmp_path / "out.jsonl")[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len((tmp_path / "out.jsonl").read_text().splitlines()) == count
    assert peaks[2] - peaks[1] < 3600 * 100  # a Row alone takes over 300 bytes
