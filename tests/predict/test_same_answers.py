"""`load`, `predict`, `eval` and `serve` read a text in one way, and give one answer."""

import asyncio
import json
import multiprocessing
import pickle
import threading
from contextlib import closing

import numpy
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from pyarrow import parquet
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import imkern
from imkern import ImkernError
from imkern.runtime.folders.folder import Folder
from imkern.runtime.serving import server
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.site import Site
from tests.commands.serving import edit_json, near, serving
from tests.predict.test_load import TAGS, sentence_folder, tagger
from tests.support import (
    WORDS,
    command,
    save,
    sentences,
    tiny_classifier,
    tiny_tokenizer,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("without_a_gpu")
TEXTS, LONG = sentences(5), " ".join(sentences(70))


@pytest.fixture
def predicted(capsys, tmp_path):
    def predict(folder, rows, *options):
        rows = [row if isinstance(row, dict) else {"text": row} for row in rows]
        source = write_rows(tmp_path / "rows.jsonl", rows)
        status, out, message = command(capsys, "predict", folder, source, "--json", *options)
        assert status == 0, message
        return json.loads(out)["predictions"]

    return predict


@pytest.mark.parametrize("blank", [" ", "\N{ZERO WIDTH SPACE}", "\n"])
def test_characters_that_make_no_token_hide_no_text(blank, predicted, tmp_path):
    folder, texts = save(tiny_classifier(), tmp_path / "m"), [TEXTS[0], blank * 40_000 + TEXTS[0]]
    plain, hidden = found = imkern.load(folder).predict(texts)
    assert hidden == plain | {"text": texts[1]}
    assert predicted(folder, texts) == found
    with serving(folder) as call:
        best = call.ok("/predict", inputs=texts[1])[0]
    assert best == {"label": plain["label"], "score": plain["confidence"]}


def test_a_tagger_reads_all_of_a_long_text(predicted, capsys, tmp_path):
    folder, text = save(tagger(), tmp_path / "m"), LONG.replace(" city", ".city")
    (found,) = (model := imkern.load(folder)).predict(text)
    assert found["entities"][-1]["end"] > 0.95 * len(text)
    assert (found["truncated"], None in found["ner_tags"]) == (False, False)
    assert model.logits(text).shape == (1, len(tiny_tokenizer()(text).input_ids), len(TAGS))
    assert predicted(folder, [text]) == [found]
    with serving(folder) as call:
        assert call.ok("/predict", inputs=text) == found["entities"]


def test_eval_scores_the_spans_that_are_served(capsys, tmp_path):
    folder = save(tagger(), tmp_path / "m")
    # Each row is one word between spaces, which the tokenizer divides.
    texts = [".".join(text.split()) for text in sentences(20)]
    found = imkern.load(folder).predict(texts)
    rows = [
        {"tokens": [text], "ner_tags": said["ner_tags"]}
        for text, said in zip(texts, found, strict=True)
    ]
    words = "eval", folder, write_rows(tmp_path / "rows.jsonl", rows), "--attack=0", "--json"
    (group,) = json.loads(command(capsys, *words)[1])["groups"]
    served = [
        (e["start"], e["end"]) == (0, len(t))
        for t, f in zip(texts, found, strict=True)
        for e in f["entities"]
    ]
    true = sum(row["ner_tags"] != ["O"] for row in rows)
    assert (group["accuracy"], group["f1"]) == ([1], [2 * sum(served) / (len(served) + true)])
    assert group["f1"][0] < 0.5


def test_a_repair_holds_a_word_far_beyond_the_length_limit(capsys, tmp_path):
    folder, out = save(tagger(), tmp_path / "m"), tmp_path / "repaired"
    before = imkern.load(folder).predict(LONG)[0]["ner_tags"][-1]
    wanted = next(tag for tag in TAGS if tag != before)
    row = {"tokens": (words := LONG.split()), "ner_tags": [-100] * (len(words) - 1) + [wanted]}
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    assert command(capsys, "repair", folder, "--repair", rows, "--out", out)[0] == 0
    assert imkern.load(out).predict(LONG)[0]["ner_tags"][-1] == wanted


@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), torch.nn.Tanh()], ids=str)
def test_a_reranker_follows_its_prompt_and_its_activation(activation, predicted, tmp_path):
    saved = {"prompts": {"query": "the letter "}, "default_prompt_name": "query"}
    base = save(tiny_classifier(labels=1), tmp_path / "base")
    theirs = CrossEncoder(base, activation_fn=activation, max_length=14, device="cpu", **saved)
    theirs.save(folder := str(tmp_path / "m"), create_model_card=False)
    pairs = [("a film", text) for text in TEXTS]
    found = imkern.load(folder).predict(pairs)
    assert (scores := [answer["score"] for answer in found]) == near(theirs.predict(pairs))
    assert predicted(folder, [{"query": q, "passage": p} for q, p in pairs]) == found
    with serving(folder) as call:
        ranks = call.ok("/rerank", query="a film", texts=TEXTS)
    assert {rank["index"]: rank["score"] for rank in ranks} == dict(enumerate(scores))


