"""Files as people save them."""

import json
import os
import uuid
from dataclasses import replace
from pathlib import Path

import datasets
import openpyxl
import pandas
import pyarrow
import pytest
from pyarrow import parquet

from imkern.runtime.data import sources
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.labels import Classes
from imkern.runtime.data.rows import read_rows
from tests.data.cases import OPTIONS

TEXTS = ['He said "no", twice; loudly', "NA", "null", "café"]
LABELS = [0, 1, 1, 0]
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]
EXPECTED = [((text,), label) for text, label in zip(TEXTS, LABELS, strict=True)]
CLASSES = Classes(["negative", "positive"])
CSV = 'id,text,label\n1,"He said ""no"", twice; loudly",0\n2,NA,1\n3,null,1\n4,café,0\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
OUTSIDE = os.environ.get("IMKERN_ORACLE")


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def separated(by):
    return CSV.replace(",", by).replace(f'""{by} twice', '"", twice')


def read(source, columns=None, classes=CLASSES):
    rows = read_rows(source, replace(columns or Columns(), options=OPTIONS), most=100)
    return [(row.text, classes.index(row.label, row.where)) for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("WINDOWS.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("mac.csv", CSV.replace("\n", "\r")),
        ("title.csv", "My reviews, 2026\n,\n" + CSV),
        ("wide title.csv", "Reviews, by week, 2026\n" + CSV),
        ("notes.csv", "Made by,Shop,2026\nOf,kettles,all\n\n" + CSV),
        ("named title.csv", "Text\n" + CSV),
        ("joined marks.csv", CSV.replace("\n3", "\n\ufeffid,text,label\n3")),
        ("fasttext.txt", "".join(f"__label__{y} {t}\n" for (t,), y in EXPECTED)),
        ("fasttext.train", "".join(f"{t}\t__label__{y}\n" for (t,), y in EXPECTED)),
        ("predicted.json", json.dumps({"format": 1, "predictions": ROWS})),
        ("header.csv", CSV.replace("id,text,label", '"ID", Sentence ,Gold Label')),
        ("empty rows.csv", CSV.replace("\n2", "\n\n,,\n2") + ",\n"),
        ("joined.csv", CSV.replace("\n3", "\nid,text,label\n3")),
        ("floats.csv", CSV.replace(",1\n", ",1.0\n").replace(",0\n", ",0.0\n")),
        ("names.csv", CSV.replace(",1\n", ",POSITIVE\n").replace(",0\n", ", Negative\n")),
        ("semicolons.csv", separated(";").replace(";1\n", ";1,0\n")),
        ("quoted.tsv", separated("\t")),
        ("spreadsheet.txt", "Text\tlabel\n" + "".join(f"{t}\t{y}\n" for (t,), y in EXPECTED)),
        ("glue.tsv", "sentence\tlabel\n" + "".join(f"{t} \t{y}\n" for (t,), y in EXPECTED)),
        ("a.jsonl", JSONL.replace('"text"', '"Text"').replace("\n", "\n\n")),
        ("lines.json", JSONL),
        ("array.jsonl", json.dumps(ROWS, indent=1)),
        ("numpy.csv", CSV.replace(",1\n", ",1.000e+00\n").replace(",0\n", ",0E+00\n")),
        ("rows.json", json.dumps(ROWS)),
        ("columns.json", json.dumps({"text": TEXTS, "label": LABELS})),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, name, content):
    assert read(write(tmp_path, name, content)) == EXPECTED


def test_collections_parquet_and_saved_data_sets(tmp_path):
    """The data set numbers its classes the other way round, and its names settle that."""
    kind = datasets.ClassLabel(names=["positive", "negative"])
    named = datasets.Dataset.from_dict({"text": TEXTS, "label": [1 - y for y in LABELS]})
    named = named.cast_column("label", kind)
    named.to_parquet(tmp_path / "a.parquet")
    named.save_to_disk(tmp_path / "saved")
    for source in ROWS, pandas.DataFrame(ROWS), named, tmp_path / "a.parquet", tmp_path / "saved":
        assert read(source) == EXPECTED


@pytest.mark.parametrize("form", ["pandas", "numpy", "arrow"])
def test_a_data_set_in_any_format(form):
    rows = datasets.Dataset.from_list(ROWS)
    assert read(rows.with_format(form)) == EXPECTED
    assert read(rows.to_iterable_dataset().with_format(form)) == EXPECTED


def test_parquet_with_columns_that_datasets_has_no_type_for(tmp_path):
    kind = datasets.ClassLabel(names=["positive", "negative"])
    named = datasets.Dataset.from_dict({"text": TEXTS, "label": [1 - y for y in LABELS]})
    ids = [uuid.UUID(int=i) for i in range(4)]
    for table in pyarrow.Table.from_pylist(ROWS), named.cast_column("label", kind).data.table:
        tags = pyarrow.array([[("k", 1)]] * 4, pyarrow.map_(pyarrow.string(), pyarrow.int8()))
        table = table.append_column("tags", tags)
        table = table.append_column("id", pyarrow.array([i.bytes for i in ids], pyarrow.uuid()))
        parquet.write_table(table, path := tmp_path / "a.parquet")
        assert read(path) == EXPECTED
        assert read_rows(path, Columns(keep=("id",)), most=9)[1].kept == (str(ids[1]),)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook(tmp_path):
    cells = [[text, label] for (text,), label in EXPECTED]
    rows = [["My reviews"], [], ["Text", "Label"], *cells[:2], [], *cells[2:]]
    path = workbook(tmp_path / "a.xlsx", Notes=[["from the shop"]], Rows=rows)
    assert read(path) == EXPECTED
    assert read_rows(path, most=9)[2].where == f"{path}, row 7"
    assert read(workbook(path, Rows=cells), Columns(header=("text", "label"))) == EXPECTED
    workbook(path, Train=rows, Test=[["text", "label"], [1984, 1.0]])
    with pytest.raises(ValueError, match=r"\['Train', 'Test'\].*a.xlsx:Train"):
        read(path)
    assert read(f"{path}:test") == [(("1984",), 1)]


def test_a_folder_with_a_subfolder_for_each_class(tmp_path):
    root, said = tmp_path / "train", []
    for i, ((text,), label) in enumerate(EXPECTED):
        (folder := root / CLASSES.names[label]).mkdir(parents=True, exist_ok=True)
        write(folder, f"{i}.txt" if i else "0", text + "\n")
        write(folder, ".DS_Store", b"\xff")
    write(root, "README.txt", "These are reviews.")
    assert read(root, Columns(notify=said.append)) == sorted(EXPECTED, key=lambda row: row[1])
    assert said == [f"Left out of {root}, files outside the classes' subfolders: 1."]
    with pytest.raises(ValueError, match=r"has the splits \['train'\]"):
        read(tmp_path)
    write(root / "positive", "more.csv", CSV)
    with pytest.raises(ValueError, match=r"more\.csv is not a \.txt file"):
        read(root, Columns(notify=said.append))


@pytest.mark.parametrize(
    "content",
    [
        "prompt,kind\na cat,image\na poem,text\na dog,image\n",
        "prompt,kind\na poem,text\na dog,image\n",
        "prompt,kind\n\na poem,text\n\na dog,image\n",
        ",prompt,kind\n0,a poem,text\n1,a dog,image\n",
        "prompt,kind\na cat,image\nlabel,text\na dog,image\n",
        "prompt,kind\na cat,image;text\na dog,image\n",
        "prompt\na cat\ntext\na dog\n",
    ],
)
def test_a_cell_that_names_a_column_is_no_header(tmp_path, content):
    path = write(tmp_path, "a.csv", content)
    with pytest.raises(ValueError, match=r"starts with ',?prompt.*--text-column"):
        read(path)
    rows = read_rows(path, Columns(text=("prompt",)), most=9, labels="ignored")
    assert len(rows) == len([line for line in content.splitlines() if line]) - 1


@pytest.mark.parametrize(
    ("content", "header", "texts"),
    [
        ("text,kind\nsentence,label\na,b\n", (), ["sentence", "a"]),
        ("text\na\ntext\nb\n", (), ["a", "text", "b"]),
        ("Words\n\ntext\na\n", (), ["a"]),
        ("a,b\nsentence,label\nc,d\n", ("text", "label"), ["a", "sentence", "c"]),
    ],
)
def test_no_row_is_lost_to_a_header(tmp_path, content, header, texts):
    path = write(tmp_path, "a.csv", content)
    rows = read_rows(path, Columns(header=header), most=9, labels="ignored")
    assert [row.text[0] for row in rows] == texts


@pytest.mark.parametrize("by", [",", "\t"])
def test_a_long_cell_is_read_and_changes_no_other_row(tmp_path, by):
    long = "word " * 30_000 + "end"
    path = write(tmp_path, "a.csv", separated(by) + by.join(["5", long, "1"]))
    assert read(path) == [*EXPECTED, ((long,), 1)]
    bare = write(tmp_path, "b.csv", by.join([long, "1"]))
    assert read(bare, Columns(header=("text", "label"))) == [((long,), 1)]


def test_a_quoted_tab_changes_no_other_row(tmp_path):
    path = write(tmp_path, "a.tsv", separated("\t") + '5\t"a\tb"\t1\n')
    assert read(path) == [*EXPECTED, (("a\tb",), 1)]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("a.csv", CSV, [b"5,,1", b"6,a,", b"7,a,#N/A", b"8,a,b,c", b"9,caf\xe9,1"]),
        ("a.jsonl", JSONL, [b"{", b"[]", b"{}", b'{"text": "a"}', rb'{"text":"\ud83d","label":1}']),
    ],
    ids=["csv", "jsonl"],
)
def test_bad_rows_stop_the_reader_or_are_listed_and_counted(tmp_path, name, good, bad):
    *before, last = good.encode().splitlines()
    path, said = write(tmp_path, name, b"\n".join([*before, *bad, last])), []
    with pytest.raises(ValueError, match=rf"line {len(before) + 1}\b.*--skip-bad-rows"):
        read(path, Columns(encoding="utf-8"))
    assert read(path, Columns(encoding="utf-8", skip_bad_rows=True, notify=said.append)) == EXPECTED
    assert said.pop() == f"Left out of {path}, bad rows: 5."
    for number, message in zip(range(len(before) + 1, len(before) + 6), said, strict=True):
        assert message.startswith(f"Skipped: {path}, line {number}")


