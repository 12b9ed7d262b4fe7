"""Files as users have them give the rows of a clean one, or a message that names the cause."""

import bz2
import gzip
import json
import lzma
import zipfile

import pandas
import pytest

from imkern.runtime.data.columns import Columns
from imkern.runtime.data.labels import class_names
from imkern.runtime.data.other_heads import MULTI_LABEL, TAGGER
from imkern.runtime.data.rows import read_rows

ROWS = [("Win £5 today", "spam"), ("It’s at the café", "ham")]
TABLE = "text\tlabel\r\n" + "".join(f"{text}\t{label}\r\n" for text, label in ROWS)
FRAME = pandas.DataFrame(ROWS, [10, 2], ["text", "label"])


def read(path, data=None, **columns):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_rows(path, Columns(**columns), most=9)


def pairs(rows):
    return [(row.text[0], row.label.name) for row in rows]


@pytest.mark.parametrize("name", ["a.tsv", "a.txt", "a"])
@pytest.mark.parametrize("title", ["", "Messages of May\r\n\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_an_encoding_is_found_and_a_code_page_is_named(name, title, encoding, tmp_path):
    said = []
    assert (
        pairs(read(tmp_path / name, (title + TABLE).encode(encoding), notify=said.append)) == ROWS
    )
    assert ["cp1252" in one for one in said] == [True] * (encoding == "cp1252")


def test_a_named_encoding_overrides_the_guess(tmp_path):
    rows = read(tmp_path / "a.csv", "text,label\nŁódź,1".encode("cp1250"), encoding="cp1250")
    assert pairs(rows) == [("Łódź", "1")]


def test_utf16_is_never_read_as_nuls(tmp_path):
    with pytest.raises(ValueError, match=r"NUL bytes.*UTF-8"):
        read(tmp_path / "a.txt", "a\n".encode("utf-16-le"))


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_a_compressed_file(suffix, module, tmp_path):
    packed = module.compress(TABLE.encode("utf-16"))
    assert pairs(read(tmp_path / f"a.tsv.{suffix}", packed)) == ROWS
    assert (
        pairs(read(tmp_path / f"a.json.{suffix}", module.compress(FRAME.to_json().encode())))
        == ROWS
    )
    for damaged in packed[:-20], b"text,label\na,1\n":
        with pytest.raises(ValueError, match="cannot be decompressed"):
            read(tmp_path / f"a.tsv.{suffix}", damaged)


def test_an_archive_with_several_files_needs_a_choice(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/Messages", TABLE)
        archive.writestr("__MACOSX/data/._Messages", "")
    assert pairs(read(path)) == ROWS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.parquet", FRAME.to_parquet())
    with pytest.raises(ValueError, match=r"as in .*a\.zip:data/Messages"):
        read(path)
    assert pairs(read(tmp_path / "a.zip:b.parquet")) == ROWS


@pytest.mark.parametrize("name", ["a.json", "a"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_what_pandas_writes(orient, name, tmp_path):
    assert pairs(read(tmp_path / name, FRAME.to_json(orient=orient))) == ROWS


def test_pandas_values_need_a_header(tmp_path):
    data = FRAME.to_json(orient="values")
    assert pairs(read(tmp_path / "a.json", data, header=("text", "label"))) == ROWS


def test_doccanos_joined_labels(tmp_path):
    path, table = tmp_path / "a.csv", "text,label\na,toxic#insult\nb,toxic\nc,C#\nd,C##toxic\n"
    rows = read(path, table, head=MULTI_LABEL, outputs=("toxic", "insult", "C#"))
    names = [[label.name for label in row.labels] for row in rows]
    assert names == [["toxic", "insult"], ["toxic"], ["C#"], ["C#", "toxic"]]
    with pytest.raises(ValueError, match="joins several"):
        class_names(row.label for row in read(path))
    aspects = read(path, "text,label\na,FOOD#PRICE\nb,FOOD#TASTE\n")
    assert len(class_names(row.label for row in aspects)) == 2


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("O B-ORG B-LOC I-LOC", "B-ORG O O B-LOC I-LOC O"),
        ("O I-ORG I-LOC", "I-ORG O O I-LOC I-LOC O"),
        ("O S-ORG B-ORG B-LOC I-LOC E-LOC", "S-ORG O O B-LOC E-LOC O"),
        ("O ORG LOC", "ORG O O LOC LOC O"),
    ],
)
def test_doccanos_spans_become_the_models_tags(tags, expected, tmp_path):
    spans, text = [[14, 22, "LOC"], [0, 4, "ORG"]], "Fiat moved to New York."
    named = [dict(zip(("start_offset", "end_offset", "label"), one, strict=True)) for one in spans]
    for fields in {"label": spans}, {"entities": named}:
        line = json.dumps({"text": text} | fields)
        (row,) = read(tmp_path / "a.jsonl", line, head=TAGGER, outputs=tuple(tags.split()))
        assert row.text == ("Fiat moved to New York .",)
        assert [label.name for label in row.labels] == expected.split()


@pytest.mark.parametrize(
    ("spans", "columns", "message"),
    [
        ([[0, 4, "ORG"], [2, 6, "LOC"]], {"head": TAGGER}, "overlap"),
        ([[0, 99, "ORG"]], {"head": TAGGER}, "outside"),
        ([[0, 4, "ORG"]], {}, "a tagger's labels"),
    ],
)
def test_spans_that_cannot_be_used_are_named(spans, columns, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.jsonl", json.dumps({"text": "Fiat moved", "label": spans}), **columns)
