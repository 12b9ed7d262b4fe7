"""A spam filter: a decoder with few words, a flagged class, and a repair. Never regenerate it."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
from transformers import AutoConfig, AutoTokenizer

import imkern
import imkern.auto
from imkern.on_transformers.tokenizer import tokenizer_of
from imkern.runtime.data.set_aside import is_set_aside, recorded_share
from imkern.tools.hardening import report
from imkern.tools.reports import terminal
from tests.support import command, write_rows

FORMAT_5 = Path(__file__).with_name("format5")
ANSWERS = json.loads((FORMAT_5 / "answers.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_5, tmp_path / "files"))


def test_its_decoder_reads_as_it_did_also_when_saved_again():
    AutoTokenizer.from_pretrained("filter").save_pretrained("again")
    for tokenizer in map(AutoTokenizer.from_pretrained, ("filter", "again")):
        assert [tokenizer_of(tokenizer).as_read(one["text"]) for one in ANSWERS] == [
            one["read_as"] for one in ANSWERS
        ]


def test_it_gives_its_answers_through_its_windows_and_threshold():
    model, texts = imkern.load("filter"), [one["text"] for one in ANSWERS]
    numpy.testing.assert_allclose(model.logits(texts), [o["logits"] for o in ANSWERS], atol=1e-3)
    assert [one["label"] for one in model.predict(texts)] == [one["label"] for one in ANSWERS]


def test_its_certificate_verifies_and_takes_another_repair(capsys):
    def verified(folder):
        found = json.loads(command(capsys, "verify", folder, "--json")[1])
        return found["holds"], found["rows"]

    assert verified("filter") == (True, 7)
    rows = write_rows(Path("new.jsonl"), [{"text": "river mirror ticket", "label": "spam"}])
    assert (
        command(capsys, "repair", "filter", "--repair", rows, "--remain", rows, "--out", "next")[0]
        == 0
    )
    assert verified("next") == (True, 8)


def test_the_same_rows_are_set_aside():
    share = recorded_share(AutoConfig.from_pretrained("filter"))
    assert [n for n in range(30) if is_set_aside((f"row {n}",), share)] == [5, 10, 11, 16, 22, 24]


def test_its_hardening_is_reported():
    saved = json.loads(Path("hardened.evidence/hardening.json").read_text())
    assert "recall of spam" in terminal.render(report.document(report.upgraded(saved["results"])))