@pytest.mark.parametrize(
    ("content", "message"),
    [("text,stars\na,1\n", "--label-column"), ("text,label\n,1\n", "no text that can be used")],
)
def test_skipping_hides_no_fault_of_the_whole_file(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(write(tmp_path, "a.csv", content), Columns(skip_bad_rows=True, notify=len))


def test_a_name_on_the_hub(monkeypatch):
    calls = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or ROWS)
    assert read("nyu-mll/glue:sst2:validation[:4]") == EXPECTED
    assert calls == [(("nyu-mll/glue", "sst2"), {"split": "validation[:4]"})]


def test_a_text_on_each_line(tmp_path):
    path = write(tmp_path, "a.txt", "\n" + "\n".join(TEXTS) + "\n\n")
    assert [row.text[0] for row in read_rows(path, most=9, labels="ignored")] == TEXTS


@pytest.mark.parametrize("rows", ['"open\tb\nc\td\n', '"open\tb\nc"\td\n'])
def test_an_unbalanced_quote_in_a_tsv_loses_no_row(tmp_path, rows):
    path = write(tmp_path, "a.tsv", "question\tsentence\n" + rows)
    pairs = [row.text for row in read_rows(path, most=9, labels="ignored")]
    assert pairs == [tuple(row.split("\t")) for row in rows.splitlines()]


