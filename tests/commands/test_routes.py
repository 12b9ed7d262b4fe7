"""The server's other routes, its taggers, its headers, and loading a model again."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import takewhile
from pathlib import Path

import openai
import pytest
import torch
from huggingface_hub import InferenceClient
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import imkern
from imkern.runtime.certificates.fingerprint import fingerprints
from imkern.runtime.predict.encoder import window_starts
from tests.commands.serving import Caller, edit_json, embedder, near, serving
from tests.judging import ROOT
from tests.support import save, sentences, tiny_classifier, tiny_model
from tests.warp.cases import TOKENIZER, logits_of, problem

TEXTS = sentences(4)


@pytest.fixture(scope="module", params=["cls", "mean"])
def embedding(request, tmp_path_factory):
    """The library's model without its `Normalize`, and our server."""
    torch.manual_seed(0)
    bare, folder = embedder(tmp_path_factory.mktemp("embedder"), request.param)
    whole = SentenceTransformer(modules=[*bare, modules.Normalize()], prompts=bare.prompts)
    whole.save(str(folder), create_model_card=False)
    with serving(folder) as site:
        yield bare, site, folder


def test_a_prompt_and_a_norm_are_applied_only_on_request(embedding):
    bare, site, folder = embedding
    nulls = dict.fromkeys(("prompt_name", "truncate", "dimensions", "truncation_direction"))
    assert site.ok("/embed", inputs=TEXTS[0], normalize=False, **nulls) == [
        near(bare.encode(TEXTS[0]))
    ]
    unit = bare.encode(TEXTS[0], prompt_name="query", normalize_embeddings=True)
    with serving(folder, prompt="query") as prompted:
        for inputs in TEXTS[0], TOKENIZER(TEXTS[0])["input_ids"]:
            assert prompted.ok("/invocations", inputs=inputs, normalize=None) == [near(unit)]


def test_each_tokens_vector_and_ids_as_they_are(embedding):
    bare, site, _ = embedding
    ids = [TOKENIZER(TEXTS[0], add_special_tokens=False)["input_ids"], [9] * 200]
    found = site.ok("/embed_all", inputs=[TEXTS[1], *ids])
    for own, given in zip(
        found, (TOKENIZER(TEXTS[1])["input_ids"], ids[0], [9] * 160), strict=True
    ):
        hidden = bare[0].auto_model(torch.tensor([given]))[0][0]
        torch.testing.assert_close(torch.tensor(own), hidden, atol=1e-4, rtol=0)


def test_similarity_and_the_routes_of_openai(embedding):
    bare, site, folder = embedding
    vectors = bare.encode(TEXTS, normalize_embeddings=True)
    hub = InferenceClient(f"{site.url}/similarity", token="none")
    assert hub.sentence_similarity(TEXTS[0], TEXTS[1:]) == near(vectors[1:] @ vectors[0])
    client = openai.OpenAI(base_url=site.url, api_key="none", max_retries=0)
    assert client.embeddings.create(model="", input=TEXTS[0]).data[0].embedding == near(vectors[0])
    listed = client.with_options(base_url=f"{site.url}/v1").models.list()
    assert [one.id for one in listed] == [str(folder)]
    assert site("/embed_sparse", {"inputs": "a"})[0] == 424
    assert site("/similarity", {"inputs": {"source_sentence": "a", "sentences": []}})[0] == 400


def test_tokens_have_offsets_in_bytes_and_decode(embedding):
    site = embedding[1]
    ((first, star, film, _),) = site.ok("/tokenize", inputs="⭐ Film")
    assert first == {
        "id": TOKENIZER.cls_token_id,
        "text": "[CLS]",
        "special": True,
    } | dict.fromkeys(("start", "stop"))
    assert [(one["text"], one["start"], one["stop"]) for one in (star, film)] == [
        ("⭐", 0, 3),
        ("Film", 4, 8),
    ]
    (long,) = site.ok(
        "/tokenize", inputs=["a " * 300], add_special_tokens=False, prompt_name="query"
    )
    assert (len(long), long[1]["text"]) == (302, "letter")
    assert site.ok("/decode", ids=[first["id"], film["id"]]) == ["film"]
    assert site.ok("/decode", ids=[[first["id"]]], skip_special_tokens=False) == ["[CLS]"]


@pytest.mark.parametrize(
    ("path", "body", "advice"),
    [
        ("/embed", {}, "`inputs` must be a string, a list of token ids"),
        ("/embed", {"text": "a"}, "`text` has no effect on this route with this model."),
        ("/embed", ["a"], "must be a JSON object with `inputs`."),
        ("/embed", {"inputs": "a", "dimensions": 0}, "a whole number from 1 up"),
        ("/v1/embeddings", {"input": 1.5}, "`input` must be a string"),
        ("/similarity", {"inputs": {"sentences": ["a"]}}, "`inputs.source_sentence` must be a"),
        ("/decode", {"ids": [-1]}, "must be from 0 to"),
        ("/predict", {"inputs": "a"}, "Post to /embed."),
    ],
)
def test_an_error_says_what_to_send(embedding, path, body, advice):
    assert advice in json.dumps(embedding[1](path, body)[1])


