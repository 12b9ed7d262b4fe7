"""Guarantees over typos and synonyms, and in a served precision."""

import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.compiled.processor import best
from imkern.runtime.data.synonyms import read_synonyms
from imkern.runtime.predict.decisions import gaps
from imkern.runtime.storage.evidence import evidence_of
from imkern.runtime.text import edits
from imkern.runtime.text.edits import Rule
from imkern.tools.warp.certify.verify import verify
from tests.support import clone, command, save, tiny_classifier, write_rows
from tests.warp.cases import INNER, TOKENIZER, changed, gaps_of, problem

LETTERS = "abcdefghijklmnopqrstuvwxyz"
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{c}" for c in LETTERS)]
SPELLER = transformers.BertTokenizer({piece: i for i, piece in enumerate(PIECES)})
# "cat", by the rule's definition: dropped, doubled, swapped, and the keys around c, a and t.
CAT = "at ct ca ccat caat catt act cta xat vat dat fat cst cqt cwt czt car cay caf cag".split()  # noqa: SIM905


def all_variants(rule, *text):
    return [edits.changed(text, change) for change in rule.within(text).changes(text)]


def test_the_typos_of_a_text():
    found = all_variants(Rule(("typos",)), "a cat, 12 of", "ok")
    assert sorted(found) == sorted((f"a {typo}, 12 of", "ok") for typo in CAT)
    assert {("Xat",), ("Cst",)} < set(all_variants(Rule(("typos",)), "Cat"))
    assert len(found := all_variants(Rule(("typos",)), "üüß")) == len(set(found)) == 5


def test_synonyms_keep_the_case_and_match_whole_words():
    rule = Rule(("synonyms",), read_synonyms([["OK", "so-so"], ["far", "off"]]))
    found = all_variants(rule, "Ok, okay", "SO-SO")
    assert sorted(found) == [("Ok, okay", "OK"), ("So-so, okay", "SO-SO")]
    assert rule.within(("Ok, okay",)).synonyms == {"ok": ["so-so"]}


@torch.no_grad()
def least_gap(model, texts, label):
    logits = model(**SPELLER(texts, padding=True, return_tensors="pt")).logits
    return float((logits[:, label] - logits[:, 1 - label]).min())


@pytest.fixture(scope="module")
def covered(tmp_path_factory):
    """A model that spells, the label that it does not give "a cat", and a covered repair."""
    torch.manual_seed(0)
    model, folder = tiny_classifier(vocab_size=len(PIECES), layers=1), tmp_path_factory.mktemp("c")
    label = int(least_gap(model, ["a cat"], 0) > 0)
    rows, remain = [{"text": "a cat", "label": label}], [{"text": t} for t in ("dog", "a bird")]
    how = {"cover": ["typos", "synonyms"], "synonyms": [["cat", "puss"]]}
    (result := imkern.repair(repaired := clone(model), SPELLER, rows, remain, **how)).save(folder)
    return model, repaired, label, result, folder


def test_every_variant_gets_the_margin(covered, capsys):
    model, repaired, label, result, folder = covered
    texts = [f"a {word}" for word in (*CAT, "puss")]
    imkern.repair(plain := clone(model), SPELLER, [{"text": "a cat", "label": label}])
    assert least_gap(plain, texts, label) < 1 <= least_gap(repaired, texts, label)
    assert "All 21 variants that are one typo or one synonym away" in str(result)
    assert "ccat" not in (stored := (evidence_of(folder) / "certificate.json").read_text())
    assert json.loads(stored)["rows"][-1]["covers"][0]["synonyms"] == {"cat": ["puss"]}
    assert "all 3 rows and their 21 variants" in command(capsys, "verify", folder)[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"margin": 99}, "row 3, with 'at'"),
        ({"synonyms": {"a": ["zzz"], "cat": ["puss"]}}, "has 22 variants, and 21 were"),
        ({"version": 2}, "upgrade imkern"),
        ({"kinds": ["rhymes"]}, "is damaged"),
        ({"synonyms": 3}, "is damaged"),
    ],
)
def test_verify_enumerates_again(covered, change, message, tmp_path, capsys):
    path = shutil.copytree(evidence_of(covered[-1]), tmp_path / "copy") / "certificate.json"
    certificate = json.loads(path.read_text())
    certificate["rows"][-1]["covers"][0] |= change
    path.write_text(json.dumps(certificate))
    status, printed, said = command(capsys, "verify", covered[-1], "--evidence", path.parent)
    assert (status, message in printed + said) == (1, True)


