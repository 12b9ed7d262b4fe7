"""What annotation and attack tools write, and what imkern itself wrote."""

import json
from pathlib import Path

import pytest

from imkern.runtime.data.columns import Columns
from imkern.runtime.data.rows import read_rows
from tests.data.cases import OPTIONS

STORED = Path(__file__).parents[1] / "stored" / "format1"


def read(source, labels="needed", **columns):
    """Each row's text and label, and the notices."""
    said = []
    rows = read_rows(
        source, Columns(notify=said.append, options=OPTIONS, **columns), most=99, labels=labels
    )
    return [(*row.text, row.label and row.label.name) for row in rows], said


def test_only_the_labels_that_prodigy_accepted_count():
    rows = [{"text": a, "label": "spam", "answer": a} for a in ("accept", "reject", "ignore")]
    rows.append({"text": "choice", "accept": ["ham"], "answer": "accept"})
    assert read(rows) == (
        [("accept", "spam"), ("choice", "ham")],
        [f"Left out of rows, rows whose answer is {a!r}: 1." for a in ("reject", "ignore")],
    )
    assert len(read(rows, "ignored")[0]) == 4
    assert read(rows[:2], label=("answer",)) == ([("accept",) * 2, ("reject",) * 2], [])
    with pytest.warns(UserWarning, match="'reject': 1"):
        read_rows(rows[:2], most=9)


def annotation(cancelled=False, truth=False, **answers):
    result = [
        {"from_name": name, "type": "choices", "value": {"choices": [choice]}}
        for name, choice in answers.items()
    ]
    return {"was_cancelled": cancelled, "ground_truth": truth, "result": result}


def task(text, *annotations):
    return {"id": 7, "data": {"review": text}, "annotations": annotations, "predictions": []}


def test_label_studio(tmp_path):
    tasks = [
        task("one", annotation(mood="good")),
        task("two", annotation(True, mood="good"), *[annotation(mood="bad")] * 2),
        task("three", annotation(mood="good"), annotation(truth=True, mood="bad")),
        task("skipped", annotation(True)),
        task("waiting"),
    ]
    (path := tmp_path / "export.json").write_text(json.dumps(tasks))
    rows, (notice,) = read(path)
    assert rows == [("one", "good"), ("two", "bad"), ("three", "bad")]
    assert notice.endswith("no answer yet: 2.")
    assert read(path, "optional") == ([*rows, ("skipped", None), ("waiting", None)], [])


def test_label_studio_answers_that_leave_doubt():
    disputed = [task("a", annotation(mood="good"), annotation(mood="bad"))]
    with pytest.raises(ValueError, match="row 1 has annotations that disagree: bad and good"):
        read(disputed)
    assert read(disputed, "ignored")[0] == [("a", None)]
    two = [task("a", annotation(mood="good", topic="tea"))]
    with pytest.raises(ValueError, match=r"\['mood', 'topic'\].*--label-column"):
        read(two)
    assert read(two, label=("Topic",))[0] == [("a", "tea")]


def test_fasttext_labels_leave_the_text(tmp_path):
    (path := tmp_path / "a.txt").write_text("__label__x , one\n__label__x __label__y two\n")
    assert read(path, "ignored")[0] == [("one", None), ("two", None)]
    with pytest.raises(ValueError, match=r"line 2 has the labels \['x', 'y'\]"):
        read(path)


def font(word, *styles):
    for style in styles:
        word = f"<font color = {style}>{word}</font>"
    return word


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (f"a {font('fnie', 'red')} <b>film</b>", ("a fnie <b>film</b>",)),
        ("a \x1b[91mfnie\x1b[0m film", ("a fnie film",)),
        ("Note: a [[fnie]] film<SPLIT>see it", ("Note: a fnie film\nsee it",)),
        ("[[Pros]]: a<SPLIT>[[Cons]]: b", ("Pros: a\nCons: b",)),
        ("[[[[Claim]]]]: a<SPLIT>Note: b<SPLIT>[[[[Proof]]]]: [[c]]", ("a\nNote: b", "c")),
        (f"{font('Claim', 'bold', 'underline')}: a<SPLIT>{font('Proof', 'bold')}: b", ("a", "b")),
        ("Premise: a>>>>Hypothesis: b", ("a", "b")),
        ("Question1: a\nQuestion2: b", ("a", "b")),
    ],
)
def test_textattack(cell, text):
    log = [{"original_text": cell, "perturbed_text": cell, "ground_truth_output": 1.0}]
    for columns in Columns(), Columns(text=("review",), label=("stars",)):  # of another file
        (row,) = read_rows(log, columns, most=9)
        assert (row.text, row.original, row.attack) == (text, text, "TextAttack")


def test_the_predictions_of_format_1():
    rows = read(STORED / "predictions.jsonl")[0]
    given = read(STORED / "rows.csv")[0]
    assert rows[:8] == [(text, f"LABEL_{int(label == 'positive')}") for text, label in given]
    assert len(rows) == 16  # and each model's text, for two rows under two attacks
    assert rows[-2:] == [
        ("dance summer city forest bad", "LABEL_0"),
        ("dnace summer ctiy forest bad", "LABEL_0"),
    ]


def test_predictions_give_the_label_that_the_model_knows():
    line = {"format": 1, "task": "data", "kind": "clean", "where": "", "predictions": []}
    line |= {"labels": ["LABEL_1", "good"], "texts": [["a", "b"], ["a", "b"]]}
    assert read([line], text=("review",))[0] == [("a", "b", "good")]
    assert read([line], classes=("LABEL_0", "LABEL_1"))[0] == [("a", "b", "LABEL_1")]
    with pytest.raises(ValueError, match=r"has format 2.*upgrade"):
        read([line | {"format": 2}])