@pytest.mark.parametrize("family", ["bert", "squeezebert"])
@pytest.mark.filterwarnings("ignore:The kernels cannot run")
def test_a_tagger_gives_the_entities_of_all_of_a_text(family, tmp_path):
    tags = dict(enumerate(("O", "B-A", "B-B")))
    more = {"embedding_size": 24} if family != "bert" else {}
    model = tiny_model(
        family, "AutoModelForTokenClassification", torch.float32, id2label=tags, **more
    )
    words = " ".join(sentences(9)).split()
    usual = logits_of(model, [{"text": " ".join(words[:10])}])[0].mean(0)
    model.classifier.bias.data -= usual  # so that no one tag always wins
    with serving(folder := save(model, tmp_path), max_length=12) as site:
        short = InferenceClient(site.url, token="none").token_classification(TEXTS[0])
        (long, blank) = site.ok("/predict", inputs=[" ".join(words), " "])
        refused = site("/", {"inputs": "a", "parameters": {"aggregation_strategy": "max"}})
        counted = sum(site.metric(f'imkern_labels_total{{label="{one}"}}') for one in "AB")
    own = imkern.load(folder).predict(TEXTS[0])[0]["entities"]
    assert [(e.entity_group, e.start, e.end) for e in short] == [
        (e["entity_group"], e["start"], e["end"]) for e in own
    ]
    starts, expected = window_starts(len(words), 10), []
    for place, word in enumerate(words):
        at = min(reversed(starts), key=lambda start: abs(start + 5 - place))
        logits = logits_of(model, [{"text": " ".join(words[at : at + 10])}])[0, 1 + place - at]
        score, tag = logits.softmax(0).max(0)
        offset = len(" ".join([*words[:place], ""]))
        expected += [("OAB"[tag], word, offset, pytest.approx(float(score), abs=1e-4))] * bool(tag)
    assert [(e["entity_group"], e["word"], e["start"], e["score"]) for e in long] == expected != []
    assert (blank, refused[0], counted) == ([], 422, len(short) + len(long))


def test_headers_and_metrics_say_what_was_read_and_by_which_model(tmp_path):
    model = tiny_classifier(id2label={0: "te_a_total", 1: "b"})
    model.classifier.bias.data[0] += 9
    with serving(save(model, tmp_path), origins=["https://a.example"]) as site:
        cut = site.headers(
            "/predict", {"inputs": [["a ⭐"], ["a " * 300]]}, Origin="https://a.example"
        )
        whole = site.headers("/predict", {"inputs": "a"}, Origin="https://b.example")
        names = "truncated_texts_total", "unknown_tokens_total", 'labels_total{label="te_a_total"}'
        assert [site.metric(f"imkern_{name}") for name in names] == [1, 1, 3]
        assert '[["a"], ["b"], ["c"]]' in site("/predict", {"inputs": [*"abc"]})[1]["error"]
        named = [site.headers(path)["x-model-fingerprint"] for path in ("/ping", "/info")]
        named.append(site.ok("/info")["imkern"]["fingerprint"])
    assert [cut["x-model-fingerprint"], *named] == fingerprints(model) * 4
    assert (cut["x-truncated"], cut["access-control-allow-origin"]) == ("1", "https://a.example")
    assert not whole.keys() & {"x-truncated", "access-control-allow-origin"}


def test_a_reranker_gives_its_best(tmp_path):
    with serving(save(tiny_classifier(labels=1), tmp_path)) as site:
        every = site.ok("/rerank", query="a", texts=TEXTS, top_n=None)
        assert site.ok("/rerank", query="a", texts=TEXTS, top_n=2) == every[:2] != every


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGHUP")
@pytest.mark.parametrize("front_ends", "12")
def test_sighup_swaps_in_a_model_that_verifies_and_loses_no_request(tmp_path, front_ends):
    model, link, scores = tiny_classifier(layers=1), tmp_path / "live", {}
    for name in "old", "new":
        imkern.repair(model, TOKENIZER, *problem(model, 1, 3, len(scores))).save(tmp_path / name)
        scores[fingerprints(model)[0]] = near(logits_of(model, [{"text": "a"}]).max())
    edit_json(
        Path(shutil.copytree(tmp_path / "new", tmp_path / "bad"), "config.json"), layer_norm_eps=0.1
    )
    save(tiny_classifier(layers=1, labels=1), tmp_path / "reranker")
    link.symlink_to("old")
    hung_up_while_starting = """if True:
        import signal, sys, imkern.cli
        from imkern.runtime.serving import server
        reserve = server.reserve
        server.reserve = lambda *place: signal.raise_signal(signal.SIGHUP) or reserve(*place)
        sys.exit(imkern.cli.main())
    """
    words = sys.executable, "-c", hung_up_while_starting, "serve", link, "--port", "0"
    words += "--front-ends", front_ends
    done, key = threading.Event(), {"Authorization": "Bearer sesame"}

    def ask(_=None):
        body = {"inputs": "a", "raw_scores": True}
        with closing(site.send("/predict", body, **key)) as connection:
            response = connection.getresponse()
            used = response.getheader("x-model-fingerprint")
            assert [json.loads(response.read())[0]["score"]] == scores[used]
        return used

    def reload(name, result, count):
        link.unlink(), link.symlink_to(name), process.send_signal(signal.SIGHUP)
        site.wait_for(f'imkern_reloads_total{{result="{result}"}}', count)
        return ask()

    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    variables = os.environ | {"API_KEY": "sesame"}
    with (
        subprocess.Popen(words, cwd=ROOT, env=variables, text=True, **pipes) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            site = Caller(int(process.stdout.readline().rsplit(":", 1)[1]))
            site.wait_for('imkern_reloads_total{result="success"}', 1)
            assert site("/predict", {"inputs": "a"})[0] == 401
            asked = pool.submit(lambda: {*takewhile(lambda _: not done.is_set(), iter(ask, None))})
            assert [reload("bad", "failure", 1), reload("new", "success", 2)] == [*scores]
            assert reload("reranker", "failure", 2) == [*scores][1]
            done.set()
            assert asked.result() <= scores.keys()
            process.terminate()
            log = process.communicate()[1]
            assert "the earlier one goes on. The certificate does not" in log
            assert "Its type is reranker, and callers expect classifier" in log
        finally:
            done.set()
            process.kill()
    assert process.returncode == 0
