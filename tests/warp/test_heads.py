"""Multi-label classifiers, rerankers and taggers, through every command."""

import json

import datasets
import pytest
import torch

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.labels import Classes
from imkern.runtime.data.rows import Row, read_rows
from imkern.runtime.predict.heads import MultiLabel, Reranker
from imkern.runtime.predict.tagger import Tagger
from imkern.tools.warp.options import Options, read_requirements
from imkern.tools.warp.problem import Problem
from tests.judging import error
from tests.support import clone, command, save, sentences, tiny_classifier, tiny_model, write_rows
from tests.warp.cases import INNER, TOKENIZER, encoded

TAGS, TOPICS = ["O", "B-LOC", "I-LOC"], ["art", "law", "sport"]
THRESHOLDS = torch.tensor([0.5, 0.8, 0.5]).logit()
TEXTS = sentences(30)


@torch.no_grad()
def outputs(model, text, pair=None):
    return model(**encoded(model, {"text": text, "text_pair": pair})).logits[0]


class Topics:
    """Each kind has a model, a row that it gets right or wrong, and that row's least gap."""

    def model(self):
        how = {"problem_type": "multi_label_classification", "thresholds": {"law": 0.8}}
        return tiny_classifier(labels=3, id2label=dict(enumerate(TOPICS)), **how)

    def row(self, model, i, wrong):
        present = outputs(model, TEXTS[i]) > THRESHOLDS
        present[i % 3] ^= wrong
        return {"text": TEXTS[i], "label": [n for n, on in zip(TOPICS, present, strict=True) if on]}

    def gap(self, model, row):
        signs = torch.tensor([1 if name in row["label"] else -1 for name in TOPICS])
        return (signs * (outputs(model, row["text"]) - THRESHOLDS)).min()


class Ranks:
    def model(self):
        return tiny_classifier(labels=1)

    def row(self, model, i, wrong):
        query = TEXTS[i][:12]
        low, high = sorted(TEXTS[i + 1 : i + 3], key=lambda text: outputs(model, query, text))
        above, below = (low, high) if wrong else (high, low)
        return {"query": query, "positive": above, "negative": below}

    def gap(self, model, row):
        above, below = (outputs(model, row["query"], row[key]) for key in ("positive", "negative"))
        return (above - below)[0]


class Tags:
    def model(self):
        names = {"num_labels": 3, "id2label": dict(enumerate(TAGS)), "hidden": 64}
        return tiny_model("bert", "AutoModelForTokenClassification", torch.float32, **names)

    def logits(self, model, words):
        return outputs(model, " ".join(words))[[1, *range(3, len(words) + 2)]]

    def row(self, model, i, wrong):
        words = ["a.", *TEXTS[i].split()[:3]]  # the first has two tokens
        tags = self.logits(model, words).argmax(1)
        tags[2] = (tags[2] + wrong) % 3
        return {"tokens": words, "ner_tags": [TAGS[tag] for tag in tags]}

    def gap(self, model, row):
        tags = torch.tensor([[TAGS.index(tag)] for tag in row["ner_tags"]])
        logits = self.logits(model, row["tokens"])
        return (logits.gather(1, tags) - logits.scatter(1, tags, -torch.inf)).min()


@pytest.fixture(params=[Topics, Ranks, Tags])
def case(request):
    model = (kind := request.param()).model()
    rows = [kind.row(model, i, wrong=i < 2) for i in range(8)]
    return kind, model, rows[:2], rows[2:]


def test_eval_finds_mistakes_that_repair_mends(case, tmp_path, capsys):
    kind, model, repair, remain = case
    folder, data = save(model, tmp_path / "m"), write_rows(tmp_path / "a.jsonl", repair + remain)
    wrong, out = tmp_path / "wrong.jsonl", tmp_path / "out"
    assert command(capsys, "eval", folder, data, "--attack", 0, "--mistakes", wrong)[0] == 0
    kept = write_rows(tmp_path / "b.jsonl", remain)
    words = "repair", folder, "--repair", wrong, "--remain", kept, "--precision", "int8"
    assert command(capsys, *words, "--out", out)[0] == 0
    after = imkern.from_pretrained(out)
    assert all(kind.gap(model, row) < 0 and kind.gap(after, row) >= 1 for row in repair)
    assert all(kind.gap(after, row) >= min(kind.gap(model, row), 0.3) for row in remain)
    assert command(capsys, "verify", out, "--precision", "int8")[0] == 0

    groups = json.loads(command(capsys, "eval", folder, out, data, "--json")[1])["groups"]
    assert [group["accuracy"] for group in groups[:2]] == [[0.75, 1]] * 2
    if not isinstance(kind, Ranks):
        # A tagger's row has no tag for the full stop, which is served as a word of its own.
        assert groups[0]["f1"][0] < groups[0]["f1"][1]
        assert groups[0]["f1"][1] == 1 or isinstance(kind, Tags)
    found = json.loads(command(capsys, "predict", out, data, "--json")[1])["predictions"]
    if isinstance(kind, Ranks):
        pairs = [
            (row["query"], row[key]) for row in repair + remain for key in ("positive", "negative")
        ]
        scores = [outputs(after, *pair).sigmoid().item() for pair in pairs]
        assert [answer["score"] for answer in found] == pytest.approx(scores, abs=1e-4)
    else:
        for row, answer in zip(repair + remain, found, strict=True):
            assert row.items() <= answer.items()


def test_an_inner_layer_and_a_cover(case, tmp_path, capsys):
    kind, model, repair, remain = case
    how = {"layer": INNER, "cover": "synonyms", "synonyms": [[TEXTS[0].split()[0], "ticket"]]}
    result = imkern.repair(after := clone(model), TOKENIZER, repair, remain[:2], margin=0.3, **how)
    assert result.success
    assert min(kind.gap(after, row) for row in repair) >= 0.3
    result.save(tmp_path)
    assert "variants. The closest" in command(capsys, "verify", tmp_path)[1]