def test_a_row_that_is_too_wide_does_not_hide_an_unbalanced_quote(tmp_path):
    path = write(tmp_path, "a.tsv", 'question\tsentence\n"a\tb\nc"\td\ne\tf\tg\n')
    rows = read_rows(path, Columns(skip_bad_rows=True, notify=len), most=9, labels="ignored")
    assert [row.text for row in rows] == [('"a', "b"), ('c"', "d")]


def test_columns_can_be_named(tmp_path):
    odd = write(tmp_path, "a.csv", CSV.replace("text,label", "Review,Stars"))
    assert read(odd, Columns(text=("review",), label=("stars",))) == EXPECTED
    bare = write(tmp_path, "b.csv", CSV.partition("\n")[2])
    assert read(bare, Columns(header=("id", "text", "label"))) == EXPECTED


def test_advglue_is_matched_by_its_classes_names(tmp_path):
    row = {"label": 0, "premise": "a", "hypothesis": "b", "original_premise": "c", "method": "T3"}
    path = write(tmp_path, "dev.json", json.dumps({"mnli": [row], "rte": []}))
    with pytest.raises(ValueError, match="--task mnli"):
        read(path)
    (found,) = read_rows(path, Columns(tasks=("mnli",)), most=9)
    assert found[3:6] == ("mnli", "T3", ("c", "b"))
    assert Classes(["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]).find(found.label) == 2
    assert Classes(["LABEL_0", "LABEL_1", "LABEL_2"]).find(found.label) == 0


def test_a_textattack_log_loses_its_marks(tmp_path):
    pair = "[[[[Premise]]]]: a [[{}]] film>>>>[[[[Hypothesis]]]]: the film"
    log = f"ground_truth_output,original_text,perturbed_text\n1.0,{pair},{pair}\n"
    (row,) = read_rows(write(tmp_path, "log.csv", log.format("good", "fine")), most=9)
    assert (row.original, row.text) == (("a good film", "the film"), ("a fine film", "the film"))
    assert CLASSES.find(row.label) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "holds no text"),
        ("a.csv", "text,label\n", "holds no text"),
        ("a.csv", "id,review\n1,fine\n", "starts with 'id,review'.*--text-column.*--header"),
        ("a.csv", "text,stars\na,1\n", "line 2 has no label.*--label-column"),
        ("a.csv", "text,label\na,\n", "line 2 has no label"),
        ("a.csv", "text,label\na,maybe\n", "line 2 has the label 'maybe'.*--label-map"),
        ("a.csv", "text,Text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "label,text\n1,good, really\n", "line 2, has 3 cells"),
        ("a.csv", 'label,text\n1,"open\n0,b\n', "line 2: unexpected end"),
        ("a.csv", "label,text\n1,a\n0,\n", "line 3: 'text' is ''"),
        ("a.csv", "label,text\n" + "1,a\n" * 101, "line 102 is past the limit of 100"),
        ("a.jsonl", JSONL + '{"text"\n', "line 5, is not JSON"),
        ("a.jsonl", JSONL + '{"text": null}\n', "line 5: 'text' is None"),
        ("a.jsonl", '{"text": "a", "label": [0, 1]}', "one label for a row"),
        ("a.json", "[1]", "row 1 must be an object"),
        ("a.parquet", CSV, "cannot be read as Parquet"),
        ("a.xlsx", CSV, "cannot be read as a workbook"),
        ("a.docx", "", "must be a .txt"),
        ("a.csv", "text,label\nthé,0\n".encode() + b"caf\xe9,1\n", "line 3 is not text.*0xe9"),
        ("a.jsonl", JSONL.encode() + b'{"text": "\xff"}', "line 5 is not text"),
        ("a.json", b'[\n{"text": "\xff"}]', "line 2 is not text"),
        ("a.jsonl", JSONL + '{"text": "yay \\ud83d"}', r"line 5 has half of a character, .ud83d"),
        ("a.jsonl", '{"text": "a", "cats": {"x": 0.3}}', "has the scores"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(write(tmp_path, name, content))


def test_json_past_its_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_JSON_BYTES", 10)
    with pytest.raises(ValueError, match=r"Save it as \.jsonl"):
        read(write(tmp_path, "a.json", json.dumps(ROWS)))


@pytest.mark.skipif(not OUTSIDE, reason="needs the public data sets: set IMKERN_ORACLE")
@pytest.mark.parametrize(
    ("name", "count", "parts", "columns"),
    [
        ("sst2/train.tsv", 67_349, {1}, None),
        ("sst2/dev.tsv", 872, {1}, None),
        ("rte/train.tsv", 2490, {2}, None),
        ("rte/dev.tsv", 277, {2}, None),
        ("qnli/train.tsv", 2000, {2}, None),
        ("qnli/dev.tsv", 2000, {2}, None),
        ("qqp/train.tsv", 2000, {2}, None),
        ("qqp/dev.tsv", 1000, {2}, None),
        ("mnli/train.tsv", 2000, {2}, None),
        ("mnli/dev.tsv", 1000, {2}, None),
        ("advglue/dev.json", 738, {1, 2}, Columns(tasks=("all",))),
        ("advglue/dev_ann.json", 738, {1, 2}, Columns(tasks=("all",))),
        ("formats/textattack_mr.csv", 400, {1}, None),
        ("formats/textattack_snli_pairs.csv", 300, {2}, None),
        ("formats/github_issues.jsonl", 100, {1}, None),
        ("formats/banking77_string_labels.csv", 616, {1}, None),
        ("formats/snli_headerless.tsv", 500, {2}, Columns(header=("label", "text", "text_pair"))),
    ],
)
def test_public_files_read_whole(name, count, parts, columns):
    path = Path(OUTSIDE, "data", name)
    rows = read_rows(path, columns, most=10**5)
    assert (len(rows), {len(row.text) for row in rows}) == (count, parts)
    assert not [row for row in rows if "[[" in "".join(row.text) and "attack" in name]
    if columns:
        with pytest.raises(ValueError, match=r"--task|--header"):
            read(path)
