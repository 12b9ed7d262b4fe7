"""How requests share the model, the tokenizer and the head."""

import asyncio
import queue
import random
import threading
from contextlib import closing, contextmanager

import numpy
import pytest

import imkern
from imkern.runtime.predict.runner import Runner
from imkern.runtime.predict.text_model import Input
from imkern.runtime.serving import encoding
from imkern.runtime.serving.batcher import Batcher, Job
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import Metrics
from imkern.runtime.serving.protocol import Predict, RefusalError
from imkern.runtime.serving.service import Service
from imkern.runtime.serving.windows import Windows
from imkern.runtime.text.pieces import Tokens
from tests.commands.serving import serving
from tests.commands.test_limits import Gate
from tests.support import save, sentences, tiny_classifier

BUDGET, SHORT = 64, 99  # the second is the id of a short job's tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_classifier(), tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def loaded(folder):
    return imkern.load(folder)


class Echo(Runner):
    """A window's row is its first id. Each batch is announced, and then waits for its turn."""

    def __init__(self, callers, pads):
        super().__init__(None)
        self.callers, self.pads = callers, pads
        self.begun, self.turns = queue.Queue(), threading.Semaphore()

    def __call__(self, request):
        self.begun.put(request)
        assert self.turns.acquire(timeout=30)
        return request.ids[request.offsets[:-1], None].astype(float)

    def next_batch(self):
        """Lets one end, and returns the ids in the one that then begins."""
        self.turns.release()
        return {*self.begun.get(timeout=30).ids.tolist()}


@contextmanager
def batching(loaded, callers=1, pads=False):
    runner = Echo(callers, pads)
    with closing(Batcher(loaded._model.changed(runner=runner), BUDGET, Metrics())) as batcher:
        runner.begun.get()  # the warm-up
        try:
            yield batcher, runner
        finally:
            runner.turns.release(10**4)


def job_of(ids, lengths):
    pairs = zip(ids, lengths, strict=True)
    inputs = [Input(Tokens((number,) * length, None)) for number, length in pairs]
    return Job(Windows.of(inputs), lambda jobs: None)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("bulk_callers", [1, 2, 9])
@pytest.mark.parametrize("windows", [2, 40])
def test_a_short_query_waits_for_one_batch_of_bulk_work(loaded, threads, bulk_callers, windows):
    with batching(loaded, threads) as (batcher, runner):
        bulk = [job_of([caller] * windows, [16] * windows) for caller in range(bulk_callers)]
        batcher.submit([*bulk, job_of([0] * 8, [16] * 8)])
        running = [runner.begun.get(timeout=30) for _ in range(threads)]
        assert sum(len(request.ids) for request in running) == BUDGET
        batcher.submit([job_of([SHORT], [5])])
        assert runner.next_batch() == {SHORT}


def test_short_queries_never_shut_out_bulk_callers_who_take_turns(loaded):
    with batching(loaded) as (batcher, runner):
        batcher.submit([job_of([caller] * 9, [BUDGET + 1] * 9) for caller in (1, 2)])
        runner.begun.get(timeout=30)
        batcher.submit([job_of([SHORT], [8]) for _ in range(100)])
        assert [runner.next_batch() for _ in range(6)] == [{SHORT}, {2}, {SHORT}, {1}, {SHORT}, {2}]


@pytest.mark.parametrize(("threads", "pads"), [(1, False), (2, False), (1, True)])
def test_each_job_gets_its_own_rows_from_batches_within_the_budget(loaded, threads, pads):
    chooser, numbers = random.Random(0), iter(range(10**6))
    ids = [[next(numbers) for _ in range(chooser.choice([1, 1, 3, 40]))] for _ in range(60)]
    jobs = [
        job_of(own, chooser.choices([1, 2, 9, 40, 70], [40, 9, 3, 2, 1], k=len(own))) for own in ids
    ]
    with batching(loaded, threads, pads) as (batcher, runner):
        batcher.submit(jobs)
    assert [job.rows[:, 0].tolist() for job in jobs] == ids
    for request in runner.begun.queue:
        lengths = numpy.diff(request.offsets)
        assert len(lengths) == 1 or lengths.sum() <= BUDGET
        assert not pads or len(lengths) * lengths.max() <= 4 * BUDGET


def answered_together(loaded, bodies):
    async def ask():
        asked = (service.answer(Predict(**body)) for body in bodies)
        return await asyncio.gather(*asked, return_exceptions=True)

    with closing(service := Service(loaded._model, Limits(), Metrics())):
        return asyncio.run(ask()), service.metrics


def test_requests_that_arrive_together_are_tokenized_in_one_call(loaded, monkeypatch):
    monkeypatch.setattr(encoding, "encode", (gate := Gate(encoding.encode)).function)
    gate.opened.set()
    results, _ = answered_together(loaded, [{"inputs": text} for text in sentences(20)])
    assert len(gate.calls) == 1
    found = [result.values[0] for result in results]
    numpy.testing.assert_array_equal(found, loaded.logits(sentences(20)))


def test_each_of_them_is_answered_or_refused_as_it_would_be_alone(loaded):
    long, plain = "city " * 200, {"inputs": "a film"}
    bodies = [plain, {"inputs": long, "truncate": False}, plain | {"raw_scores": True}]
    (soft, refused, raw, cut), metrics = answered_together(loaded, [*bodies, {"inputs": long}])
    assert isinstance(refused, RefusalError)
    assert str(refused).startswith("Input 0 is longer")
    assert raw.scores == loaded.logits("a film").tolist()
    assert max(soft.scores[0]) == loaded.predict("a film")[0]["confidence"]
    assert (cut.truncated, sum(metrics.labels.of.values())) == ([0], 3)


def test_a_caller_that_hangs_up_after_a_large_body_is_dropped(folder, monkeypatch):
    monkeypatch.setattr(encoding, "encode", (gate := Gate(encoding.encode)).function)
    with serving(folder) as site, closing(site.send("/predict", {"inputs": "a " * 35_000})) as sent:
        assert gate.reached.wait(30)
        sent.close()
        site.wait_for('te_request_failure{err="dropped"}', 1)
        gate.opened.set()


def test_a_wrong_path_or_method_gets_the_usual_status(folder):
    with serving(folder) as site:
        assert [site(path)[0] for path in ("/nowhere", "/predict", "/health/")] == [404, 405, 307]
