"""Files as people save them."""

import pytest

from imkern.data.texts import read_texts

TEXTS = [('He said "no", twice; loudly',), ("NA",), ("café",)]
CSV = 'id,text\n1,"He said ""no"", twice; loudly"\n2,NA\n3,café\n'
PLAIN = "".join(f"{text}\n" for (text,) in TEXTS)


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("WINDOWS.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("title.csv", "My reviews, 2026\n,\n" + CSV),
        ("header.csv", CSV.replace("id,text", '"ID", Sentence ')),
        ("empty rows.csv", CSV.replace("\n2", "\n\n,\n2") + ",\n"),
        ("semicolons.csv", 'id;text\n1;"He said ""no"", twice; loudly"\n2;NA\n3;café'),
        ("quoted.tsv", 'id\ttext\n1\t"He said ""no"", twice; loudly"\n2\tNA\n3\tcafé\n'),
        ("glue.tsv", "sentence\tlabel\n" + PLAIN.replace("\n", " \t1\n")),
        ("spreadsheet.txt", "Text\tlabel\n" + PLAIN.replace("\n", "\t1\n")),
        ("lines.txt", "\n" + PLAIN + "\n"),
        (
            "a.jsonl",
            '{"Text": "He said \\"no\\", twice; loudly"}\n\n{"text":"NA"}\n{"text":"café"}',
        ),
    ],
)
def test_every_form_gives_the_same_texts(tmp_path, name, content):
    assert read_texts(write(tmp_path, name, content)) == TEXTS


@pytest.mark.parametrize("rows", ['"open\tb\nc\td\n', '"open\tb\nc"\td\n'])
def test_an_unbalanced_quote_in_a_tsv_loses_no_row(tmp_path, rows):
    pairs = read_texts(write(tmp_path, "a.tsv", "question\tsentence\n" + rows))
    assert pairs == [tuple(row.split("\t")) for row in rows.splitlines()]


def test_a_column_can_be_named(tmp_path):
    assert read_texts(write(tmp_path, "a.csv", CSV.replace("text", "Review")), "review") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "holds no text"),
        ("a.csv", "text\n", "holds no text"),
        ("a.csv", "id,review\n1,fine\n", "starts with 'id,review'.*--column"),
        ("a.csv", "text,Text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "id,text\n1,good, really\n", "line 2, has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 3: unexpected end"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text"\n', "line 2, is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n', "row 2: 'text' is None"),
        ("a.csv", "id,text\n1,a\n2,\n", "row 2: 'text' is ''"),
        ("a.xlsx", "", "must be a .txt"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_texts(write(tmp_path, name, content))