def test_a_repaired_reranker_keeps_its_prompt_and_is_certified_for_it(capsys, tmp_path):
    saved = {"prompts": {"query": "the letter "}, "default_prompt_name": "query"}
    base = save(tiny_classifier(labels=1), tmp_path / "base")
    CrossEncoder(base, device="cpu", **saved).save(str(tmp_path / "m"), create_model_card=False)
    pairs = [("a film", text) for text in TEXTS[:2]]
    worse, better = imkern.load(tmp_path / "m").logits(pairs)[:, 0].argsort()
    row = {"query": "a film", "positive": TEXTS[worse], "negative": TEXTS[better]}
    rows, out = write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "repaired"
    assert command(capsys, "repair", tmp_path / "m", "--repair", rows, "--out", out)[0] == 0
    logits = imkern.load(out).logits(pairs)[:, 0]
    assert logits[worse] - logits[better] >= 1
    edit_json(out / "config.json", sentence_transformers={})
    with pytest.raises(ImkernError, match="default prompt is not the one that was certified"):
        imkern.load(out)


def test_an_activation_that_imkern_lacks_is_refused(tmp_path):
    saved = {"activation_fn": "torch.nn.modules.activation.Softplus"}
    folder = save(tiny_classifier(labels=1, sentence_transformers=saved), tmp_path)
    with pytest.raises(ImkernError, match="Softplus"):
        imkern.load(folder)


@pytest.mark.parametrize("problem", [None, "regression"])
def test_a_model_with_one_logit_scores_one_text(problem, predicted, tmp_path):
    folder = save(model := tiny_classifier(labels=1, problem_type=problem), tmp_path / "m")
    theirs = transformers.pipeline("text-classification", model, tokenizer=tiny_tokenizer())
    (found,) = imkern.load(folder).predict(TEXTS[0])
    score = pytest.approx(theirs(TEXTS[0])[0]["score"], abs=1e-5)
    assert found == {"score": score, "text": TEXTS[0], "truncated": False}
    assert predicted(folder, TEXTS[:1]) == [found]
    with serving(folder) as call:
        assert call.ok("/predict", inputs=TEXTS[0])[0]["score"] == found["score"]
        assert InferenceClient(call.url).text_classification(TEXTS[0])[0].score == found["score"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    saved = {"prompts": {"query": "a film "}, "default_prompt_name": "query"}
    after = [modules.Pooling(24, include_prompt=False), modules.Normalize()]
    return sentence_folder(tmp_path_factory.mktemp("embedder"), "bert", after, **saved)


@pytest.mark.filterwarnings("ignore:Texts truncated")
def test_an_index_is_built_and_queried_with_the_same_prompt(embedder, capsys, tmp_path):
    vectors = (model := imkern.load(embedder)).embed(TEXTS)
    with serving(embedder) as call:
        assert call.ok("/embed", inputs=TEXTS) == vectors.tolist()
        plain = call.ok("/embed", inputs=TEXTS, prompt_name="document")
    assert plain == model.embed(TEXTS, prompt_name="document").tolist() != vectors.tolist()
    rows = [{"id": n, "note": [n, None][n % 2] or "x", "text": t} for n, t in enumerate(TEXTS)]
    source, kept = write_rows(tmp_path / "rows.jsonl", rows), ["--keep-columns", "id,note"]
    for name, options in ("v.npy", []), ("v.parquet", kept), ("v.jsonl", kept):
        assert (
            command(capsys, "predict", embedder, source, "--out", tmp_path / name, *options)[0] == 0
        )
    numpy.testing.assert_array_equal(numpy.load(tmp_path / "v.npy"), vectors, strict=True)
    lines = [*map(json.loads, (tmp_path / "v.jsonl").read_text().splitlines())]
    table = parquet.read_table(tmp_path / "v.parquet")
    assert table.to_pylist() == [line | {"note": str(line["note"])} for line in lines]
    assert [line["embedding"] for line in lines] == vectors.tolist()
    assert table.column_names == ["embedding", "text", "id", "note", "truncated"]


def test_embed_says_when_it_cuts_and_load_takes_a_length(embedder):
    text, theirs = " ".join(WORDS[:20]), SentenceTransformer(embedder, device="cpu")
    with pytest.warns(UserWarning, match="truncated to 12 tokens: 1"):
        imkern.load(embedder).embed(["a", text])
    theirs.max_seq_length = 40
    assert imkern.load(embedder, max_length=40).embed(text).tolist() == near(theirs.encode(text))
    for length in 0, 161, "9":
        with pytest.raises(ImkernError, match="outside this model's range"):
            imkern.load(embedder, max_length=length)


def test_what_predict_cannot_write_is_named(embedder, capsys, tmp_path):
    classifier = save(tiny_classifier(), tmp_path / "m")
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a", "id": 1}])
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"text": "a", "text_pair": "the"}])
    for words, message in (
        ((classifier, rows), "is for an embedder"),
        ((embedder, rows, "--keep-columns=id"), "write a .parquet"),
        ((embedder, rows, "--prompt-name=x"), "no prompt 'x'"),
        ((embedder, rows, "--candidate-labels=a,b"), "need an NLI model"),
        ((embedder, pairs), "takes single texts"),
    ):
        status, _, said = command(capsys, "predict", *words, "--out", tmp_path / "v.npy")
        assert (status, message in said, (tmp_path / "v.npy").exists()) == (1, True, False)


