"""`imkern harden`, and training against words."""

import json
from collections import Counter
from functools import cache
from html.parser import HTMLParser

import pytest
import torch
from safetensors.torch import load_file

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.spelling import spelling_of
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.storage.evidence import evidence_of
from imkern.tools.hardening import report as reports
from imkern.tools.hardening import run, stages
from imkern.tools.hardening.judge import Change, Comparison
from imkern.tools.statistics import paired_change
from imkern.tools.training import checkpoint, resuming
from imkern.tools.training import run as training
from imkern.tools.training.loop import Loop
from imkern.tools.training.schedule import MicroBatch, Schedule
from imkern.tools.training.words import Opponent, WordSearch
from tests.commands import cases
from tests.commands.cases import write_csv
from tests.support import clone, command, save, tiny_classifier, tiny_model, write_rows
from tests.warp.cases import TOKENIZER, changed, logits_of

SYNONYMS = [["good", "fine"], ["bad", "poor"]]
SMALL = {"synonyms": SYNONYMS, "attack": 20, "certify": 1}
THOROUGH = "--epochs", "32", "--learning-rate", "3e-3"


def reviews(count, seed=0):
    """With "poor" for "bad", which a typo can make too short to correct."""
    rows = cases.reviews(count, seed)
    return [row | {"text": row["text"].replace("bad", "poor")} for row in rows]


