"""The attack of `imkern eval`, and certified accuracy."""

import json

import pytest

from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.spelling import with_spelling
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.text.candidates import (
    RESERVED,
    WORD_KINDS,
    Candidates,
    character_edits,
    runs_of,
)
from imkern.runtime.text.disguises import DISGUISES
from imkern.runtime.text.edits import Rule, changed, typos
from imkern.runtime.text.lexicon import Lexicon
from imkern.tools.evaluation import certify, characters, filler, queries
from imkern.tools.evaluation.attack import BUT_FILLER, CHARACTERS, WORST, Attack, Threat
from imkern.tools.evaluation.limits import MAX_CHANGES
from tests.commands.cases import reviews, write_csv
from tests.support import WORDS, clone, command, save, tiny_classifier
from tests.warp.cases import TOKENIZER, logits_of

ROWS = reviews(40)
TEXTS = [(row["text"],) for row in ROWS]
THESAURUS = Thesaurus([["good", "fine", "decent"], ["bad", "poor"]])


@pytest.fixture
def model():
    """It gives each label to half of the reviews."""
    model = tiny_classifier(id2label={0: "negative", 1: "positive"}, layers=1)
    model.classifier.bias.data[0] += logits_of(model, ROWS).diff().quantile(0.5)
    return model


def guesses(model, texts):
    return [(n,) for n in logits_of(model, [{"text": t} for (t,) in texts]).argmax(1).tolist()]


def test_it_changes_few_words_and_reports_real_predictions(model):
    labels = guesses(model, TEXTS)
    found = Attack(LiveClassifier(model, TOKENIZER), Threat(THESAURUS, WORD_KINDS))(TEXTS, labels)
    assert {*found} == {"clean", *WORD_KINDS} - {RESERVED}  # of a user's own list, none is
    for kind, answers in found.items():
        texts, _, claimed = map(list, zip(*answers, strict=True))
        assert claimed == guesses(model, texts)
        assert kind == "real words" or (claimed == labels) == (kind == "clean")
        for (before,), (after,) in zip(TEXTS, texts, strict=True):
            pairs = zip(before.split(), after.split(), strict=True)
            assert sum(a != b for a, b in pairs) <= MAX_CHANGES


def test_each_kind_makes_its_own_changes():
    changes = Candidates(lambda: WORDS, {"synonyms": THESAURUS}, 0)
    assert changes("synonyms", "Good") == ["Fine", "Decent"]
    assert changes("real words", "Fire") == ["Fine"]
    assert len(found := changes("typos", "garden")) == 8
    assert {*found} < {*typos("garden")}
    assert found != Candidates(lambda: WORDS, {}, 1)("typos", "garden")
    for kind in "insertions", "look-alikes":
        assert not {*changes(kind, "garden")} & {"garden", *typos("garden")}
    assert {len(word) for word in changes("insertions", "garden")} == {7}
    assert not any(word.isascii() and word.isalpha() for word in changes("look-alikes", "garden"))


@pytest.mark.parametrize("budget", [2, 11])
def test_it_keeps_to_its_budget(budget, model, monkeypatch):
    asked, call = [], queries.Queries.__call__

    def counted(self, trials):
        asked.extend(text for _, texts in trials for text in texts)
        return call(self, trials)

    monkeypatch.setattr(queries.Queries, "__call__", counted)
    model.classifier.bias.data[0] += 99  # so that it never succeeds
    Attack(LiveClassifier(model, TOKENIZER), Threat(THESAURUS, ["typos"], budget))(
        TEXTS[:1], [(0,)]
    )
    assert len({*asked}) == 1 + budget


def test_a_ranker_saves_the_models_passes_and_never_answers_for_it(model):
    labels, threat = guesses(model, TEXTS), Threat(THESAURUS, ["typos", "insertions"])

    def found(ranker):
        classifier, asked = LiveClassifier(model, TOKENIZER), []
        decide = classifier.decide
        classifier.decide = lambda new: asked.extend(new) or decide(new)
        attack = Attack(classifier, threat, ranker and LiveClassifier(ranker, TOKENIZER))
        return attack(TEXTS, labels), len(asked)

    near, far = clone(model), clone(model)
    for weight in near.classifier.parameters():
        weight.data *= 1.01
    far.classifier.weight.data *= -1
    (exact, passes), ranked = found(None), found(near)
    for kind in threat.kinds:
        assert [a.text for a in ranked[0][kind]] == [a.text for a in exact[kind]]
        assert [a.gap for a in ranked[0][kind]] == pytest.approx([a.gap for a in exact[kind]])
    assert ranked[1] < passes
    assert found(far) == (exact, passes)  # it does not follow the model, so it is not used


def test_it_attacks_the_spelling_too(model):
    labels, spelt = guesses(model, TEXTS), with_spelling(TOKENIZER, Lexicon(WORDS))
    right = [
        sum(one.gap > 0 for one in Attack(c, Threat(THESAURUS, ["typos"]))(TEXTS, labels)["typos"])
        for c in (LiveClassifier(model, TOKENIZER), LiveClassifier(model, spelt))
    ]
    assert right[0] + 10 < right[1]