def test_a_later_repair_guards_the_variants_but_those_it_relabels(covered, tmp_path):
    _, repaired, label, _, _ = covered
    rows = [{"text": text, "label": 1 - label} for text in ("a car", "a cut")]
    result = imkern.repair(model := clone(repaired), SPELLER, rows)
    assert result.success
    assert least_gap(model, [f"a {word}" for word in CAT if word != "car"], label) >= 1
    assert "with 'car' ('a car') is overridden" in str(result)
    result.save(tmp_path)
    assert [verify(tmp_path, "cpu")[name] for name in ("problems", "variants")] == [[], 20]

    result = imkern.repair(clone(repaired), SPELLER, [{"text": "a cat", "label": 1 - label}])
    assert (result.success, [row["covers"] for row in result.rows]) == (True, [[]] * 4)


def test_a_cover_that_cannot_hold_is_not_certified(tmp_path):
    model = tiny_classifier()
    table = model.bert.embeddings.word_embeddings.weight.data
    table[TOKENIZER.vocab["city"]] = table[TOKENIZER.vocab["river"]]
    label = int(gaps_of(model, [{"text": "a river", "label": 0}]) > 0)
    rows = [{"text": "a road", "label": label}], [{"text": "a river"}]
    how = {"cover": "synonyms", "synonyms": [["road", "city", "table"]], "preprocess": "never"}
    result = imkern.repair(model, TOKENIZER, *rows, allow_partial=True, **how)
    assert (result.report["status"], result.rows[0]["status"]) == ("partial", "holds")
    assert "The variant repair, row 1, with 'city'" in str(result)
    result.save(tmp_path)
    assert [verify(tmp_path, "cpu")[name] for name in ("problems", "variants")] == [[], 0]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"cover": ["typo"]}, "must name some of"),
        ({"cover": "typos", "synonyms": [["a", "b"]]}, "cover does not name synonyms"),
        ({"cover": "synonyms", "synonyms": ["good", "fine"]}, "lists of single words"),
        ({"cover": "typos"}, r"different labels.* repair, row 2, with 'cat'"),
        ({"cover": "typos", "repair": [{"text": "cat " * 9999, "label": 0}]}, "199,980 variants"),
        ({"precision": "int4"}, "precision='int4'"),
    ],
)
def test_what_is_refused(covered, how, message):
    rows = [{"text": "cat", "label": 0}, {"text": "fat", "label": 1}]
    with pytest.raises(ValueError, match=message):
        imkern.repair(model := clone(covered[0]), SPELLER, **{"repair": rows} | how)
    assert changed(model, covered[0]) == []


def served_gaps(model, rows):
    frozen = LiveClassifier(model, TOKENIZER).frozen("int8")
    logits = frozen.logits(frozen.encoder.tokens([(row["text"],) for row in rows]))
    return gaps(logits, torch.tensor([row["label"] for row in rows]))


@pytest.mark.parametrize("layer", [None, INNER])
def test_margins_hold_in_int8(layer, tmp_path, capsys):
    model = tiny_classifier()
    model.classifier.weight.data *= 6  # so that int8 moves the gaps well past the solver's aim
    (repair, remain), out = problem(model, 12, 12), tmp_path / "out"
    imkern.repair(plain := clone(model), TOKENIZER, repair, remain, layer=layer)
    assert served_gaps(plain, repair).min() < 1

    files = write_rows(tmp_path / "a.jsonl", repair), write_rows(tmp_path / "b.jsonl", remain)
    words = "repair", save(model, tmp_path / "m"), "--repair", files[0], "--remain", files[1]
    words += ("--out", out, "--precision", "int8", *(["--layer", layer] if layer else []))
    assert command(capsys, *words)[0] == 0
    assert "Add --precision int8" in command(capsys, "verify", out)[1]
    status, printed, _ = command(capsys, "verify", out, "--precision", "int8")
    assert (status, f"was made with {best('int8')}" in printed) == (0, True)

    loaded = imkern.from_pretrained(out)
    again = imkern.repair(loaded, TOKENIZER, problem(loaded, 2, 0, seed=1)[0], layer=layer)
    assert list(again.report["precisions"]) == ["int8"]
    assert min(served_gaps(loaded, repair).min(), gaps_of(loaded, repair).min()) >= 1


@given(st.text("aabqZé", min_size=3, max_size=9))
@settings(derandomize=True, database=None, max_examples=200)
def test_variants_are_counted_without_being_made(word):
    rule, text = Rule(("typos", "synonyms"), {"cat": ["puss", "tom"]}), (f"{word} cat", "a Cat")
    assert rule.count(text) == len([*rule.changes(text)])


@pytest.mark.parametrize(
    ("text", "message"),
    [("a a " + "ab" * 8000, "variants, which"), ("a. " * 10**6 + "ab" * 99, "characters")],
    ids=["many", "large"],
)
def test_too_many_variants_are_refused_before_any_is_made(text, message, monkeypatch):
    monkeypatch.setattr(Rule, "changes", lambda *_: pytest.fail("a variant was made"))
    with pytest.raises(ValueError, match=message):
        imkern.repair(tiny_classifier(), SPELLER, [{"text": text, "label": 0}], cover="typos")