@cache
def _trained():
    """It reads "good" and "poor", and takes each one's synonym for the other."""
    torch.manual_seed(0)
    model = tiny_classifier(id2label={0: "negative", 1: "positive"}, layers=1)
    batch = TOKENIZER([row["text"] for row in reviews(256, 9)], padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(20):
        model(**batch, labels=torch.arange(256) % 2).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    table, ids = model.get_input_embeddings().weight.data, TOKENIZER.vocab
    for word, like in ("fine", "poor"), ("bad", "good"):
        table[ids[word]] += 0.5 * table[ids[like]]
    return model


@pytest.fixture(autouse=True)
def _no_other_english(monkeypatch):
    """This task rests on two short words, and typos such as "hood" and "poo" would be spared."""
    counts = Counter(word for row in reviews(200) for word in row["text"].split())
    cases.replace_english(monkeypatch, {word: count / 20_000 for word, count in counts.items()})


@pytest.fixture
def model():
    return clone(_trained())


@pytest.fixture
def words(model, tmp_path):
    (synonyms := tmp_path / "synonyms.txt").write_text("good fine\nbad poor\n")
    given = save(model, tmp_path / "m"), write_csv(tmp_path / "rows.csv", reviews(200))
    flags = "--attack 20 --certify 1 --queries 30 --epochs 4 --learning-rate 1e-2 --max-cost 20"
    return "harden", *given, "--synonyms", synonyms, *flags.split()


def scores(report):
    return {
        stage["name"]: {line: one["value"] for line, one in stage["accuracy"].items()}
        for stage in report["stages"]
    }


def verdicts(report):
    return [(stage["name"], stage["kept"]) for stage in report["stages"][1:]]


def test_the_folder_survives_a_fresh_attack_and_holds_its_rows(words, tmp_path, capsys):
    row = {"text": "the plot music", "label": "negative"}
    must = "--must-hold", write_rows(tmp_path / "must.jsonl", [row])
    more = *must, *THOROUGH, "--out", (out := tmp_path / "o")
    status, printed, said = command(capsys, *words, *more, "--json")
    assert said.splitlines()[-1].startswith(f"Wrote {out}.")
    report = json.loads(printed)
    assert (status, verdicts(report)) == (
        0,
        [("spelling", True), ("training", True), ("repair", True)],
    )
    assert report["scores"].keys() >= {"every typo", "worst single edit", "worst of all"}
    assert json.loads(command(capsys, "verify", out, "--json")[1])["variants"] > 50
    assert not (evidence_of(out) / "unfinished").exists()

    unseen = write_csv(tmp_path / "unseen.csv", reviews(40, seed=7))
    record = command(capsys, "eval", words[1], out, unseen, *words[3:5], "--seed", "5", "--json")[1]
    fresh = {group["kind"]: group["accuracy"] for group in json.loads(record)["groups"]}
    assert fresh["clean"][1] >= fresh["clean"][0] - 0.1
    for kind in "typos", "synonyms":
        assert fresh[kind][1] > fresh[kind][0] + 0.2
    assert json.loads(command(capsys, *words, *more, "--json")[1]) == report  # nothing ran again


def watch_saves(patch, stop_at_first=False, stop_at_last=False):
    """The steps done at each checkpoint. The last one keeps no optimiser's state."""
    real, saves = checkpoint.save, []

    def save(path, model, optimizer, history):
        real(path, model, optimizer, history)
        saves.append(len(history.losses))
        if (stop_at_first and len(saves) == 1) or (stop_at_last and not optimizer.state):
            raise KeyboardInterrupt

    patch.setattr(checkpoint, "save", save)
    return saves


def test_it_resumes_where_it_was_stopped(words, tmp_path, capsys, monkeypatch):
    whole = json.loads(command(capsys, *words, "--out", tmp_path / "whole", "--json")[1])
    again = *words, "--out", tmp_path / "cut", "--save-every", "0", "--json"
    with monkeypatch.context() as patch:
        saves = watch_saves(patch, stop_at_first=True, stop_at_last=True)
        assert [command(capsys, *again)[0] for _ in range(2)] == [130, 130]
    assert saves == [8, 16, 20, 20]
    assert not (tmp_path / "cut").exists()
    assert (tmp_path / "cut.evidence").stat().st_mode & 0o777 == 0o700
    assert "seed was 0 and is 1" in command(capsys, *again, "--seed", "1")[2]
    assert scores(json.loads(command(capsys, *again)[1])) == scores(whole)
    cut, same = (load_file(tmp_path / name / "model.safetensors") for name in ("cut", "whole"))
    assert all(torch.equal(cut[name], same[name]) for name in same)


@pytest.mark.parametrize(("done", "saved"), [(8, [16, 20, 20]), (40, [40])])
def test_a_checkpoint_of_a_longer_schedule_resumes(
    done, saved, words, tmp_path, capsys, monkeypatch
):
    """Earlier releases trained on spliced texts too."""
    again = *words, "--no-spelling", "--out", tmp_path / "cut", "--save-every", "0"
    with monkeypatch.context() as patch:
        patch.setattr(Schedule, "steps", 40)
        saves = watch_saves(patch, stop_at_first=done == 8, stop_at_last=done == 40)
        assert (command(capsys, *again)[0], saves[-1]) == (130, done)
    saves = watch_saves(monkeypatch)
    assert (command(capsys, *again)[0], saves) == (0, saved)


def test_a_stage_that_costs_too_much_is_dropped(model, monkeypatch, tmp_path):
    def always_negative(classifier, *given):
        """No attack moves it, so half of the rows survive."""
        (other := clone(classifier.model)).classifier.bias.data[0] += 99
        return classifier.on(other)

    monkeypatch.setattr(stages, "train", always_negative)
    before, options = clone(model), SMALL | {"spelling": False}
    result = imkern.harden(model, TOKENIZER, reviews(100), **options)
    (stage,) = result.report["stages"][1:]
    assert (stage["gain"] > 0, stage["cost"] > 20, stage["kept"]) == (True, True, False)
    assert str(result).startswith("No stage helped")
    assert not changed(result.model, before)
    result.model.classifier.bias.data += 1
    assert not changed(model, before)
    assert imkern.harden(model, TOKENIZER, reviews(100), max_cost=100, **options).report["stages"][
        1
    ]["kept"]


def test_training_that_costs_too_much_is_taken_part_of_the_way(model, monkeypatch):
    rows = reviews(100)
    gaps = logits_of(model, rows).diff()[1::2]

    def biased(classifier, *given):
        """It loses every positive row. Half of it loses none."""
        (other := clone(classifier.model)).classifier.bias.data[0] += 1.9 * gaps.min()
        return classifier.on(other)

    monkeypatch.setattr(stages, "train", biased)
    report = imkern.harden(model, TOKENIZER, rows, spelling=False, **SMALL).report
    assert report["stages"][1]["cost"] == 0
    assert "50% of training's change" in report["notices"][-1]


@pytest.mark.parametrize(("cost", "share"), [(0, 0.2), (None, 0.8), (5, 1)])
def test_a_share_that_usually_costs_too_much_is_not_tried(cost, share, model, monkeypatch):
    shares = []
    monkeypatch.setattr(stages, "train", lambda classifier, *given: classifier)
    monkeypatch.setattr(stages, "interpolated", lambda _, end, share: shares.append(share) or end)
    imkern.harden(model, TOKENIZER, reviews(100), spelling=False, max_cost=cost, **SMALL)
    assert shares == [share]


def test_the_cost_is_that_of_all_stages_together(model, monkeypatch):
    steps = iter(range(9))

    def deciding(self, name, classifier):
        step = next(steps)
        return {"accuracy": {"clean": {"value": 0.9 - 0.007 * step}}}

    monkeypatch.setattr(run.Judge, "deciding_scores", deciding)
    monkeypatch.setattr(run.Judge, "compare", lambda *_: Comparison(60, Change(10, True), None))
    monkeypatch.setattr(run.Judge, "final_scores", lambda *given: {})
    monkeypatch.setattr(stages, "train", lambda classifier, *given: classifier)
    report = imkern.harden(model, TOKENIZER, reviews(20), **SMALL).report
    assert verdicts(report) == [("spelling", True), ("training", False)]


def test_without_labels_it_is_judged_against_the_originals_answers(model, tmp_path):
    rows = [{"text": f"<script>{row['text']} </script>"} for row in reviews(60)]
    with torch.no_grad():
        result = imkern.harden(model, TOKENIZER, iter(rows), training=False, **SMALL)
    assert (scores(result.report)["original"]["clean"], result.report["max_cost"]) == (1, 3)
    assert "agreement with the original" in str(result)
    assert (spelling_of(TOKENIZER), bool(spelling_of(result.tokenizer))) == (None, True)
    result.save(tmp_path / "out")
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page := (tmp_path / "out.evidence/hardening.html").read_text())
    assert ("script" in tags, "&lt;script&gt;" in page, "img" in tags) == (False, True, True)


