"""A filter's two readings, what its folder may tell of the rows, and how a stage is judged."""

import json

import numpy
import pytest
import torch

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.spelling import spelling_of, with_spelling
from imkern.runtime.data.rows import read_rows
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.predict.flag import KEY
from imkern.runtime.text.decoder import Decoder
from imkern.tools.evaluation.attack import CHARACTERS, Threat
from imkern.tools.evaluation.characters import _distinct
from imkern.tools.evaluation.queries import Queries, Target
from imkern.tools.hardening.judge import Judge
from imkern.tools.hardening.settings import Hardening
from imkern.tools.warp.linearise.windows import Windows
from tests.commands.cases import HONEST, messages, replace_english, spam_filter, with_flag
from tests.commands.serving import serving
from tests.commands.test_limits import Gate
from tests.support import WORDS, tiny_classifier
from tests.warp.cases import TOKENIZER

SPELT = with_spelling(TOKENIZER, Decoder({"50": " ".join(WORDS)}, {}))
DOTTED = [" ".join(".".join(word) for word in HONEST[n : n + 3]) for n in range(12)]
TEXTS = [*DOTTED, *(f"{word}{word[-1] * 3} a film" for word in HONEST), "a film"]


def random_filter():
    torch.manual_seed(0)
    return with_flag(tiny_classifier(id2label={0: "ham", 1: "spam"}, layers=1))


@pytest.mark.parametrize("version", [1, 2])
def test_a_filter_keeps_the_higher_of_its_two_scores_unless_it_is_of_format_1(version, tmp_path):
    model, texts = random_filter(), [(text,) for text in TEXTS]
    getattr(model.config, KEY)["format"] = version
    plain = LiveClassifier(model, TOKENIZER).frozen(None)
    readings = [(spelling_of(SPELT).correct(text),) for text in TEXTS]
    read, written = plain.text_logits(readings), plain.text_logits(texts)
    is_higher = (numpy.diff(written) > numpy.diff(read))[:, 0]
    assert 0 < is_higher.sum() < len(TEXTS) - 1
    truth = numpy.where(is_higher[:, None] & (version == 2), written, read)

    model.save_pretrained(tmp_path), SPELT.save_pretrained(tmp_path)
    loaded = imkern.load(tmp_path)
    with serving(tmp_path) as site:
        ranked = site.ok("/predict", inputs=[[text] for text in TEXTS], raw_scores=True)
    served = [[one["score"] for one in sorted(own, key=lambda one: one["label"])] for own in ranked]
    classifier = loaded._model
    decided = classifier.decide([own for (own,) in classifier.decisions(texts)[0]])
    for logits in loaded.logits(TEXTS), served, decided + classifier.head.offsets:
        numpy.testing.assert_allclose(logits, truth, atol=1e-5)
    assert classifier.head.settings()[KEY] == getattr(model.config, KEY)


def test_the_window_that_decides_is_that_of_the_higher_corrected_score():
    frozen, texts = LiveClassifier(random_filter(), SPELT).frozen(None), [(t,) for t in DOTTED]
    assert all(len(text.windows) == 1 + text.written > 2 for text in frozen.encode(texts))
    deciding = frozen.deciding(texts)[1]
    numpy.testing.assert_allclose(deciding[:, 0], frozen.text_logits(texts)[:, 0], atol=1e-6)


def test_the_server_answers_others_while_it_decodes_a_text(tmp_path, monkeypatch):
    random_filter().save_pretrained(tmp_path), SPELT.save_pretrained(tmp_path)
    gate = Gate(Decoder.correct, lambda decoder, text: len(text) > 1000)
    monkeypatch.setattr(Decoder, "correct", gate.function)
    with serving(tmp_path) as site:
        sent = site.send("/predict", {"inputs": "a." * 1000})
        assert gate.reached.wait(30)
        assert site("/predict", {"inputs": "a film"})[0] == 200
        gate.opened.set()
        assert site.answer(sent)[0] == 200


