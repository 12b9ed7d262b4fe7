"""Spans, rankings and fenced tables as tools and people save them, and the advice in errors."""

import csv
import io
import json
import re

import pytest

from imkern.runtime.data.columns import Columns
from imkern.runtime.data.other_heads import MULTI_LABEL, RERANKER, TAGGER, fields_of
from imkern.runtime.data.rows import read_rows
from tests.data.cases import OPTIONS
from tests.judging import run_python

TAGS = "O", "B-PER", "I-PER", "B-LOC", "I-LOC"
NAMES = {"Anna Keller": "PER", "Lisbon": "LOC"}
TEXTS = [
    "Anna Keller moved to Lisbon.",
    "🎉🎉 Anna Keller moved to Lisbon in May",
    "  Regards,\r\nAnna Keller's office\r\n(Lisbon) 🎉",
]
# How tools count the text before an offset.
COUNTS = {
    "characters": len,
    "UTF-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "a browser": lambda text: len(text.replace("\r\n", "\n").encode("utf-16-le")) // 2,
}


def read(path, content, labels="needed", **columns):
    path.write_bytes(content.encode())
    return read_rows(path, Columns(**columns), most=9, labels=labels)


def tagged(path, content, labels="needed", outputs=TAGS, **columns):
    return read(path, content, labels, head=TAGGER, outputs=outputs, **columns)


def entities(row):
    """Each one's characters in the text as it was written, and its type."""
    found = []
    for (start, end), tag in zip(row.bounds, row.labels, strict=True):
        if tag.name != "O":
            found.append((found.pop()[0] if tag.name[0] == "I" else start, end, tag.name[2:]))
    return [(row.written[start:end], kind) for start, end, kind in found]