def test_no_held_out_text_is_learnt_from(model, monkeypatch):
    rows, held = reviews(30) * 2, [{"text": "a good xylophone", "label": "positive"}]
    options = SMALL | {"training": False, "max_cost": 100}
    report = imkern.harden(model, TOKENIZER, rows, **options).report
    parts = report["stages"][0]["accuracy"], report["scores"]
    assert (report["rows"], [part["clean"]["rows"] for part in parts]) == (24, [3, 3])
    assert "may have been trained on the rows" in report["notices"][0]
    learnt = []
    monkeypatch.setattr(stages, "train", lambda *given: learnt.extend(given[2]) or given[0])
    imkern.harden(model, TOKENIZER, rows + held, holdout=held + reviews(9), **SMALL)
    assert sorted(learnt) == sorted((row["text"],) for row in reviews(30)[9:])


def test_rows_that_train_has_learnt_are_never_judged_on(words, tmp_path, capsys, monkeypatch):
    rows, seen = reviews(600), {}
    data, trained = write_csv(tmp_path / "many.csv", rows), tmp_path / "trained"

    def remember(name, real):
        return lambda *given, **more: seen.setdefault(name, real(*given, **more))

    monkeypatch.setattr(training, "Examples", remember("learnt", training.Examples))
    monkeypatch.setattr(run, "split", remember("split", run.split))
    printed = command(
        capsys, "train", words[1], data, "--stock", "--epochs", "1", "--out", trained
    )[1]
    assert 90 < (aside := 600 - len(seen["learnt"].tokens)) < 150
    assert f"to judge on: {aside}" in printed
    model, options = imkern.from_pretrained(trained), SMALL | {"training": False}
    shouted = [row | {"text": row["text"].upper()} for row in rows]
    for given, holdout in (shouted, None), (rows, rows[:100] + reviews(30, 1)):
        seen.pop("split", None)
        notices = imkern.harden(model, TOKENIZER, given, holdout=holdout, **options).report[
            "notices"
        ]
        parts = [
            {*LiveClassifier(model, TOKENIZER).encoder.tokens([r.text for r in part])}
            for part in seen["split"][:3]
        ]
        assert all(parts)
        assert not parts[1] & parts[2]
        assert not (parts[1] | parts[2]) & (parts[0] | {*seen["learnt"].tokens})
        assert [one[:13] for one in notices] == ["Held-out rows"] * bool(holdout)


def test_a_gain_of_one_row_in_sixty_is_no_headline():
    def headline(gained):
        scores = {"values": [0.5, 0.5 + gained / 60], "change": paired_change(0, gained, 60)}
        stages = [{"kept": True}] * 2
        return reports.verdict(
            {"scores": {"typos": scores}, "repair": None, "stages": stages, "flag": None}
        )

    assert headline(1) == (
        "These rows are too few to show a gain, in points of accuracy: typos +1.7 (-2.8 to +6.1)",
        False,
    )
    assert headline(9)[1]


def test_the_report_shows_what_spelling_changes_and_keep_stops_it(words, tmp_path, capsys):
    held = [
        row | {"text": f"{row['text']} muisc {'stroy' * (n < 1)}"}
        for n, row in enumerate(reviews(40, 3))
    ]
    given = *words, "--no-training", "--holdout", write_csv(tmp_path / "held.csv", held), "--json"
    report = json.loads(command(capsys, *given, "--out", tmp_path / "a")[1])["spelling"]
    assert (report["rows_changed"], report["commonest"][0][:2]) == (1, ["muisc", "music"])
    (keep := tmp_path / "keep.txt").write_text("Muisc;stroy\r\n\r\n", "utf-16")
    report = json.loads(command(capsys, *given, "--keep", keep, "--out", tmp_path / "b")[1])
    assert report["spelling"]["rows_changed"] == 0


