"""What `load` and the server do on a GPU. Without one, the `torch` back end stands in for it."""

import threading
from contextlib import closing
from functools import partial

import numpy
import pytest
import torch

import imkern
from imkern.runtime import loading
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict import sixteen_bits
from imkern.runtime.predict.text_model import Input
from imkern.runtime.serving import server
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import Metrics
from tests.judging import GPU
from tests.support import save, sentences, tiny_classifier, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("with_graphs")
TEXTS, BACKEND = sentences(200), "auto" if GPU == "cuda" else "torch"


@pytest.fixture(autouse=True)
def _tensor_cores(monkeypatch):
    for module in sixteen_bits, loading:
        monkeypatch.setattr(module, "candidates", lambda device: ("bf16", "fp16"))


def served(folder, **options):
    limits = Limits(max_batch_tokens=16384)
    service, info = server.load(
        Folder.open(folder), GPU, limits, Metrics(), backend=BACKEND, **options
    )
    return closing(service), info["model_dtype"]


def test_the_card_decides_which_16_bits_are_tried(monkeypatch):
    monkeypatch.undo()
    assert sixteen_bits.candidates("cpu") == ()
    for capability, expected in ((7, 5), ("fp16",)), ((8, 0), ("bf16", "fp16")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, own=capability: own)
        assert sixteen_bits.candidates("cuda") == expected


@pytest.mark.parametrize("kind", ["classifier", "embedder"])
def test_16_bits_are_the_default_and_a_precision_overrides_it(tmp_path, kind):
    folder = save(
        tiny_classifier(labels=20) if kind == "classifier" else tiny_model().float(), tmp_path
    )

    def outputs(*precision):
        model = imkern.load(folder, *precision, backend=BACKEND)
        return (model.logits if kind == "classifier" else model.embed)(TEXTS[:9])

    assert numpy.array_equal(outputs(), outputs("bf16"))
    assert 0 < abs(outputs() - outputs("fp32")).max() < 0.05
    for options, expected in ({}, "bfloat16"), ({"precision": "fp32"}, "float32"):
        service, dtype = served(folder, **options)
        with service:
            assert dtype == expected


def test_in_a_forked_process_it_fails_when_it_is_called_and_not_while_it_arrives(
    tmp_path, monkeypatch
):
    """An error there would end a pool's worker before it took its task, and the pool would hang."""
    again, _ = imkern.load(save(tiny_classifier(), tmp_path), backend=BACKEND).__reduce__()
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    (name, precision, _), stamp = again.args[0].args, again.args[1]
    arrived = again.func(partial(imkern.load, name, precision, "cuda"), stamp)
    with pytest.raises(imkern.ImkernError, match="forked process"):
        arrived.predict("a film")


def with_cancelling_biases(size, tmp_path):
    """Its values get a large bias, which the next product takes away again."""
    model = tiny_classifier(labels=20)
    for layer in model.bert.encoder.layer:
        layer.attention.self.value.bias.data += size
        dense = layer.attention.output.dense
        dense.bias.data -= size * dense.weight.data.sum(1)
    return save(model, tmp_path)


def test_a_model_that_bf16_moves_too_far_takes_fp16(tmp_path):
    service, dtype = served(with_cancelling_biases(15, tmp_path))
    with service:
        assert dtype == "float16"


def test_a_model_that_fails_in_16_bits_stays_in_fp32_with_a_warning(tmp_path):
    folder = with_cancelling_biases(1e5, tmp_path)
    with pytest.warns(RuntimeWarning, match=r"% in bf16 and nan% in fp16.*runs in fp32"):
        logits = imkern.load(folder, backend=BACKEND).logits(TEXTS[:3])
    assert numpy.array_equal(logits, imkern.load(folder, "fp32", backend=BACKEND).logits(TEXTS[:3]))


@pytest.mark.parametrize(("precision", "expected"), [(None, "fp32"), ("bf16", "bf16")])
def test_a_repaired_model_keeps_the_precision_of_its_certificate(tmp_path, precision, expected):
    rows, folder = [{"text": text, "label": 1} for text in TEXTS[:2]], tmp_path / "fixed"
    model = tiny_classifier().to(GPU)
    imkern.repair(model, tiny_tokenizer(), rows, precision=precision, backend=BACKEND).save(folder)

    def logits(*precision, **options):
        return imkern.load(folder, *precision, backend=BACKEND, **options).logits(TEXTS[:5])

    assert numpy.array_equal(logits(), logits(expected))
    assert numpy.array_equal(logits(verify=False), logits("fp32", verify=False))


def test_under_load_the_server_replays_graphs_and_sends_a_batch_while_it_waits(
    tmp_path, monkeypatch
):
    folder, both = save(tiny_classifier(), tmp_path), threading.Barrier(2, timeout=30)
    expected = imkern.load(folder, "fp32", backend=BACKEND).logits(TEXTS)
    with served(folder, precision="fp32")[0] as service:
        first_waits, make = threading.Event(), torch.cuda.Event

        def slow_event():  # no batch ends before the other has been sent
            wait = (event := make()).synchronize
            event.synchronize = lambda: (first_waits.set(), both.wait(), wait())
            return event

        monkeypatch.setattr(torch.cuda, "Event", slow_event)
        inputs = [Input(one) for one in service.model.encoder.tokens([(text,) for text in TEXTS])]
        futures = [service._batcher.submit(inputs[:150])]
        assert first_waits.wait(30)
        futures.append(service._batcher.submit(inputs[150:]))
        got = [row for future in futures for row in future.result(60).rows]
        assert {128, 512} <= {bucket.texts for bucket in service.model.runner.engine.graphs.replays}
    numpy.testing.assert_allclose(got, expected, atol=1e-5)
