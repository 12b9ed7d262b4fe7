"""`imkern serve`, on a port of its own, through the clients that its users have."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from huggingface_hub import InferenceClient, hf_hub_download
from pydantic import ValidationError
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import imkern
from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.certificates.stored import certificate_of
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict.runner import PlanRunner
from imkern.runtime.reading import read_model
from imkern.runtime.serving import protocol
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.windows import as_request
from imkern.tools.hardening import stages
from tests.commands.serving import CPU, Caller, edit_json, embedder, near, serving
from tests.judging import ROOT
from tests.support import command, save, sentences, tiny_classifier, tiny_model, tiny_tokenizer
from tests.warp.cases import TOKENIZER, logits_of, problem

TEXTS, LONG = sentences(12), "city " * 200 + "river"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    named = tiny_classifier(labels=3, id2label=dict(enumerate("abc")))
    return imkern.apply(named, imkern.IMConfig.recipe())


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def site(folder):
    with serving(folder) as running:
        yield running


def scores(labels):
    assert labels == sorted(labels, key=lambda one: -one["score"])
    return [one["score"] for one in sorted(labels, key=lambda one: one["label"])]


def expected(model, text, pair=None):
    return logits_of(model, [{"text": text, "text_pair": pair}])[0]


def test_each_form_of_input_gets_the_models_answer(site, model):
    one, pair = expected(model, TEXTS[0]), expected(model, *TEXTS[:2])
    for inputs in TEXTS[0], TEXTS[:1]:
        assert scores(site.ok("/predict", inputs=inputs)) == near(one.softmax(0))
    assert scores(site.ok("/predict", inputs=TEXTS[:2], raw_scores=True)) == near(pair)
    both = site.ok("/predict", inputs=[TEXTS[:2], TEXTS[:1]], raw_scores=True)
    assert [*map(scores, both)] == [near(pair), near(one)]


def test_the_hubs_client_classifies(site, model):
    client, logits = InferenceClient(site.url, token="none"), expected(model, TEXTS[0])
    assert scores(client.text_classification(TEXTS[0])) == near(logits.softmax(0))
    (best,) = client.text_classification(TEXTS[0], top_k=1, function_to_apply="sigmoid")
    assert (best.label, [best.score]) == ("abc"[logits.argmax()], near(logits.max().sigmoid()))


def test_a_long_text_is_cut_on_the_side_asked_for_or_refused(site, model, folder):
    for side, kept in ("Left", "city " * 157 + "river"), ("right", "city " * 158):
        found = site.ok("/predict", inputs=LONG, truncation_direction=side, raw_scores=True)
        assert scores(found) == near(expected(model, kept))
    assert site("/predict", {"inputs": LONG, "truncate": False})[0] == 422
    with serving(folder, limits=Limits(auto_truncate=False)) as strict:
        assert "longer than 160 tokens" in strict("/predict", {"inputs": LONG})[1]["error"]
        strict.ok("/predict", inputs=LONG, truncate=True)


@pytest.mark.parametrize(
    ("path", "body", "status", "kind"),
    [
        ("/predict", b"{", 400, "Validation"),
        ("/predict", b'{"inputs": "\\ud800"}', 400, "Validation"),
        ("/predict", b'{"inputs": "\xff"}', 400, "Validation"),
        ("/predict", b"[" * 100_000, 400, "Validation"),
        ("/predict", {"inputs": []}, 400, "Empty"),
        ("/predict", {"inputs": ""}, 400, "Empty"),
        ("/predict", {"inputs": [["a"]] * 2049}, 413, "Validation"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "Validation"),
        ("/predict", {"inputs": 7}, 422, "Validation"),
        ("/predict", {"text": "a"}, 422, "Validation"),
        ("/predict", ["a"], 422, "Validation"),
        ("/", {"inputs": "a", "parameters": {"top_k": 0}}, 422, "Validation"),
        ("/embed", {"inputs": "a"}, 424, "Backend"),
        ("/rerank", {"query": "a", "texts": ["b"]}, 424, "Backend"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_the_protocols_error(site, path, body, status, kind):
    found, content = site(path, body)
    assert (found, [*content], content["error_type"]) == (status, ["error", "error_type"], kind)


def test_an_oversized_body_is_refused_before_it_is_sent(site, folder):
    assert site("/predict", b"", **{"Content-Length": str(10**9)})[0] == 413
    with serving(folder, limits=Limits(payload_limit=50)) as small:
        assert small("/predict", iter([b'{"inputs": "', b"a" * 50, b'"}']))[0] == 413  # in chunks


def test_the_key_guards_all_but_health_and_metrics(folder):
    with serving(folder, "sesame") as site:
        for headers in {}, {"Authorization": "Bearer sesamé"}:
            asked = ("/predict", {"inputs": "a"}), ("/embed", {"inputs": "a"}), ("/info",)
            assert [site(*one, **headers)[0] for one in asked] == [401] * 3
        assert [site(path)[0] for path in ("/", "/health", "/metrics")] == [200] * 3
        assert InferenceClient(site.url, token="sesame").text_classification("a film")


def test_info_says_what_is_loaded(site, folder):
    info = site.ok("/info")
    assert info["model_type"]["classifier"]["label2id"] == {"a": 0, "b": 1, "c": 2}
    said = info["model_id"], info["model_dtype"], info["max_input_length"], info["auto_truncate"]
    assert said == (folder, "float32", 160, True)
    assert info["imkern"]["connections"]["solver"] == "anderson"


@contextmanager
def held(site, fault=lambda ids: None):
    """The encoder is busy with one request until the block ends. Gives the batches after it."""
    batcher, gate, started, batches = (
        site.service.batcher,
        threading.Event(),
        threading.Event(),
        [],
    )

    def run(batch, real=batcher._run):
        started.set()
        gate.wait()
        batches.append(len((request := as_request(batch)).offsets) - 1)
        fault(request.ids)
        return real(batch)

    batcher._run, first = run, site.send("/predict", {"inputs": "a"})
    try:
        assert started.wait(30)
        yield batches
    finally:
        gate.set()
    assert site.answer(first)[0] == 200


def send_each(site, texts):
    sent = []
    for text in texts:
        sent.append(site.send("/predict", {"inputs": text, "raw_scores": True}))
        site.wait_for("te_queue_size", len(sent))
    return sent


def test_waiting_requests_share_batches_and_a_full_queue_refuses(folder, model):
    limits, texts = Limits(7, 2, max_batch_tokens=16), [f"a {w}" for w in TEXTS[0].split() * 2][:6]
    with serving(folder, limits=limits) as site:
        with held(site) as batches:
            sent = send_each(site, texts)
            overloaded = {"error": "Model is overloaded", "error_type": "Overloaded"}
            assert site("/predict", {"inputs": "a"}) == (429, overloaded)
        for text, connection in zip(texts, sent, strict=True):
            assert scores(site.answer(connection)[1]) == near(expected(model, text))
        assert batches == [1, 4, 2]
        site.ok("/predict", inputs="a")
        assert site.metric('te_request_success{method="single"}') == 8


def test_a_caller_that_hangs_up_costs_nothing_and_frees_its_place(folder):
    with serving(folder, limits=Limits(3, 1)) as site:
        with held(site) as batches:
            gone, waiting = send_each(site, TEXTS[:2])
            gone.close()
            site.wait_for('te_request_failure{err="dropped"}', 1)
            site.wait_for("te_queue_size", 1)
            another = site.send("/predict", {"inputs": "a"})
            site.wait_for("te_queue_size", 2)
        assert [site.answer(one)[0] for one in (waiting, another)] == [200, 200]
        assert batches == [1, 2]


def test_one_text_that_fails_spares_its_batch_and_stays_out_of_the_log(folder, caplog):
    failing = {TOKENIZER.vocab["ticket"]}

    def fault(ids):
        if failing & {*ids.tolist()}:
            raise RuntimeError("a ticket")

    with serving(folder) as site:
        with held(site, fault):
            sent = send_each(site, ["a film", "a ticket", "the plot"])
        assert [site.answer(one)[0] for one in sent] == [200, 424, 200]
        assert ("RuntimeError" in caplog.text, "ticket" in caplog.text) == (True, False)
        assert site("/health")[0] == 200
        failing.add(TOKENIZER.cls_token_id)  # as after a GPU's lasting error
        assert [site("/predict", {"inputs": "a"})[0], site("/health")[0]] == [424, 503]


def test_an_output_that_is_not_finite_is_an_error(tmp_path):
    (model := tiny_classifier()).get_input_embeddings().weight.data[TOKENIZER.vocab["bad"]] = 1e38
    with serving(save(model, tmp_path)) as site:
        assert [site("/predict", {"inputs": text})[0] for text in ("bad", "good")] == [424, 200]


def test_many_callers_each_get_their_own_answer(site, model):
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda text: site.ok("/predict", inputs=text, raw_scores=True), TEXTS * 5)
        assert [*map(scores, found)] == [near(expected(model, text)) for text in TEXTS] * 5


def test_a_reranker_sorts_its_passages(tmp_path):
    model, query, texts = tiny_classifier(labels=1), TEXTS[0], TEXTS[1:5]
    own = torch.cat([expected(model, query, text) for text in texts])
    with serving(save(model, tmp_path)) as site:
        found = site.ok("/rerank", query=query, texts=texts, return_text=True)
        raw = site.ok("/", query=query, texts=texts, raw_scores=True)
    order = own.argsort(descending=True).tolist()
    assert [(one["index"], one["text"]) for one in found] == [(i, texts[i]) for i in order]
    assert [one["score"] for one in found] == near(own[order].sigmoid())
    assert raw[0] == {"index": order[0], "score": pytest.approx(float(own.max()), abs=1e-5)}


def test_labels_that_do_not_exclude_each_other_get_their_own_probabilities(tmp_path):
    model = tiny_classifier(labels=3, problem_type="multi_label_classification")
    with serving(save(model, tmp_path)) as site:
        assert scores(site.ok("/predict", inputs="a")) == near(expected(model, "a").sigmoid())


def test_spelling_is_served(model, tmp_path):
    model.save_pretrained(tmp_path)
    stages.spell(LiveClassifier(model, TOKENIZER), [("a",)]).tokenizer.save_pretrained(tmp_path)
    with serving(tmp_path) as site:
        assert site.ok("/predict", inputs="a kitchn") == site.ok("/predict", inputs="a kitchen")
        assert site.ok("/info")["imkern"]["spelling"]


@pytest.mark.parametrize(("pooling", "dense"), [("cls", False), ("mean", True), ("max", False)])
def test_embeddings_are_those_of_sentence_transformers(pooling, dense, tmp_path):
    whole, folder = embedder(tmp_path, pooling, dense)
    with serving(folder) as site:
        hub = InferenceClient(site.url, token="none")
        found = hub.feature_extraction(TEXTS[:3], normalize=False, prompt_name="query")
        assert found.flatten().tolist() == near(whole.encode(TEXTS[:3], prompt_name="query"))
        unit = whole.encode(TEXTS[:2], normalize_embeddings=True, truncate_dim=4)
        assert site.ok("/embed", inputs=TEXTS[0], dimensions=4) == [near(unit[0])]
        openai = pytest.importorskip("openai")
        client = openai.OpenAI(base_url=f"{site.url}/v1", api_key="none", max_retries=0)
        ids = TOKENIZER(TEXTS[:2])["input_ids"]
        for options in {"input": TEXTS[:2]}, {"input": ids, "encoding_format": "float"}:
            answer = client.embeddings.create(model="any", dimensions=4, **options)
            assert [one.embedding for one in answer.data] == [*map(near, unit)]
            assert answer.usage.total_tokens == sum(map(len, ids))
        with pytest.raises(openai.UnprocessableEntityError, match="ids must be from 0"):
            client.embeddings.create(model="any", input=[ids[0][0], 10**30, ids[0][-1]])
        for bad in {"dimensions": 99}, {"prompt_name": "other"}:
            assert site("/embed", {"inputs": "a"} | bad)[0] == 422
        assert site.ok("/info")["model_type"] == {"embedding": {"pooling": pooling}}


def test_what_cannot_be_served_is_refused_at_the_start(folder, site, tmp_path, capsys, monkeypatch):
    def refusal(*words):
        status, _, message = command(capsys, "serve", "--port", "0", *words)
        assert status == 1
        return message

    assert "never loads a pickle" in refusal(
        embedder(tmp_path, "mean", True, safe_serialization=False)[1]
    )
    assert "has no prompts" in refusal(folder, "--default-prompt-name", "query")
    assert "no certificate.json" in refusal(folder, "--verify")
    assert f"port {site.port}" in refusal(folder, "--port", site.port)
    monkeypatch.setenv("API_KEY", "")
    assert "imkern: API_KEY is empty" in refusal(folder)
    monkeypatch.setenv("IMKERN_API_KEY", " ")
    assert "IMKERN_API_KEY is empty" in refusal(folder)


def test_a_certificate_is_checked_in_the_precision_that_is_served(tmp_path, capsys, monkeypatch):
    model = tiny_classifier()
    imkern.repair(model, TOKENIZER, *problem(model), precision="int8").save(tmp_path / "fixed")
    with serving(
        tmp_path / "fixed", precision="int8", certificate=certificate_of(tmp_path / "fixed")
    ) as site:
        info = site.ok("/info")
    assert (info["model_dtype"], info["imkern"]["certificate"]) == ("int8", "verified")

    def rounding_badly(self, request, real=PlanRunner.__call__):
        return -real(self, request)

    monkeypatch.setattr(PlanRunner, "__call__", rounding_badly)
    status, _, message = command(capsys, "serve", tmp_path / "fixed", "--port", "0")
    assert (status, "in the served model, below its margin" in message) == (1, True)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM")
@pytest.mark.parametrize("front_ends", "12")
def test_sigterm_finishes_what_was_accepted_and_drops_half_a_body(folder, front_ends):
    slowly = """if True:
        import sys, imkern.cli
        from imkern.runtime.predict.runner import PlanRunner
        run = PlanRunner.__call__
        PlanRunner.__call__ = lambda *given: sys.stdin.readline() and run(*given)
        sys.exit(imkern.cli.main())
    """
    words = sys.executable, "-c", slowly, "serve", folder, "--port", "0", "--json"
    words += "--front-ends", front_ends
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, cwd=ROOT, text=True, **pipes) as process:
        try:
            print(file=process.stdin, flush=True)  # for the warm-up
            host, port = json.loads(process.stdout.readline())["url"].rsplit(":", 1)
            assert host == "http://127.0.0.1"
            site = Caller(int(port))
            sent = [site.send("/predict?q=ticket", {"inputs": "a ticket"}) for _ in range(3)]
            site.wait_for('te_request_count{method="single"}', 3)
            stalled = site.send("/predict", b'{"inputs": "a', **{"content-length": "99"})
            site.ok("/health")  # so the half body has arrived
            os.kill(process.pid, signal.SIGTERM)
            time.sleep(0.5)
            logs = process.communicate("\n" * 3, timeout=60)
            assert [site.answer(one)[0] for one in sent] == [200] * 3
            with pytest.raises(ConnectionError):
                site.answer(stalled)
        finally:
            process.kill()
    assert (process.returncode, "ticket" in "".join(logs)) == (0, False)


def test_a_certified_model_is_cut_on_its_own_side(tmp_path):
    model, tokenizer = tiny_classifier(), tiny_tokenizer()
    tokenizer.truncation_side, kept = "left", "city " * 5 + "river"
    label = 1 - int(expected(model, kept).argmax())
    result = imkern.repair(model, tokenizer, [{"text": LONG, "label": label}], max_length=8)
    result.save(tmp_path)
    with serving(tmp_path, certificate=certificate_of(tmp_path)) as site:
        assert scores(site.ok("/predict", inputs=LONG, raw_scores=True)) == near(
            expected(model, kept)
        )
        status, said = site("/predict", {"inputs": LONG, "truncation_direction": "right"})
        assert (status, "cut on the left" in said["error"]) == (422, True)
    shutil.rmtree(f"{tmp_path}.evidence")
    for certificate, checked in (
        (certificate_of(tmp_path), "fingerprint only"),
        (None, "not checked"),
    ):
        with serving(tmp_path, certificate=certificate) as site:
            assert site.ok("/info")["imkern"]["certificate"] == checked


@pytest.mark.parametrize("kind", [protocol.Predict, protocol.Embed, protocol.Rerank])
@pytest.mark.parametrize("wrong", [[0.5] * 9999, [[0.5] * 9999], [[0.5]] * 9999])
def test_a_long_list_of_the_wrong_kind_has_few_faults(kind, wrong):
    ranking = kind is protocol.Rerank
    with pytest.raises(ValidationError) as caught:
        kind.model_validate({"query": "a", "texts": wrong} if ranking else {"inputs": wrong})
    assert caught.value.error_count() < 9


def test_a_threshold_decides_which_label_comes_first(tmp_path):
    chance = float(expected(model := tiny_classifier(), "a").softmax(0)[1])
    for threshold, first in (chance * 0.99, "LABEL_1"), (chance * 1.01, "LABEL_0"):
        model.config.thresholds = {"LABEL_1": threshold}
        with serving(save(model, tmp_path / first)) as site:
            found = {one["label"]: one["score"] for one in site.ok("/predict", inputs="a")}
        assert (next(iter(found)), found["LABEL_1"]) == (first, pytest.approx(chance, abs=1e-5))


def test_a_regression_gives_its_value(tmp_path):
    model = tiny_classifier(labels=1, problem_type="regression")
    with serving(save(model, tmp_path)) as site:
        assert scores(site.ok("/predict", inputs="a")) == near(expected(model, "a"))
        (ranked,) = site.ok("/rerank", query="a", texts=["film"])
    assert [ranked["score"]] == near(expected(model, "a", "film"))


def test_an_embedders_saved_settings_are_used_or_refused(tmp_path):
    folder = embedder(tmp_path, "mean")[1]
    edit_json(folder / "config_sentence_transformers.json", truncate_dim=5)
    edit_json(folder / "sentence_bert_config.json", processing_kwargs={"text": {"max_length": 6}})
    theirs = SentenceTransformer(str(folder), device="cpu").encode(LONG)
    with serving(folder) as site:
        assert site.ok("/embed", inputs=LONG, normalize=False) == [near(theirs)]
        assert (len(theirs), site.ok("/info")["max_input_length"]) == (5, 6)
    bare = {"common": {"add_special_tokens": False}}
    edit_json(folder / "sentence_bert_config.json", processing_kwargs=bare)
    with pytest.raises(ValueError, match="add_special_tokens=False"):
        read_model(str(folder), CPU, "auto", None)


def test_a_model_with_a_head_is_never_served_as_an_embedder(tmp_path):
    save(plain := tiny_classifier(), tmp_path / "early")
    edit_json(tmp_path / "early/config.json", architectures=["BertForMaskedLM"])
    with serving(tmp_path / "early") as site:
        assert scores(site.ok("/predict", inputs="a", raw_scores=True)) == near(
            expected(plain, "a")
        )
    encoder = modules.Transformer(save(tiny_model(dtype=torch.float32), tmp_path / "encoder"))
    head = modules.Dense(24, 1, module_output_name="scores")
    ranker = CrossEncoder(modules=[encoder, modules.Pooling(24, "cls"), head], device="cpu")
    ranker.save(str(tmp_path / "modular"), create_model_card=False)
    with pytest.raises(ValueError, match="is a CrossEncoder"):
        read_model(str(tmp_path / "modular"), CPU, "auto", None)


@pytest.mark.pretrained
def test_info_names_the_commit_of_a_model_from_the_hub():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    with serving(Folder.open(name, commit)) as site:
        assert [site.ok("/info")[field] for field in ("model_id", "model_sha")] == [name, commit]
