"""With no new rows, a repair certifies the guarded rows for a served precision."""

import json
import re
import shlex
import shutil

import pytest
from transformers import AutoTokenizer

import imkern
from imkern.runtime.certificates import served
from imkern.runtime.certificates.stored import certificate_of
from imkern.runtime.engine import PRECISIONS
from imkern.runtime.loading import ready
from imkern.runtime.predict.decisions import gaps
from imkern.runtime.reading import read_classifier
from imkern.runtime.storage.evidence import evidence_of
from tests.support import command, save, tiny_classifier, write_rows
from tests.warp.cases import TOKENIZER, problem


def repaired(family, folder):
    """Half of its remain rows were wrong to begin with, and have no room to spare."""
    model = tiny_classifier(family, hidden=64, inner=128)
    wrong, right = problem(model, 23, 20)
    tokenizer = AutoTokenizer.from_pretrained(save(model, f"{folder}-stock"))
    result = imkern.repair(model, tokenizer, wrong[:3], wrong[3:] + right, holdout=False)
    result.save(folder)
    return model, result


def checked(folder, precision):
    certificate, classifier = certificate_of(folder), read_classifier(folder, "cpu")
    return ready(classifier, precision, "auto", certificate)[1]


def margins(folder):
    return {row["text"]: row["margin"] for row in certificate_of(folder)["rows"]}


@pytest.mark.parametrize("family", ["bert", "modernbert"], ids=["head", "inner"])
def test_the_advised_command_gives_a_folder_that_serves(family, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repaired(family, "my model")
    status, _, said = command(capsys, "serve", "my model", "--precision", "int8", "--port", 0)
    assert (status, "below its margin -" in said) == (1, True)
    advised = re.search("`imkern (.*)`", said)[1]
    assert advised in command(capsys, "verify", "my model", "--precision", "int8")[1]
    status, printed, _ = command(capsys, *shlex.split(advised))
    assert (status, "no new rows to repair" in printed) == (0, True)

    old, new, rows = margins("my model"), margins("NEW"), certificate_of("NEW")["rows"]
    assert old.keys() == new.keys()
    assert all(new[text] >= old[text] for text in old)
    logits = read_classifier("NEW", "cpu").frozen("int8").text_logits([(text,) for text in new])
    assert (gaps(logits, [row["label_id"] for row in rows]) >= [*new.values()]).all()
    assert command(capsys, "verify", "NEW", "--precision", "int8")[0] == 0
    assert command(capsys, "revert", "NEW", "--out", "back")[0] == 0
    assert margins("back") == old
    shutil.rmtree("NEW.evidence")
    assert imkern.load("NEW", "int8", "cpu").predict("a film")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_other_arithmetic_is_checked_by_the_rows_and_renewed(precision, tmp_path, monkeypatch):
    model, _ = repaired("bert", tmp_path / "first")
    with monkeypatch.context() as earlier:
        earlier.setattr(served, "instructions", lambda *_: "an abacus")
        imkern.repair(model, TOKENIZER, precision=precision).save(old := tmp_path / "old")
    assert certificate_of(old)["precisions"] == {precision: "an abacus"}
    assert checked(old, precision) == (
        served.FINGERPRINT_ONLY if precision == "fp32" else served.VERIFIED
    )
    imkern.repair(imkern.from_pretrained(old), TOKENIZER, []).save(new := tmp_path / "new")
    assert checked(new, precision) == served.FINGERPRINT_ONLY
    assert margins(new).keys() == margins(old).keys()


def test_it_can_forget_rows_too(tmp_path, capsys):
    _, result = repaired("bert", old := tmp_path / "old")
    gone = write_rows(tmp_path / "gone.jsonl", [{"text": (text := result.rows[-1]["text"])}])
    words = "repair", old, "--forget", gone, "--precision", "int8", "--out", tmp_path / "new"
    status, printed, _ = command(capsys, *words, "--json")
    assert (status, [*json.loads(printed)["precisions"]]) == (0, ["int8"])
    assert margins(old).keys() - margins(tmp_path / "new").keys() == {text}


def test_there_must_be_something_to_certify(tmp_path, capsys):
    folder = save(model := tiny_classifier(), tmp_path / "stock")
    words = "repair", folder, "--precision", "int8", "--out", tmp_path / "new"
    assert "no earlier repair" in command(capsys, *words)[2]
    assert "--repair is needed" in command(capsys, *words, "--cover", "typos")[2]
    rows = problem(model, 1, 0)[0]
    imkern.repair(model, TOKENIZER, rows)
    with pytest.raises(ValueError, match="cover is for the rows to repair"):
        imkern.repair(model, TOKENIZER, cover="typos")
    with pytest.raises(ValueError, match="none is left"):
        imkern.repair(model, TOKENIZER, forget=rows)


def test_an_im_models_rows_run_in_other_fp32_arithmetic(tmp_path, monkeypatch):
    """Its connections may amplify a difference that the cushion covers in a stock model."""
    model = imkern.apply(tiny_classifier(), imkern.IMConfig(solver="polyak", steps=1))
    imkern.repair(model, TOKENIZER, *problem(model, 1, 2)).save(tmp_path)
    assert checked(tmp_path, None) == served.FINGERPRINT_ONLY
    monkeypatch.setattr(served, "instructions", lambda *_: "an abacus")
    assert checked(tmp_path, None) == served.VERIFIED
    shutil.rmtree(evidence_of(tmp_path))
    with pytest.warns(UserWarning, match="IM connections may amplify"):
        assert checked(tmp_path, None) == served.FINGERPRINT_ONLY