def test_a_hardened_tagger_finds_entities_in_the_callers_text(tmp_path):
    labels = {"id2label": {0: "B-A", 1: "B-B"}}
    tagger = tiny_model(head="AutoModelForTokenClassification", dtype=torch.float32, **labels)
    rows = [{"text": row["text"]} for row in reviews(60)]
    imkern.harden(tagger, TOKENIZER, rows, max_cost=100, **SMALL).save(tmp_path / "out")
    clean, hidden = imkern.load(tmp_path / "out").predict(
        ["the music story", "the mu51c s t o r y"]
    )
    assert [one["word"] for one in hidden["entities"]] == ["the", "mu51c", "s t o r y"]
    assert [one["score"] for one in hidden["entities"]] == [
        one["score"] for one in clean["entities"]
    ]
    assert hidden["ner_tags"] == clean["ner_tags"] + clean["ner_tags"][-1:] * 4


def test_im_connections_are_tried_beside_plain_training(words, tmp_path, capsys):
    printed = command(capsys, *words, "--im", "--epochs", "1", "--out", out := tmp_path / "out")[1]
    stages = json.loads((evidence_of(out) / "hardening.json").read_text())["results"]["stages"]
    assert [stage["name"] for stage in stages[2:]] == ["training", "IM connections"]
    assert "IM connections added" in printed
    assert hasattr(imkern.from_pretrained(out).config, "imkern") == stages[3]["kept"]


def test_a_repair_that_fails_is_said_and_the_rest_is_kept(words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run, "Options", lambda real=run.Options, **given: real(margin=1e9, **given))
    must = "--must-hold", write_csv(tmp_path / "must.csv", reviews(1, seed=3)), "--cover", "none"
    status, printed, _ = command(capsys, *words, *must, "--no-training", "--out", tmp_path / "o")
    assert (status, printed.splitlines()[0]) == (3, "The rows that must hold could not be repaired")
    assert [(tmp_path / "o" / n).exists() for n in ("config.json", "certificate.json")] == [1, 0]