NLI = {"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}}
NLI["label2id"] = {name: number for number, name in NLI["id2label"].items()}


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["city", "music", "winter night"], {}),
        (["city", "music"], {"multi_label": True, "hypothesis_template": "a {} story"}),
        (["city"], {}),
    ],
)
def test_zero_shot_has_the_scores_of_the_pipeline(labels, options, predicted, tmp_path):
    folder, texts = save(model := tiny_classifier(labels=3, **NLI), tmp_path / "m"), [*TEXTS, LONG]
    (tokenizer := tiny_tokenizer()).model_max_length = 160
    theirs = transformers.pipeline("zero-shot-classification", model, tokenizer=tokenizer)
    found = imkern.load(folder).predict(texts, candidate_labels=labels, **options)
    for ours, expected in zip(found, theirs(texts, labels, **options), strict=True):
        assert (ours["labels"], ours["label"]) == (expected["labels"], expected["labels"][0])
        assert ours["scores"] == pytest.approx(expected["scores"], abs=1e-5)
    assert [answer["truncated"] for answer in found] == [False] * 5 + [True]
    flags = ["--multi-label", "--hypothesis-template=a {} story"] * bool(options)
    assert predicted(folder, texts, "--candidate-labels", ", ".join(labels), *flags) == found
    with serving(folder) as call:
        first = InferenceClient(call.url).zero_shot_classification(texts[0], labels, **options)
        every = call.ok("/", inputs=texts, parameters={"candidate_labels": labels} | options)
    assert [(said.label, said.score) for said in first] == [
        *zip(found[0]["labels"], found[0]["scores"], strict=True)
    ]
    assert [[said["score"] for said in text] for text in every] == [
        said["scores"] for said in found
    ]


def test_zero_shot_refuses_what_it_cannot_answer(tmp_path):
    nli = imkern.load(folder := save(tiny_classifier(labels=3, **NLI), tmp_path / "nli"))
    for text, options, message in (
        (("a", "the"), {"candidate_labels": ["a"]}, "single texts"),
        ("a", {"candidate_labels": []}, "from 1 to"),
        ("a", {"candidate_labels": "a, a"}, "each once"),
        ("a", {"candidate_labels": [1]}, "must be a string"),
        ("a", {"candidate_labels": [LONG]}, "leaves no room"),
        ("a", {"candidate_labels": "a", "hypothesis_template": "{:>999999999}"}, "needs {}"),
        ("a", {"candidate_labels": 3}, "must be a string"),
        ("a", {"candidate_labels": ["\ud83d"]}, "half of a character"),
        ("a", {"multi_label": True}, "need candidate labels"),
    ):
        with pytest.raises(ImkernError, match=message):
            nli.predict([text], **options)
    many = {"candidate_labels": [*map(str, range(900))]}
    with serving(folder) as call:
        assert call("/", {"inputs": ["a"] * 900, "parameters": many})[0] == 413
    with serving(save(tiny_classifier(), tmp_path / "other")) as call:
        status, said = call("/", {"inputs": "a", "parameters": {"candidate_labels": ["a", "the"]}})
    assert (status, "need an NLI model" in said["error"]) == (422, True)


