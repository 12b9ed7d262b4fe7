"""A server whose front ends are processes of their own behaves as one server."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import psutil
import pytest

from imkern.runtime import container
from imkern.runtime.serving.model_process import usual_front_ends
from tests.commands.serving import Caller, embedder, serving
from tests.judging import ROOT
from tests.support import sentences
from tests.warp.cases import TOKENIZER

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="passes descriptors, and signals")
TEXTS = sentences(12)
HELD, FAILING = (TOKENIZER.vocab[word] for word in ("kitchen", "ticket"))
PROGRAM = f"""if True:
    import os, sys, imkern.cli
    from imkern.runtime.predict.runner import PlanRunner
    from imkern.runtime.serving import server
    run, load, loads = PlanRunner.__call__, server.load, []

    def answer(runner, request):
        if request.ids.tolist()[1:-1] == [{HELD}] * 2:
            print(flush=True), sys.stdin.readline()
        assert request.ids.tolist()[1:-1] != [{FAILING}] * 2
        return run(runner, request)

    def load_and_touch(folder, *given, **more):
        loads.append(loaded := load(folder, *given, **more))
        if len(loads) == 2:
            os.utime(folder.file("tokenizer.json"))
        return loaded

    PlanRunner.__call__, server.load = answer, load_and_touch
    sys.exit(imkern.cli.main())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return embedder(tmp_path_factory.mktemp("embedder"), "mean", dense=True)[1]


@contextmanager
def started(folder):
    words = "serve", folder, "--port", "0", "--front-ends", "2", "--max-concurrent-requests", "4"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *words], cwd=ROOT, text=True, **pipes
    ) as process:
        try:
            site = Caller(int(process.stdout.readline().rsplit(":", 1)[1]))
            yield process, site, psutil.Process(process.pid).children()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(folder):
    with started(folder) as running:
        yield running


def connected_to(front_end, server):
    """The other is paused meanwhile, so that it cannot accept the connection."""
    _, site, both = server
    (other,) = {*both} - {front_end}
    connection = HTTPConnection("127.0.0.1", site.port, timeout=60)
    other.suspend()
    try:
        while other.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        connection.request("GET", "/info")
        connection.getresponse().read()
    finally:
        other.resume()
    return connection


def test_answers_and_errors_are_those_of_one_process(server, folder):
    asked = [("/embed", {"inputs": text, "prompt_name": "query"}) for text in TEXTS[:6]]
    asked += [("/embed_all", {"inputs": TEXTS[:3]}), ("/embed", {"inputs": TEXTS * 40})]
    asked += [("/embed", {"inputs": [[5, 6], "city " * 200]}), ("/tokenize", {"inputs": "a"})]
    asked += [("/embed", {"inputs": "a", "dimensions": 99}), ("/predict", {"inputs": "a"})]
    with serving(folder) as alone, ThreadPoolExecutor(3) as pool:
        assert [*pool.map(lambda one: server[1](*one), asked)] == [alone(*one) for one in asked]


def test_they_share_the_places_the_metrics_and_the_queue(server):
    process, site, both = server
    counted = site.metric('te_request_success{method="single"}')
    held, *waiting = (connected_to(front_end, server) for front_end in both * 2)
    held.request("POST", "/embed", json.dumps({"inputs": "kitchen kitchen"}))
    process.stdout.readline()
    for connection, text in zip(waiting, ("a", "ticket ticket", "film"), strict=True):
        connection.request("POST", "/embed", json.dumps({"inputs": text}))
    site.wait_for("te_queue_size", 3)
    assert site("/embed", {"inputs": "a"})[0] == 429
    waiting.pop(0).close()
    site.wait_for('te_request_failure{err="dropped"}', 1)
    before = site.metric("te_batch_next_size_sum")
    print(file=process.stdin, flush=True)
    assert site.answer(held)[0] == 200
    assert [site.answer(connection)[0] for connection in waiting] == [200, 200]
    assert site.metric("te_batch_next_size_sum") == before + 2
    assert site.metric('te_request_success{method="single"}') == counted + 3
    assert [site("/embed", {"inputs": "ticket ticket"})[0], site("/health")[0]] == [424, 200]


def test_a_folder_that_changes_while_it_is_loaded_is_not_served(server):
    process, site, both = server
    with closing(connected_to(both[0], server)) as kept:
        for result in "failure", "success":
            process.send_signal(signal.SIGHUP)
            site.wait_for(f'imkern_reloads_total{{result="{result}"}}', 1)
        kept.request("POST", "/embed", json.dumps({"inputs": "a"}))
        assert site.answer(kept) == site("/embed", {"inputs": "a"})
    assert any("changed while it was loaded" in line for line in process.stderr)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_if_a_front_end_dies_the_server_stops_and_says_so(folder, name):
    with started(folder) as (process, _, (first, second)):
        first.send_signal(signal.Signals[name])
        assert "A front end ended with the status" in process.communicate(timeout=60)[1]
        assert (process.returncode, second.is_running()) == (1, False)


def test_no_front_end_outlives_the_model(folder):
    with started(folder) as (process, _, _):
        process.kill()
        process.communicate(timeout=60)  # they hold its stderr until they end
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("callers", "cores", "count"), [(1, 64, 1), (2, 2, 1), (2, 8, 6), (2, 64, 8)]
)
def test_only_a_gpu_with_cores_to_spare_gets_them_unasked(monkeypatch, callers, cores, count):
    monkeypatch.setattr(container, "threads", lambda: cores)
    assert usual_front_ends(SimpleNamespace(runner=SimpleNamespace(callers=callers))) == count
