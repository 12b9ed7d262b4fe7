"""One request, however large or slow, does not stop the server's other callers."""

import socket
import threading
import time
from contextlib import closing, suppress

import pytest
import torch

from imkern.runtime.predict import flag
from imkern.runtime.serving import encoding, limits, protocol
from imkern.runtime.serving.limits import Limits
from tests.commands.serving import embedder, serving
from tests.support import save, tiny_classifier, tiny_model

LONG = "the city and the river " * 2000
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n"
POST = b"POST /predict HTTP/1.1\r\nHost: a\r\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(save(tiny_classifier(labels=1), tmp_path_factory.mktemp("reranker"))) as running:
        yield running


@pytest.fixture(scope="module", params=["filter", "tagger"])
def whole_reader(request, tmp_path_factory):
    if request.param == "tagger":
        tags = dict(enumerate(("O", "B-A")))
        model = tiny_model("bert", "AutoModelForTokenClassification", torch.float32, id2label=tags)
    else:
        model = tiny_classifier(thresholds={"LABEL_1": 0.5})
        setattr(model.config, flag.KEY, flag.Flag("LABEL_1", 16).record())
    return save(model, tmp_path_factory.mktemp(request.param))


class Gate:
    """Holds each call of a function until it is opened, and notes its arguments."""

    def __init__(self, function, holds=lambda *given: True):
        self.reached, self.opened, self.calls = threading.Event(), threading.Event(), []

        def gated(*given):
            self.calls.append(given)
            if holds(*given):
                self.reached.set()
                assert self.opened.wait(30)
            return function(*given)

        self.function = gated


def test_others_are_answered_between_the_windows_of_a_long_text(whole_reader, monkeypatch):
    with serving(whole_reader, limits=Limits(max_batch_tokens=256), max_length=16) as site:
        batcher = site.service.batcher
        monkeypatch.setattr(batcher, "_run", (gate := Gate(batcher._run)).function)
        long = site.send("/predict", {"inputs": LONG})
        assert gate.reached.wait(30)
        windows = site.metric("te_queue_size")
        assert windows > Limits.max_concurrent_requests
        short = site.send("/predict", {"inputs": "a"})
        site.wait_for("te_queue_size", windows + 1)
        gate.opened.set()
        assert [site.answer(sent)[0] for sent in (short, long)] == [200, 200]
    has_short = [any(windows.lengths == [3] for windows in batch) for (batch,) in gate.calls]
    assert has_short.index(True) == 1 < len(has_short) - 50


def test_others_are_answered_while_a_long_text_is_tokenized(whole_reader, monkeypatch):
    gate = Gate(encoding.encode, lambda _, requests: requests == [[(LONG,)]])
    monkeypatch.setattr(encoding, "encode", gate.function)
    with serving(whole_reader) as site:
        long = site.send("/predict", {"inputs": LONG})
        assert gate.reached.wait(30)
        site.ok("/predict", inputs="a")
        gate.opened.set()
        assert site.answer(long)[0] == 200


def test_a_text_that_is_read_whole_has_a_limit(whole_reader):
    with serving(whole_reader, limits=Limits(max_text_characters=20)) as site:
        site.ok("/predict", inputs="a " * 10)
        for path, body in (
            ("/predict", {"inputs": "a " * 11}),
            ("/tokenize", {"inputs": ["a " * 6] * 2}),
            ("/decode", {"ids": [5] * 21}),
        ):
            status, said = site(path, body)
            assert (status, "at most 20" in said["error"]) == (413, True)
        assert site("/predict", {"inputs": "a", "truncation_direction": "Left"})[0] == 422


@pytest.mark.parametrize(
    ("work", "body"), [("tokenize", {"inputs": "a"}), ("decode", {"ids": [5]})]
)
def test_tokenizing_is_dropped_with_its_caller(tmp_path, monkeypatch, work, body):
    monkeypatch.setattr(encoding, "convert", (gate := Gate(encoding.convert)).function)
    with serving(save(tiny_classifier(), tmp_path)) as site:
        first = site.send(f"/{work}", body)
        assert gate.reached.wait(30)
        site.send(f"/{work}", body).close()
        site.wait_for('te_request_failure{err="dropped"}', 1)
        gate.opened.set()
        assert [site.answer(first)[0], site(f"/{work}", body)[0]] == [200, 200]
    assert len(gate.calls) == 2


def test_a_small_body_cannot_ask_for_much_work(site, tmp_path):
    assert site("/rerank", {"query": "a " * 5000, "texts": ["b"] * 500})[0] == 413
    with serving(embedder(tmp_path, "mean")[1]) as embedding:
        status, said = embedding("/embed_all", {"inputs": [[9] * 160] * 103})
    assert (status, "16480 tokens" in said["error"]) == (413, True)


def test_a_long_list_is_counted_before_it_is_validated():
    with pytest.raises(protocol.RefusalError, match="490001 texts"):
        protocol.Embed.read({"inputs": [[]] * 490_000 + [0.5]}, Limits())


def connected(site):
    return closing(socket.create_connection(("127.0.0.1", site.port), timeout=30))


def received(connection):
    """All until the server hangs up."""
    data = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(65536):
            data += piece
    return data


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (b"GET /", b"a"),
        (HEALTH + b"X: ", b"a"),
        (HEALTH, b"X: a\r\n"),
        (HEALTH + b"\r\n" + HEALTH + b"X: ", b"a"),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\n", b"X: a\r\n"),
        (b"", HEALTH + b"\r\n"),
    ],
    ids=["path", "one header", "many headers", "second request", "trailers", "pipeline"],
)
def test_what_is_no_body_is_not_read_without_end(site, start, repeated):
    with connected(site) as connection, pytest.raises(ConnectionError):
        connection.sendall(start + repeated * (30_000_000 // len(repeated)))
    site.ok("/health")


def test_headers_have_a_stated_limit(site):
    for size, status in (limits.HEADER_BYTES - 200, 200), (limits.HEADER_BYTES, 400):
        with connected(site) as connection:
            request = HEALTH + b"Connection: close\r\nX: " + b"a" * size + b"\r\n\r\n"
            connection.sendall(request[: limits.HEADER_BYTES])
            assert received(connection).startswith(b"HTTP/1.1 %d" % status)


@pytest.mark.parametrize(
    "start", [b"\r\n", HEALTH + b"X: ", POST + b"Content-Length: 9999\r\n\r\n"]
)
def test_a_request_that_stalls_or_trickles_is_dropped(site, monkeypatch, start):
    monkeypatch.setattr(limits, "TRANSFER_SECONDS", 0.05)
    with connected(site) as stalled, connected(site) as trickling, connected(site) as idle:
        idle.sendall(HEALTH + b"\r\n")
        stalled.sendall(start)
        trickling.sendall(start)
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(3000):
                trickling.sendall(b"\n" if start.isspace() else b"a")
                time.sleep(0.005)
        assert received(stalled) == b""
        idle.sendall(HEALTH + b"Connection: close\r\n\r\n")
        assert received(idle).count(b"200 OK") == 2


def test_a_caller_that_reads_no_answer_is_dropped(site, monkeypatch):
    monkeypatch.setattr(limits, "TRANSFER_SECONDS", 0.5)
    monkeypatch.setattr(encoding, "convert", lambda *given: ["a" * 30_000_000])
    with connected(site) as connection:
        connection.sendall(b'POST /decode HTTP/1.1\r\nContent-Length: 11\r\n\r\n{"ids":[5]}')
        assert connection.recv(12) == b"HTTP/1.1 200"
        time.sleep(0.6)
        assert len(received(connection)) < 30_000_000