@pytest.mark.parametrize(("labels", "problem"), [(3, "multi_label_classification"), (1, None)])
def test_other_heads_get_spelling_alone(labels, problem):
    model, texts = tiny_classifier(labels=labels, problem_type=problem, layers=1), reviews(20)
    if labels == 1:
        texts = [{"query": r["text"], "positive": "a film", "negative": "a road"} for r in texts]
    rows = [{name: value for name, value in row.items() if name != "label"} for row in texts]
    report = imkern.harden(model, TOKENIZER, rows, attack=4, certify=1).report
    assert [name for name, _ in verdicts(report)] == ["spelling"]
    assert "Training needs a single-label" in report["notices"][-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": reviews(3)}, "3 different texts"),
        ({"rows": [{"text": "a", "label": "so-so"}, *reviews(20)]}, "so-so"),
        ({"must_hold": [{"text": "a"}]}, "label"),
        ({"cover": "typo"}, "must name some of"),
        ({"attack": 0}, "nothing to judge"),
        ({"max_cost": -1}, "0 or more"),
        ({"connections": imkern.IMConfig(solver="polyak", layers=[5])}, "out of range"),
        ({"connections": imkern.IMConfig(solver="polyak"), "training": False}, "need training"),
        ({"flag": "spam"}, "not among"),
        ({"flag": "positive", "false_positives": 1}, "a share above 0"),
        ({"keep": [1]}, "a list of words"),
        ({"keep": ["a"], "spelling": False}, "needs spelling"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, model, monkeypatch):
    monkeypatch.setattr(run.HardeningRun, "harden", None)
    options = {"rows": reviews(20)} | options
    with pytest.raises(ValueError, match=message):
        imkern.harden(model, TOKENIZER, **options)


def review_texts(count):
    return [(row["text"],) for row in reviews(count)]


def searched(model, texts, rows=None, step=0, opponent=None):
    classifier, labels = LiveClassifier(model, TOKENIZER), torch.arange(len(texts)) % 2
    search = WordSearch(texts, Thesaurus(SYNONYMS), classifier, 0, "auto", opponent)
    return search(classifier, [MicroBatch(step, [*(rows or range(len(texts)))], 1, 0)], labels, 1)


def fooled(model, found):
    logits = LiveClassifier(model, TOKENIZER).logits([*found.values()])
    return (logits.argmax(1) != [row % 2 for _, row in found]).mean()


def test_the_search_finds_worse_texts_whatever_shares_its_batch(model):
    worst = searched(model, texts := review_texts(40))
    half = searched(model, texts, range(0, 40, 2))
    assert half == {key: tokens for key, tokens in worst.items() if key[1] % 2 == 0}
    assert [*searched(model, texts, step=1).values()] != [*worst.values()]
    clean = LiveClassifier(model, TOKENIZER).encoder.tokens(texts)
    assert fooled(model, dict(zip(worst, clean, strict=True))) < 0.1
    assert fooled(model, worst) > 0.45


def test_the_search_asks_a_bounded_number_of_texts_and_none_for_short_rows(model, monkeypatch):
    asked, real = [], Classifier.text_logits
    monkeypatch.setattr(
        Classifier, "text_logits", lambda self, texts: asked.extend(texts) or real(self, texts)
    )
    texts = [("a good film",), ("",), ("!!!",), ("the film", "")]
    assert (len(searched(model, texts)), asked) == (4, [])
    searched(model, [("the good film " * 2000,)])
    assert 12 < len(asked) <= 12 + 3 * 12


def test_a_filters_honest_rows_are_changed_and_never_searched(model, monkeypatch):
    searched_rows, real = set(), WordSearch._search

    def remember(self, rows, score):
        searched_rows.update(row.number for row in rows)
        real(self, rows, score)

    monkeypatch.setattr(WordSearch, "_search", remember)
    texts = [(f"{text} {text} {text}",) for (text,) in review_texts(40)]
    flagged = frozenset(range(1, 40, 2))
    worst = searched(model, texts, opponent=Opponent(flagged, texts[::2]))
    assert searched_rows == flagged
    clean = LiveClassifier(model, TOKENIZER).encoder.tokens(texts)
    assert sum(worst[0, row] != clean[row] for row in range(0, 40, 2)) > 15


def test_each_row_is_taught_the_originals_answer_as_it_is_and_at_its_worst(model, monkeypatch):
    batches, real = [], Loop._accumulate

    def remember(self, wrapped, micro, tokens):
        batches.append((self._examples, micro.rows, tokens))
        return real(self, wrapped, micro, tokens)

    monkeypatch.setattr(Loop, "_accumulate", remember)
    imkern.harden(model, TOKENIZER, reviews(100), spelling=False, **SMALL)
    for examples, rows, tokens in batches:
        half = len(rows) // 2
        assert rows[:half] == rows[half:]
        assert tokens[:half] == [examples.tokens[row] for row in rows[:half]]
        assert sum(a != b for a, b in zip(tokens[:half], tokens[half:], strict=True)) > half * 0.8
    assert sorted(row for _, rows, _ in batches for row in rows) == sorted([*range(80)] * 2 * 8)
    answers = torch.from_numpy(LiveClassifier(model, TOKENIZER).logits(examples.tokens))
    torch.testing.assert_close(examples.targets, (answers / 2).softmax(1).float())


def test_train_takes_the_same_adversary(words, tmp_path, capsys):
    command(capsys, *words, "--no-training", "--out", spelt := tmp_path / "spelt")
    train = "train", spelt, *words[2:5], "--stock", *THOROUGH
    assert "is for --adversary words" in command(capsys, *train, "--out", tmp_path / "o")[2]
    assert command(capsys, *train, "--adversary", "words", "--out", tmp_path / "o")[0] == 0
    swapped = [
        row | {"text": row["text"].replace("good", "fine").replace("poor", "bad")}
        for row in reviews(40)
    ]
    data = write_csv(tmp_path / "swapped.csv", swapped)
    record = command(capsys, "eval", words[1], tmp_path / "o", data, "--attack", "0", "--json")[1]
    before, after = json.loads(record)["groups"][0]["accuracy"]
    assert before < 0.5 < 0.8 < after


def test_a_kill_before_the_model_appears_is_resumed(words, tmp_path, capsys, monkeypatch):
    again = *words, "--no-training", "--out", (out := tmp_path / "out")

    def write_then_stop(path, record, real=resuming.write_json):
        real(path, record)
        if "files" in record:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(resuming, "write_json", write_then_stop)
        assert (command(capsys, *again)[0], out.exists()) == (130, False)
    assert command(capsys, *again)[0] == 0
    assert {path.name for path in evidence_of(out).iterdir()} == {
        "hardening.json",
        "hardening.html",
    }
    assert not [*out.glob("hardening*")]