def test_auto_chooses_a_layer(case):
    kind, model, repair, _ = case
    remain = [kind.row(model, i, wrong=False) for i in range(3, 27)]
    how = {"layer": "auto", "margin": 0.3, "holdout": False}
    result = imkern.repair(after := clone(model), TOKENIZER, repair, remain, **how)
    assert result.report["options"]["layer"] in result.report["layer_choice"]["holding"]
    assert min(kind.gap(after, row) for row in repair) >= 0.3


@pytest.mark.parametrize("layer", [None, INNER])
def test_jacobians_agree_with_differences(case, layer):
    _, model, repair, _ = case
    classifier, options = LiveClassifier(model.double(), TOKENIZER), Options(layer)
    given = read_requirements(classifier, repair, None, options)
    built = Problem(classifier, given, options)
    (rows, labels, *_), edit, rivals = built.targets, built.edit, built.gaps.argmin(1)
    got = edit.factors(rows, labels, rivals).dots(change := torch.randn_like(edit.weight))
    ends = []
    for step in 1e-7, -2e-7:
        edit.weight.add_(step * change)
        ends.append(edit.gaps(rows, labels)[rows, rivals])
    assert error(got, (ends[0] - ends[1]) / 2e-7) < 1e-6


def test_each_radius_is_that_of_its_own_gap(case):
    kind, model, repair, remain = case
    result = imkern.repair(model, TOKENIZER, repair, remain)
    c = model.classifier.weight.detach().double()
    for row in result.rows:
        if isinstance(kind, Tags):
            assert row["radius_after"] <= row["gap_after"] / torch.pdist(c).min()
            assert row["radius_after"] >= (row["gap_after"] - 0.001) / torch.pdist(c).max() - 1e-9
        else:
            slope = c[row["place"]].norm() if isinstance(kind, Topics) else 2 * c.norm()
            slope *= torch.linalg.matrix_norm(model.bert.pooler.dense.weight.detach().double(), 2)
            assert row["radius_after"] == pytest.approx((row["gap_after"] - 0.001) / slope.item())


def read(head, source):
    columns = head.reading(Columns(classes=tuple(head.classes.names)))
    return [(row.text, head.truth(row)) for row in read_rows(source, columns, most=9)]


def written(path, content):
    path.write_bytes(content.encode())
    return path


def test_the_ways_to_write_several_labels(tmp_path):
    head = MultiLabel(Classes(TOPICS), {})
    cells = (
        ["art", "sport"],
        [1, 0, 1],
        [0, 2],
        "Art; sport",
        "['art', 'sport']",
        {"art": 1, "sport": True},
    )
    cells += ("1,0,1", "[1. 0. 1.]", "['art' 'sport']")
    sources = [[{"text": "a", "labels": cell}] for cell in cells]
    sources.append(written(tmp_path / "a.csv", "text,Art,law,sport\na,1,0,1.0\n"))
    assert [read(head, one) for one in sources] == [[(("a",), (1, 0, 1))]] * 10
    assert read(head, written(tmp_path / "b.csv", "text,label\na,\n")) == [(("a",), (0, 0, 0))]
    with pytest.raises(ValueError, match=r"0\.4 for the label 'law'"):
        read(head, [{"text": "a", "labels": [1, 0.4, 0]}])


def test_the_ways_to_write_tags(tmp_path):
    head, words = Tagger(Classes(TAGS)), ["#", '"', "York"]
    conll = '\ufeff-DOCSTART- -X- O\r\n\r\n# SYM O\r\n" SYM B-LOC\r\nYork NNP\tI-LOC\r\n\r\n\r\n'
    tags = datasets.Sequence(datasets.ClassLabel(names=TAGS[::-1]))
    features = datasets.Features(tokens=datasets.Sequence(datasets.Value("string")), ner_tags=tags)
    hub = datasets.Dataset.from_dict({"tokens": [words], "ner_tags": [[2, 1, 0]]}, features)
    hub.to_parquet(tmp_path / "a.parquet")
    sources = [written(tmp_path / name, conll) for name in ("a.conll", "a.txt")]
    sources += [hub, tmp_path / "a.parquet", [{"tokens": words, "ner_tags": [0, 1, 2]}]]
    assert [read(head, one) for one in sources] == [[(('# " York',), (0, 1, 2))]] * 5
    true, _ = head.found(Row(("a bb c d e",), None, ""), (1, 2, 1, 0, 2), {"entities": []})
    assert true == {(0, 4, "LOC"), (5, 6, "LOC"), (9, 10, "LOC")}
    with pytest.raises(ValueError, match="has 3 words, and needs as many tags"):
        read(head, [{"tokens": words, "ner_tags": ["O"]}])
    with pytest.raises(ValueError, match="line 2, has other columns"):
        read(head, written(tmp_path / "b.conll", "a O\nb\n"))


def test_each_negative_makes_a_row():
    rows = read(
        Reranker(Classes(["score"]), "none"),
        [{"anchor": "q", "positive": "p", "negative": [*"ab"]}],
    )
    assert [text for text, _ in rows] == [("q", "p", "a"), ("q", "p", "b")]


def test_a_word_with_no_token_is_refused():
    rows = [{"tokens": ["a", "\N{ZERO WIDTH SPACE}"], "ner_tags": ["O"] * 2}]
    with pytest.raises(ValueError, match=r"row 1, word 2 .* has no token"):
        imkern.repair(Tags().model(), TOKENIZER, rows)