def table(*rows):
    writer = csv.DictWriter(file := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def task(text, *annotations):
    results = [[{"from_name": "ner", "value": span} for span in spans] for spans in annotations]
    return {"data": {"text": text}, "annotations": [{"result": result} for result in results]}


def exports(text, count):
    """The file names and contents of a text with `NAMES` marked in it."""
    ends = [(text.index(name), text.index(name) + len(name), name) for name in NAMES]
    triples = [(count(text[:a]), count(text[:b]), NAMES[name]) for a, b, name in ends]
    plain = [dict(zip(("start", "end", "label"), triple, strict=True)) for triple in triples]
    studio = [
        {"start": start, "end": end, "text": name, "labels": [label]}
        for (start, end, label), name in zip(triples, NAMES, strict=True)
    ]
    tokens = [{"text": word} for word in text.split()]
    return {
        "studio.json": json.dumps([task(text, studio)]),
        "studio-min.json": json.dumps([{"text": text, "label": studio, "annotator": 1}]),
        "studio.csv": table({"text": text, "label": json.dumps(studio), "annotator": 1}),
        "doccano.jsonl": json.dumps({"text": text, "label": triples}),
        "pandas.csv": table({"text": text, "entities": repr(triples)}),
        "prodigy.jsonl": json.dumps(
            {"text": text, "tokens": tokens, "spans": plain, "answer": "accept"}
        ),
    }


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("text", TEXTS)
def test_every_export_of_spans_gives_the_marked_characters(text, count, tmp_path):
    for name, content in exports(text, COUNTS[count]).items():
        (row,) = tagged(tmp_path / name, content)
        assert (row.written, entities(row)) == (text, [*NAMES.items()]), name
        assert row.text[0].split(" ") == [text[start:end] for start, end in row.bounds]
        assert tagged(tmp_path / name, content, "ignored")[0].text == (text,)


def test_words_that_are_given_stand_in_their_joined_text():
    given = {"tokens": ["In", "New York", "."], "ner_tags": ["O", "B-LOC", "O"]}
    (row,) = read_rows([given], Columns(head=TAGGER), most=1)
    assert (row.written, row.bounds) == ("In New\xa0York .", ((0, 2), (3, 11), (12, 13)))


@pytest.mark.parametrize(
    ("text", "span", "message"),
    [
        ("🎉安娜住在里斯本", [2, 4, "PER"], "'娜住' or '安娜'.*UTF-16"),
        ("🎉🎉他、好的安娜", [6, 8, "PER"], "'安娜' or '好的'.*UTF-16"),
        ("🎉🎉 a b c", [5, 6, "PER"], "'b' or 'a'.*UTF-16"),
        ("Dear Anna", {"start": 0, "end": 4, "text": "Anna", "label": "PER"}, "there is 'Dear'"),
        ("Dear Anna", {"start": 5, "end": 9, "labels": ["PER", "LOC"]}, "overlap"),
        ("Dear Anna", [9, 5, "PER"], "overlap"),
    ],
)
def test_a_span_that_leaves_doubt_is_refused(text, span, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tagged(tmp_path / "a.jsonl", json.dumps({"text": text, "label": [span]}))


@pytest.mark.parametrize(
    ("text", "span"),
    [
        ("安娜住在里斯本🎉", [0, 2, "PER"]),
        ("你好\r\n安娜住在里斯本", [4, 6, "PER"]),
        ("🎉安娜住在里斯本", {"start": 2, "end": 4, "text": "安娜", "label": "PER"}),
    ],
)
def test_a_span_need_not_end_at_a_space(text, span, tmp_path):
    (row,) = tagged(tmp_path / "a.jsonl", json.dumps({"text": text, "label": [span]}))
    assert entities(row) == [("安娜", "PER")]


def test_a_type_that_the_model_lacks_is_put_in_its_scheme(tmp_path):
    line = json.dumps({"text": "Anna Keller", "label": [[0, 11, "PERSON"]]})
    (row,) = tagged(tmp_path / "a.jsonl", line)
    assert [tag.name for tag in row.labels] == ["B-PERSON", "I-PERSON"]


def test_a_text_with_nothing_marked_differs_from_one_that_nobody_read(tmp_path):
    flat = [{"text": "read", "label": "", "annotator": 1}]
    flat += [{"text": "unread", "label": "", "annotator": ""}]
    for name, content in {
        "a.json": json.dumps([task("read", []), task("unread")]),
        "a.csv": table(*flat),
        "b.json": json.dumps([{"text": "read", "annotator": 1}]),
    }.items():
        (row,) = tagged(tmp_path / name, content, notify=len)
        assert (row.written, entities(row)) == ("read", [])
    unusual = [{"text": "Anna", "who": [{"start": 0, "end": 4, "labels": ["PER"]}], "annotator": 1}]
    with pytest.raises(ValueError, match="has no label"):
        tagged(tmp_path / "a.json", json.dumps(unusual))


def test_spans_count_whichever_question_they_answer(tmp_path):
    spans = {"label": (0.0, 4.0, ["PER"]), "places": ("8", "12", ["LOC"])}
    result = [
        {"from_name": name, "value": dict(zip(("start", "end", "labels"), span, strict=True))}
        for name, span in spans.items()
    ]
    content = json.dumps([task("Anna in Oslo") | {"annotations": [{"result": result}]}])
    assert entities(*tagged(tmp_path / "a.json", content)) == [("Anna", "PER"), ("Oslo", "LOC")]
    assert entities(*tagged(tmp_path / "a.json", content, label=("places",))) == [("Oslo", "LOC")]


def test_annotations_of_spans_must_agree(tmp_path):
    span = {"start": 0, "end": 4, "labels": ["PER"]}
    assert tagged(tmp_path / "a.json", json.dumps([task("Anna", [span], [span])]))
    with pytest.raises(ValueError, match="disagree: PER at 0-4 and nothing"):
        tagged(tmp_path / "a.json", json.dumps([task("Anna", [span], [])]))


def test_a_multi_label_model_reads_the_annotation_tools_too(tmp_path):
    both = {"choices": ["art", "law"]}
    prodigy = [{"text": "a", "accept": ["art", "law"], "answer": a} for a in ("accept", "reject")]
    for name, content in {
        "a.json": json.dumps([task("a", [both])]),
        "a.csv": table({"text": "a", "label": json.dumps(both), "annotator": 1}),
        "b.json": json.dumps(prodigy),
    }.items():
        outputs = "art", "law", "war"
        (row,) = read(tmp_path / name, content, head=MULTI_LABEL, outputs=outputs, notify=len)
        assert [label.name for label in row.labels] == ["art", "law"]


def test_a_rerankers_passages_under_any_of_their_names(tmp_path):
    lists = {"query": "q", "pos": ["[1]"], "neg": ["b", "c, d"]}
    mined = {"anchor": "q", "positive": "[1]", "negative_1": "b", "negative_2": "c, d"}
    for name, content in {
        "a.jsonl": json.dumps(lists | {"pos_scores": [1], "neg_scores": [0, 0], "prompt": ""}),
        "b.jsonl": json.dumps({"query": "q", "positives": "[1]", "negatives": lists["neg"]}),
        "a.csv": table(lists),
        "b.csv": table(mined | {"negative_3": ""}),
    }.items():
        rows = read(tmp_path / name, content, head=RERANKER)
        assert [row.text for row in rows] == [("q", "[1]", "b"), ("q", "[1]", "c, d")]


def test_a_model_with_one_output_can_be_asked_about_one_text(tmp_path):
    (row,) = read(tmp_path / "a.txt", "a fine film", "ignored", head=RERANKER)
    assert fields_of(RERANKER, row.text) == {"text": "a fine film"}


ROWS = [{"text": "a fine film", "label": "1"}, {"text": "see:\n```\ncode\n```\n", "label": "0"}]
FORMS = {
    "a.csv": table(*ROWS),
    "a.json": json.dumps(ROWS, indent=1) + "\n",
    "a.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("form", "outside"),
    [
        ("{}", 0),
        ("```csv\n{}```\n", 0),
        ("\n~~~\n{}~~~", 0),
        ("```\n{}", 0),
        ("Here it is:\n\n```\n{}```\n\nAnything else, at all?\n", 2),
    ],
)
def test_a_markdown_fence_holds_the_rows(name, form, outside, tmp_path):
    said = []
    rows = read(tmp_path / name, form.format(FORMS[name]), notify=said.append)
    assert [(row.text[0].strip(), row.label.name) for row in rows] == [
        (row["text"].strip(), row["label"]) for row in ROWS
    ]
    assert [notice[-9:] for notice in said] == [f"fence: {outside}."] * bool(outside)


def test_other_markdown(tmp_path):
    rows = read(tmp_path / "a.csv", "```\n| text | label |\n|:---|---|\n| a | 1 |\n```")
    assert [(row.text, row.where[-6:]) for row in rows] == [(("a",), "line 4")]
    lines = ["Try this:", "```", "a", "```"]
    assert [row.text[0] for row in read(tmp_path / "a.txt", "\n".join(lines), "ignored")] == lines
    with pytest.raises(ValueError, match="second Markdown fence, at line 5"):
        read(tmp_path / "a.csv", "```\ntext,label\na,1\n```\n" * 2)


@pytest.mark.parametrize(
    ("name", "content", "columns", "advised"),
    [
        ("a.csv", "text,label\n,1\na,1\n", {}, {"--skip-bad-rows"}),
        ("a.csv", "text,label\n,1\n,0\n", {}, set()),
        ("a.txt", "a\nb\n", {}, set()),
        ("a.csv", "text,stars\na,1\n", {}, {"--label-column"}),
        ("a.csv", "id,text\n1,a\n", {}, set()),
        ("a.csv", "review,stars\na,1\n", {}, {"--text-column", "--header"}),
        ("a.csv", "a,1,2\n", {"header": ("text", "label")}, set()),
        ("a.jsonl", '{"review": "a", "label": 1}', {}, {"--text-column"}),
        ("a.jsonl", '{"text": "a", "label": [[0, 1, "PER"]]}', {}, set()),
        ("a.jsonl", '{"text": "a", "label": "#N/A"}', {}, {"--label-map"}),
        ("a.jsonl", '{"text": "\\udc4d", "label": 1}', {}, set()),
        ("a.jsonl", '{"query": "a", "doc": "b"}', {"head": RERANKER}, set()),
        ("a.jsonl", '{"query": "a", "pos": ["b"], "neg": ["c"]}', {}, set()),
        ("a.json", '{"sst2": [], "rte": []}', {}, {"--task"}),
    ],
)
def test_an_error_advises_only_options_that_can_help(name, content, columns, advised, tmp_path):
    for options, expected in (OPTIONS, advised), ((), set()):
        with pytest.raises(ValueError, match=name) as raised:
            read(tmp_path / name, content, options=options, **columns)
        assert set(re.findall(r"--[a-z-]+", str(raised.value))) == expected


def test_plain_files_import_nothing_heavy(tmp_path):
    forms = FORMS | {"a.tsv": "text\ncafé\n", "a.txt": "\ufeffcafé\n"}
    for name, content in forms.items():
        (tmp_path / name).write_text(content, "utf-8")
    code = f"""
import sys
sys.modules |= dict.fromkeys("chardet datasets numpy openpyxl pandas pyarrow torch".split())
from imkern.runtime.data.rows import first_texts
print(sum(len(first_texts({str(tmp_path)!r} + "/" + name, None, 9)) for name in {[*forms]}))
"""
    assert run_python("-c", code).strip() == "8"