@pytest.mark.filterwarnings("ignore:.*no kernels for the family")
@pytest.mark.parametrize("family", ["bert", "megatron-bert"])
def test_a_child_that_is_forked_while_another_thread_predicts_answers(family, tmp_path):
    model, texts = imkern.load(save(tiny_classifier(family), tmp_path)), sentences(50, longest=60)
    expected, done, fork = (
        model.predict(TEXTS),
        threading.Event(),
        multiprocessing.get_context("fork"),
    )

    def keep_predicting():
        while not done.is_set():
            model.predict(texts)

    def child():
        torch.set_num_threads(1)  # torch's own team of threads does not survive a fork
        assert model.predict(TEXTS) == expected

    (busy := threading.Thread(target=keep_predicting)).start()
    try:
        for _ in range(12):
            (process := fork.Process(target=child)).start()
            process.join(60), process.kill()
            assert process.exitcode == 0
    finally:
        done.set(), busy.join()


@pytest.mark.parametrize(
    ("name", "content", "gap"),
    [
        ("a.txt", "a\n  \nthe\n", True),
        ("a.csv", "text\na\n\nthe\n", True),
        ("a.csv", "id,text\n1,a\n,\n2,the\n", True),
        ("a.csv", "id,text\n1,a\n\n2,the\n,\n", False),
        ("a.txt", "a\nthe\n\n", False),
    ],
)
def test_no_vector_takes_the_place_of_a_blank_row(embedder, name, content, gap, capsys, tmp_path):
    (source := tmp_path / name).write_text(content)
    status, _, said = command(capsys, "predict", embedder, source, "--out", tmp_path / "v.npy")
    assert (status, "follows a row that is blank" in said) == (gap, gap)
    assert command(capsys, "predict", embedder, source, "--out", tmp_path / "v.jsonl")[0] == 0


def test_kept_columns_keep_their_values(embedder, predicted, capsys, tmp_path):
    rows = [{"text": "a", "id": 2**64 - 1, "size": 1}, {"text": "the", "id": 1, "size": 1.5}]
    source, out = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "v.parquet"
    assert not command(capsys, "predict", embedder, source, "--keep-columns=id,size", "--out", out)[
        0
    ]
    kept = parquet.read_table(out, columns=["id", "size"]).to_pydict()
    assert kept == {"id": [str(2**64 - 1), "1"], "size": [1.0, 1.5]}
    row, classifier = {"text": "a", "embedding": [1, [2]]}, save(tiny_classifier(), tmp_path / "m")
    assert predicted(classifier, [row], "--keep-columns=embedding")[0]["embedding"] == [1, [2]]


def test_a_reranker_scores_the_negatives_too(predicted, tmp_path):
    rows = [{"query": "a", "pos": TEXTS[:1], "neg": TEXTS[1:3]}, {"query": "a", "document": "the"}]
    found = predicted(save(tiny_classifier(labels=1), tmp_path / "m"), rows)
    assert [answer["passage"] for answer in found] == [*TEXTS[:3], "the"]


def test_a_cross_encoder_with_several_labels_follows_its_activation(tmp_path):
    base, pair = save(tiny_classifier(labels=3), tmp_path / "base"), ("a film", TEXTS[0])
    theirs = CrossEncoder(base, activation_fn=torch.nn.Sigmoid(), device="cpu")
    theirs.save(str(tmp_path / "m"), create_model_card=False)
    (found,) = imkern.load(tmp_path / "m").predict([pair])
    assert [found["confidence"]] == near(theirs.predict([pair]).max(1))


def test_vectors_are_normalised_as_the_folder_says_and_keep_their_width(tmp_path):
    folder = sentence_folder(tmp_path, "bert", [modules.Pooling(24)])
    vector = (model := imkern.load(folder)).embed("a film")
    with serving(folder) as call:
        assert call.ok("/embed", inputs="a film") == [vector.tolist()]
        unit = vector / numpy.linalg.norm(vector)
        assert call.ok("/embed", inputs="a film", normalize=True) == [near(unit)]
    site = Site(lambda metrics: server.load(Folder.open(folder), "cpu", Limits(), metrics))
    edit_json(tmp_path / "whole/1_Pooling/config.json", pooling_mode=["cls", "mean"])
    with closing(site):
        asyncio.run(site.reload())
        assert site.current.service.described == "embedding of 24 numbers"
    with pytest.raises(ImkernError, match="have changed since it was loaded"):
        pickle.loads(pickle.dumps(model))
