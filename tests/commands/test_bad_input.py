"""A library's error over a user's file is reported in one line, which names the file."""

import json
import zipfile

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from tests.commands.cases import reviews, write_csv
from tests.support import command, save, tiny_classifier, write_rows

LABELS = datasets.ClassLabel(names=["negative", "positive"])
ROWS = datasets.Dataset.from_list(reviews(2)).cast_column("label", LABELS)
TRAIN = "train", "model", "--stock", "--epochs", "1", "--out", "out"
TABLE = 'format = 2\n[[table]]\nmodel = "model"\ntask = "sst2"\n'


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tiny_classifier(layers=1), tmp_path / "model")
    write_csv(tmp_path / "rows.csv", reviews(4))


def refusal(capsys, *words):
    status, _, said = command(capsys, *words)
    assert status == 1
    (line,) = said.splitlines()
    return line


def train(capsys, data="rows.csv"):
    return refusal(capsys, *TRAIN, data)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "one,two\n", "a.csv starts with 'one,two'"),
        ("a.csv", "text,other\na,b\n", "a.csv, line 2 has no label among"),
        ("a.jsonl", f'{{"label": {"1" * 5000}}}', "a.jsonl, line 1, is not JSON"),
        ("a.jsonl", '{"a":' * 100_000, "a.jsonl, line 1, is not JSON"),
        ("a.json", f"[{'1' * 5000}]", "a.json cannot be read as JSON"),
        ("a.json", "[" * 100_000, "a.json cannot be read as JSON"),
    ],
    ids=lambda value: value[:12],
)
def test_a_text_file(name, content, message, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    assert message in train(capsys, name)


def test_the_home_of_an_unknown_user(capsys):
    assert "There is no file ~nobody-here/a.csv" in train(capsys, "~nobody-here/a.csv")


@pytest.mark.parametrize("file", ["state.json", "dataset_info.json", "data-00000-of-00001.arrow"])
def test_a_saved_data_set(file, tmp_path, capsys):
    ROWS.save_to_disk("saved")
    (tmp_path / "saved" / file).write_text("damaged")
    assert "saved cannot be read as a folder that `datasets` saved" in train(capsys, "saved")


def test_parquet(capsys):
    table, features = ROWS.data.table, ROWS.data.table.schema.metadata
    parquet.write_table(table.replace_schema_metadata({"huggingface": "{"}), "a.parquet")
    assert "a.parquet cannot be read as Parquet" in train(capsys, "a.parquet")
    unnamed = pyarrow.table({"text": ["a"], "label": [2]}, metadata=features)
    parquet.write_table(unnamed, "a.parquet")
    assert "row 1 has the class 2, and its schema names 2" in train(capsys, "a.parquet")


@pytest.mark.parametrize(("old", "new"), [(b"<v>1</v>", b"<v>x</v>"), (b"visible", b"odd")])
def test_a_workbook(old, new, capsys):
    book = openpyxl.Workbook()
    book.active.append(["text", "label"])
    book.active.append(["a", 1])
    book.save("sound.xlsx")
    with zipfile.ZipFile("sound.xlsx") as sound, zipfile.ZipFile("a.xlsx", "w") as damaged:
        for name in sound.namelist():
            damaged.writestr(name, sound.read(name).replace(old, new))
    assert "a.xlsx cannot be read as a workbook" in train(capsys, "a.xlsx")


@pytest.mark.parametrize(
    "fields",
    [{"model_type": "unheard-of"}, {"model_type": "vit"}, {"num_attention_heads": 5}],
    ids=str,
)
def test_the_config_of_a_model_to_train(fields, tmp_path, capsys):
    path = tmp_path / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    assert "model cannot be read as a model" in train(capsys)


def test_the_weights_of_a_model_to_train(tmp_path, capsys):
    (tmp_path / "model" / "model.safetensors").write_text("damaged")
    assert "weights of model are damaged" in train(capsys)


def test_accelerates_variable(monkeypatch, capsys):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "maybe")
    assert "ACCELERATE_USE_CPU cannot be read as true or false" in train(capsys)


@pytest.mark.parametrize("words", [["bench", "--steps=2"], ["diagnose"]])
def test_a_tokenizer_that_cannot_pad(words, tmp_path, capsys):
    path = tmp_path / "model" / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": None}))
    assert "has no pad_token" in refusal(capsys, *words, "model")


def test_the_benchmark_takes_single_texts_beside_pairs(tmp_path, capsys):
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "a", "text_pair": "film"}])
    options = "--batch-sizes", 2, "--mode", "training", "--seconds", 0
    assert "2 texts, 8 tokens" in command(capsys, "bench", "model", "--text", rows, *options)[1]


def test_a_step_size_that_overflows(capsys):
    status, _, said = command(capsys, "diagnose", "model", "--step-size", "1e30")
    assert (status, "the step size is too large" in said) == (1, True)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("format = 2\ntable = []", "one or more [[table]]"),
        ("format = 2\ntable = [1]", "one or more [[table]]"),
        (f"format = {'1' * 5000}", "is not TOML"),
        (TABLE + "dev_rows = 0", "dev_rows=0 leaves nothing"),
        (TABLE + 'epochs = "none"', "epochs=None must be a whole number"),
        (TABLE + 'bf16 = "no"', "bf16='no' must be true or false"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_grid(grid, message, tmp_path, capsys):
    (tmp_path / "grid.toml").write_text(grid)
    assert message in refusal(capsys, "study", "grid.toml", "--out", "out", "--report-only")


def test_too_many_threads(capsys):
    with pytest.raises(SystemExit):
        command(capsys, "doctor", "--threads", 10**12)
    assert "must be at most" in capsys.readouterr().err