def test_a_repair_of_a_filter_sees_the_logits_that_are_served():
    classifier = LiveClassifier(random_filter(), SPELT).frozen(None)
    decisions = [own for (own,) in classifier.decisions([(text,) for text in TEXTS])[0]]
    (windows := Windows(classifier.head)).add(decisions)
    rows = torch.arange(len(TEXTS)).flip(0)
    outputs = torch.from_numpy(classifier.outputs(windows.decisions(rows)))
    logits = windows.logits(outputs[:, None], rows)[:, 0]
    numpy.testing.assert_allclose(logits, classifier.decide(decisions)[::-1], atol=1e-5)


def test_the_search_also_tries_a_filter_on_edits_that_spelling_undoes():
    texts, target = [("a fiilm",), ("a road",)], Target(("a film",), (1,))
    for model, tried in (random_filter(), texts[::-1]), (spam_filter(), texts[1:]):
        assert [*_distinct(Queries(LiveClassifier(model, SPELT)), target, texts)] == tried


@pytest.mark.parametrize("holdout", [None, messages(81)[80:]])
def test_a_threshold_is_never_set_on_rows_that_the_model_may_have_learnt(holdout):
    with pytest.raises(imkern.ImkernError, match="unseen rows as --holdout"):
        imkern.harden(spam_filter(), TOKENIZER, messages(80), holdout=holdout, flag="spam")


def test_only_the_evidence_tells_of_private_words_even_after_an_earlier_release(
    tmp_path, monkeypatch
):
    replace_english(monkeypatch, dict.fromkeys(WORDS, 0.01))
    earlier = Decoder({"50": " ".join([*WORDS, "hunter2"])}, {}, ("kept",), version=4)
    rows = [row | {"text": f"zorblat {row['text']}"} for row in messages(80)]
    options = {"flag": "spam", "training": False, "attack": 1, "certify": 0, "keep": ["acme"]}
    tokenizer = with_spelling(TOKENIZER, earlier)
    result = imkern.harden(spam_filter(), tokenizer, rows[:40], holdout=rows[40:], **options)
    result.save(out := tmp_path / "out")
    published = b"".join(path.read_bytes() for path in out.iterdir())
    assert [word in published for word in (b"zorblat", b"hunter2")] == [False, False]
    assert spelling_of(result.tokenizer).keep == ("acme", "kept")
    assert [word for word, _, _ in result.report["candidates"]] == ["zorblat"]
    assert "zorblat" in (tmp_path / "out.evidence" / "hardening.html").read_text()
    config = json.loads((out / "config.json").read_text())
    chance = config["thresholds"]["spam"]
    steps = 20 * numpy.array([numpy.log(chance / (1 - chance)), *config[KEY]["corrections"]])
    numpy.testing.assert_allclose(steps, steps.round(), atol=1e-6)


@pytest.mark.parametrize(
    ("is_filter", "typos", "search", "rows", "is_better"),
    [
        (False, 30, 0, 60, True),
        (False, -30, 0, 60, False),
        (False, 3, 0, 120, True),
        (False, 1, -1, 300, False),
        (False, 50, -20, 60, True),
        (True, 50, -20, 60, False),
        (True, 50, -3, 120, False),
        (True, 50, -1, 300, True),
    ],
)
def test_a_stage_is_attacked_until_the_answer_is_clear(
    is_filter, typos, search, rows, is_better, monkeypatch
):
    """In each round of 60 rows, the stage wins or loses so many under each attack."""

    def survivors(self, stage, number):
        sign = {"before": -1, "after": 1}[stage[0]]
        return {
            "typos": [row < sign * typos for row in range(60)],
            CHARACTERS: [59 - row < sign * search for row in range(60)],
        }

    monkeypatch.setattr(Judge, "_survivors", survivors)
    make = random_filter if is_filter else spam_filter
    choosing = read_rows(messages(1600), most=1600)
    judge = Judge(choosing, [], Threat(Thesaurus()), Hardening(attack=300), "auto", None)
    found = judge.compare(
        *((name, LiveClassifier(make(), TOKENIZER)) for name in ("before", "after"))
    )
    assert (found.rows, found.is_better) == (rows, is_better)
