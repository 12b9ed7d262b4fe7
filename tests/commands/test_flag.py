"""A flagged class: its threshold, its windows, and the commands that choose and apply them."""

import json

import numpy
import pytest
import torch
from hypothesis import given, settings, strategies

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.predict.encoder import window_starts
from imkern.runtime.predict.flag import KEY, Flag, threshold_for
from tests.commands.cases import HONEST, messages, spam_filter, with_flag, write_csv
from tests.commands.serving import serving
from tests.support import command, save, tiny_classifier, write_rows
from tests.warp.cases import TOKENIZER

FILLER = " ".join(HONEST * 6)  # longer than the model's limit


@settings(derandomize=True, max_examples=60, deadline=None)
@given(strategies.integers(1, 300), strategies.integers(1, 40))
def test_any_stretch_of_half_a_window_lies_whole_in_one(tokens, size):
    starts, half = window_starts(tokens, size), min(size // 2 + 1, size, tokens)
    assert starts[-1] + size >= tokens
    for at in range(tokens - half + 1):
        assert any(start <= at and at + half <= start + size for start in starts)


def test_the_threshold_flags_that_share_of_new_honest_texts():
    draws = numpy.random.default_rng(0).normal(size=(2000, 499)) * 10
    passed = [(row[299:] > threshold_for(row[:299], 0.01)).mean() for row in draws]
    assert numpy.mean(passed) == pytest.approx(0.01, abs=0.001)
    assert threshold_for([1.0, 3.0], 0.01) > 3


@pytest.mark.parametrize("labels", [2, 3])
def test_every_road_gives_the_highest_window_less_its_correction(labels, tmp_path, capsys):
    names = dict(enumerate(("ham", "spam", "other")[:labels]))
    model = with_flag(tiny_classifier(labels=labels, id2label=names, layers=1))
    words, folder = (HONEST * 6)[:200], save(model, tmp_path / "m")
    texts = [" ".join(words), " ".join(words[:15]), "a film"]

    def expected(text):
        parts = text.split()
        windows = [" ".join(parts[at : at + 10]) for at in window_starts(len(parts), 10)]
        logits = model(**TOKENIZER(windows, return_tensors="pt")).logits.detach()
        best = logits[(logits[:, 1] - logits[:, ::2].amax(1)).argmax()]
        return best - torch.eye(labels)[1] * {1: 0, 2: 0.25}.get(len(windows), 0.5)

    truth, loaded = torch.stack([*map(expected, texts)]), imkern.load(folder)
    numpy.testing.assert_allclose(loaded.logits(texts), truth, atol=1e-5)
    chosen = [names[int(n)] for n in (truth - 0.5 * torch.eye(labels)[1]).argmax(1)]
    rows = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    printed = json.loads(command(capsys, "predict", folder, rows, "--json")[1])["predictions"]
    for answers in loaded.predict(texts), printed:
        assert [(one["label"], one["truncated"]) for one in answers] == [(n, False) for n in chosen]
    with serving(folder) as site:
        ranked = site.ok("/predict", inputs=[[text] for text in texts], raw_scores=True)
    served = [{one["label"]: one["score"] for one in own} for own in ranked]
    logits = [[own[name] for name in loaded.labels] for own in served]
    numpy.testing.assert_allclose(logits, truth, atol=1e-5)
    assert len(loaded._model.encode([(texts[0], "a film"), ("a", "film")])[0].windows) == 40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({KEY: {"format": 3}}, "upgrade imkern"),
        ({KEY: Flag("spam").record()}, "damaged"),
        ({"thresholds": {}}, "must have that label alone"),
    ],
)
def test_a_damaged_flag_is_refused(change, message):
    (model := with_flag(spam_filter())).config.update(change)
    with pytest.raises(imkern.ImkernError, match=message):
        LiveClassifier(model, TOKENIZER)


def test_eval_attacks_the_flagged_rows_at_the_threshold_for_its_rate(tmp_path, capsys):
    rows = messages(120)
    words = "eval", save(spam_filter(), tmp_path / "m"), write_csv(tmp_path / "a.csv", rows)
    options = "--flag", "SPAM", "--false-positives", "5%", "--queries", "4"
    record = json.loads(command(capsys, *words, *options, "--json")[1])
    groups, ((chosen,),) = (
        {g["kind"]: g for g in record["groups"]},
        (one.values() for one in record["flag"]["models"]),
    )
    chances = torch.tensor(imkern.load(words[1]).logits([row["text"] for row in rows])).softmax(1)[
        :, 1
    ]
    honest = chances[[row["label"] == "ham" for row in rows]]
    assert chosen["false_positives"] == int((honest > chosen["threshold"]).sum()) / 90 == 3 / 90
    assert ["ham", "spam", 3] in record["groups"][0]["by_class"][0]["confusion"]
    assert (groups["typos"]["rows"], groups["filler before"]["accuracy"]) == (30, [0])
    assert "their accuracy is recall" in command(capsys, *words, *options, "--attack", "0")[1]
    for wrong, said in (
        (["--flag", "junk"], "not among"),
        (["--false-positives", "0.02"], "Name it with --flag"),
        (["--flag", "spam", "--false-positives", "1"], "such as 0.01 or 1%"),
    ):
        assert said in command(capsys, *words, *wrong)[2]


def test_a_hardened_filter_catches_what_hides_and_can_be_repaired(tmp_path, capsys):
    given = save(spam_filter(), tmp_path / "m"), write_csv(tmp_path / "a.csv", messages(600)[:480])
    given += "--holdout", write_csv(tmp_path / "held.csv", messages(600)[480:])
    options = "--flag spam --attack 8 --queries 6 --certify 0 --epochs 3 --learning-rate 3e-3"
    status, printed, _ = command(
        capsys, "harden", *given, *options.split(), "--out", out := tmp_path / "o"
    )
    assert (status, "recall of spam" in printed, "too few to measure 1%" in printed) == (
        0,
        True,
        True,
    )
    spam = [row["text"] for row in messages(40, 5) if row["label"] == "spam"]
    for hide in ("{} " + FILLER).format, (FILLER + " {}").format, ".".join, "⭐".join:
        caught = imkern.load(out).predict([*map(hide, spam)])
        assert [one["label"] for one in caught].count("spam") >= 9
    honest = [row["text"] for row in messages(80, 5) if row["label"] == "ham"]
    assert [one["label"] for one in imkern.load(out).predict(honest)].count("spam") <= 5

    def repair(text):
        wrong = write_rows(tmp_path / "wrong.jsonl", [{"text": text, "label": "spam"}])
        remain = write_rows(tmp_path / "remain.jsonl", [{"text": t} for t in (*honest[:9], FILLER)])
        return command(
            capsys, "repair", out, "--repair", wrong, "--remain", remain, "--out", tmp_path / "r"
        )

    assert repair("a film")[0] == 0
    assert imkern.load(tmp_path / "r").predict("a film")[0]["label"] == "spam"
    config = json.loads((path := tmp_path / "r" / "config.json").read_text())
    path.write_text(json.dumps(config | {KEY: config[KEY] | {"window": 4}}))
    with pytest.raises(imkern.ImkernError, match="certificate does not hold"):
        imkern.load(tmp_path / "r")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row | {"label": "ham"} for row in messages(40)], "with that label and without it"),
        ([row | {"text_pair": "a film"} for row in messages(40)], "these rows are pairs"),
    ],
)
def test_rows_that_cannot_make_a_filter_are_refused(rows, message):
    with pytest.raises(imkern.ImkernError, match=message):
        imkern.harden(spam_filter(), TOKENIZER, rows[:20], holdout=rows[20:], flag="spam")