def test_a_row_is_certified_if_and_only_if_every_typo_is_right(model):
    texts, rule = TEXTS[:12], Rule(("typos",))
    labels = guesses(model, texts)
    found = certify.certify(LiveClassifier(model, TOKENIZER), texts, labels)[certify.KIND]
    every = [
        {tuple(TOKENIZER.tokenize(v[0])): v for v in (changed(t, c) for c in rule.changes(t))}
        for t in texts
    ]
    truth = [{*guesses(model, v.values())} == {y} for v, y in zip(every, labels, strict=True)]
    assert [answer.gap > 0 for answer in found] == truth
    assert {*truth} == {True, False}


def distance(a, b):
    row = range(len(b) + 1)
    for i, one in enumerate(a, 1):
        before, row = row, [i]
        for j, other in enumerate(b):
            row.append(min(before[j] + (one != other), before[j + 1] + 1, row[-1] + 1))
    return row[-1]


def test_every_kind_reports_real_answers_and_the_worst_is_over_all(model):
    texts, labels = TEXTS[:10], guesses(model, TEXTS[:10])
    found = Attack(LiveClassifier(model, TOKENIZER, 20), Threat(THESAURUS), pool=TEXTS)(
        texts, labels
    )
    assert found.keys() >= {CHARACTERS, *DISGUISES, filler.BEFORE, BUT_FILLER, WORST}
    hidden = found.pop(filler.BEFORE)
    assert all(a.gap < 0 and a.text[0].endswith(t) for a, (t,) in zip(hidden, texts, strict=True))
    worst, but_filler = found.pop(WORST), found.pop(BUT_FILLER)
    for answers in found.values():
        short = [one for one in answers if len(TOKENIZER.tokenize(one.text[0])) <= 18]
        assert not short or [one.prediction for one in short] == guesses(
            model, [a.text for a in short]
        )
    for n, (text,) in enumerate(texts):
        assert but_filler[n].gap == min(answers[n].gap for answers in found.values())
        assert worst[n].gap == min(but_filler[n].gap, hidden[n].gap)
        assert distance(text, found[CHARACTERS][n].text[0]) <= MAX_CHANGES
    assert sum(one.gap <= 0 for one in found[CHARACTERS]) >= 5


def test_the_worst_single_edit_is_that_of_trying_them_all(model):
    texts = [
        ("good music",),
        ("a story",),
        ("bad",),
        ("plot, film",),
        ("the city",),
        ("road night",),
    ]
    classifier = LiveClassifier(model, with_spelling(TOKENIZER, Lexicon(WORDS)))
    labels = [(int(n),) for n in classifier.text_logits(texts).argmax(1)]
    found = characters.worst_single_edit(classifier, texts, labels)[characters.SINGLE]
    for text, (label,), answer in zip(texts, labels, found, strict=True):
        every = [
            changed(text, edit) for word in runs_of(text) for edit in character_edits(text, word)
        ]
        assert {distance(text[0], one) for (one,) in every} == {0, 1}
        assert {(text[0].replace(" ", ""),), (f"{text[0]}!",), (text[0][1:],)} <= {*every}
        assert (answer.gap > 0) == bool((classifier.text_logits(every).argmax(1) == label).all())


def test_eval_gives_each_classs_recall_and_precision(model, tmp_path, capsys):
    words = (
        "eval",
        save(model, tmp_path / "m"),
        write_csv(tmp_path / "a.csv", ROWS),
        "--attack",
        "0",
    )
    (own,) = json.loads(command(capsys, *words, "--json")[1])["groups"][0]["by_class"]
    pairs = [
        (row["label"], model.config.id2label[n])
        for row, (n,) in zip(ROWS, guesses(model, TEXTS), strict=True)
    ]
    assert own["confusion"] == [[*pair, pairs.count(pair)] for pair in sorted({*pairs})]
    for one in own["classes"]:
        right = pairs.count((one["label"],) * 2)
        assert one["recall"] == right / sum(label == one["label"] for label, _ in pairs)
        assert one["precision"] == right / sum(guess == one["label"] for _, guess in pairs)
    assert "predicted negative" in command(capsys, *words)[1]


def test_eval_certifies_shows_examples_and_plots(model, tmp_path, capsys):
    words = "eval", save(model, tmp_path / "m"), write_csv(tmp_path / "a.csv", ROWS)
    words += "--attack", "20", "--certify", "6"
    record = json.loads(command(capsys, *words, "--json")[1])
    rows = {(group["task"], group["kind"]): group["rows"] for group in record["groups"]}
    assert (rows["sample", "look-alikes"], rows["certified", "every typo"]) == (20, 6)
    for one in record["examples"]:
        names = [model.config.id2label[n] for (n,) in guesses(model, [one["text"], one["changed"]])]
        assert names == [one["label"], one["prediction"]] != names[::-1]
    page = tmp_path / "a.html"
    _, printed, said = command(capsys, *words, "--plot", tmp_path / "a.svg", "--report", page)
    assert ("worst of all" in printed, str(page) in said) == (True, True)
    assert len(printed.splitlines()) <= 30
    assert "padded words*" in page.read_text()
    assert page.read_text().count("→") >= len(record["examples"]) > 0
    assert "certified, every typo" in (tmp_path / "a.svg").read_text()
    assert "must end in .png" in command(capsys, *words, "--plot", "a.txt")[2]
    assert "--queries 1 must be" in command(capsys, *words, "--queries", "1")[2]
