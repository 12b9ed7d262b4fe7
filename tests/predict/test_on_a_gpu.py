"""What `load` and the server do on a GPU. Without one, the `torch` back end stands in for it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy
import pytest
import torch

import imkern
from imkern.runtime import backends
from imkern.runtime.contract import Sequences
from imkern.runtime.folders.folder import Folder
from imkern.runtime.loading import as_served
from imkern.runtime.predict import sixteen_bits
from imkern.runtime.predict.flag import Flag
from imkern.runtime.predict.heads import sigmoid
from imkern.runtime.predict.runner import request_of
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.reading import read_model
from imkern.runtime.serving import server
from imkern.runtime.serving.limits import Limits
from imkern.runtime.serving.metrics import Metrics
from imkern.tools.training.precision import is_faster_in_bf16
from tests.judging import GPU
from tests.support import (
    command,
    save,
    sentences,
    tiny_classifier,
    tiny_model,
    tiny_tokenizer,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("with_graphs")
TEXTS, BACKEND = sentences(200), "auto" if GPU == "cuda" else "torch"


@pytest.fixture(autouse=True)
def _tensor_cores(monkeypatch):
    monkeypatch.setattr(sixteen_bits, "candidates", lambda device: ("fp16", "bf16"))


def served(folder, **options):
    limits = Limits(max_batch_tokens=32)
    loaded = server.load(Folder.open(folder), GPU, limits, Metrics(), backend=BACKEND, **options)
    return closing(loaded.service), loaded.info["model_dtype"]


def test_the_card_decides_which_16_bits_are_tried(monkeypatch):
    monkeypatch.undo()
    assert sixteen_bits.candidates("cpu") == ()
    for capability, expected in ((7, 5), ("fp16",)), ((8, 0), ("fp16", "bf16")):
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

    assert numpy.array_equal(outputs(), outputs("fp16"))
    assert 0 < abs(outputs() - outputs("fp32")).max() < 0.05
    for options, expected in ({}, "float16"), ({"precision": "fp32"}, "float32"):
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


def test_a_model_that_overflows_in_fp16_takes_bf16(tmp_path):
    model = tiny_classifier(labels=20)
    for layer in model.bert.encoder.layer:
        for weight in layer.attention.self.value.parameters():
            weight.data *= 2**18
        layer.attention.output.dense.weight.data /= 2**18
    service, dtype = served(save(model, tmp_path))
    with service:
        assert dtype == "bfloat16"


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification", ""])
def test_a_text_that_overflows_is_answered_in_fp32_and_the_others_are_not(tmp_path, head):
    """Only the second text of a pair has the type that makes it overflow, and no probe is one."""
    model = tiny_model("bert", f"AutoModel{head}", torch.float32, layers=1, hidden=128, inner=32)
    embeddings, attention = model.base_model.embeddings, model.base_model.encoder.layer[0].attention
    embeddings.token_type_embeddings.weight.data[1, 0] = 1e3
    attention.self.value.weight.data[0, 0] = 1e4
    attention.output.dense.weight.data[:, 0] /= 1e4
    read = read_model(save(model, tmp_path), GPU)
    pairs = [(TEXTS[0],), (TEXTS[1], TEXTS[2]), (TEXTS[3],)]
    request = request_of(read.encoder.tokens(pairs))
    got, half, exact = (
        as_served(read, precision, BACKEND, None).runner(request)
        for precision in (None, "fp16", "fp32")
    )
    broken = ~numpy.isfinite(half).all(1)
    assert 0 < broken.sum() < len(broken)
    assert numpy.array_equal(got[~broken], half[~broken])
    numpy.testing.assert_allclose(got[broken], exact[broken], atol=1e-4)


@pytest.mark.parametrize("kind", ["threshold", "multi-label", "windows"])
def test_no_text_crosses_a_stored_threshold(tmp_path, kind):
    model, texts, correction = tiny_classifier(), TEXTS[:40], 2.0
    if kind == "windows":
        flag = Flag("LABEL_1", 16, (correction,))
        model.config.update({"imkern_flag": flag.record(), "thresholds": {"LABEL_1": 0.5}})
        texts = [" ".join(TEXTS[start : start + 4]) for start in range(40)]
    elif kind == "multi-label":
        model.config.problem_type = "multi_label_classification"

    def leads(*precision):
        logits = imkern.load(save(model, tmp_path), *precision, backend=BACKEND).logits(texts)
        return logits[:, 1] - (kind != "multi-label") * logits[:, 0]

    def labels(*precision):
        answers = imkern.load(save(model, tmp_path), *precision, backend=BACKEND).predict(texts)
        return [answer["label"] for answer in answers]

    half, exact = leads("fp16"), leads("fp32")
    moved = abs(half - exact).argmax()
    model.config.thresholds = {"LABEL_1": float(sigmoid(float(half[moved] + exact[moved]) / 2))}
    assert labels() == labels("fp32") != labels("fp16")
    assert (leads() == half).any()  # which a text far from the threshold keeps


def test_every_command_takes_the_same_16_bits(tmp_path, capsys, monkeypatch):
    folder, texts = save(tiny_classifier(), tmp_path / "model"), TEXTS[:9]
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text, "label": 0} for text in texts])
    half, exact = (
        imkern.load(folder, own, backend=BACKEND).logits(texts) for own in (None, "fp32")
    )
    assert not numpy.allclose(half, exact, atol=1e-5)
    seen, values = [], TextModel.values
    monkeypatch.setattr(TextModel, "values", lambda *given: seen.append(values(*given)) or seen[-1])
    for words in ["predict"], ["predict", "--precision", "fp16"], ["eval", "--attack", 0]:
        seen.clear()
        assert command(capsys, *words, folder, rows, "--backend", BACKEND)[0] == 0
        assert seen
        for logits in numpy.concatenate(seen):
            assert abs(half - logits).max(1).min() < 1e-6


def test_the_cpu_back_end_refuses_fp16(tmp_path):
    with pytest.raises(imkern.ImkernError, match="'fp16' needs a GPU"):
        imkern.load(save(tiny_classifier(), tmp_path), "fp16", "cpu")


def test_a_model_that_fails_in_16_bits_stays_in_fp32_with_a_warning(tmp_path):
    folder = with_cancelling_biases(1e5, tmp_path)
    with pytest.warns(RuntimeWarning, match=r"nan% in fp16 and .*% in bf16.*runs in fp32"):
        logits = imkern.load(folder, backend=BACKEND).logits(TEXTS[:3])
    assert numpy.array_equal(logits, imkern.load(folder, "fp32", backend=BACKEND).logits(TEXTS[:3]))


@pytest.mark.parametrize(
    ("precision", "expected"), [(None, "fp32"), ("fp16", "fp16"), ("bf16", "bf16")]
)
def test_a_repaired_model_keeps_the_precision_of_its_certificate(tmp_path, precision, expected):
    rows, folder = [{"text": text, "label": 1} for text in TEXTS[:2]], tmp_path / "fixed"
    model = tiny_classifier().to(GPU)
    imkern.repair(model, tiny_tokenizer(), rows, precision=precision, backend=BACKEND).save(folder)

    def logits(*precision, **options):
        return imkern.load(folder, *precision, backend=BACKEND, **options).logits(TEXTS[:5])

    assert numpy.array_equal(logits(), logits(expected))
    assert numpy.array_equal(logits(verify=False), logits("fp32", verify=False))


def test_a_second_thread_sends_its_batch_while_the_first_waits(tmp_path, monkeypatch):
    folder, both = save(tiny_classifier(), tmp_path), threading.Barrier(2, timeout=30)
    model = as_served(read_model(folder, GPU), "fp32", BACKEND, None)
    texts, make = [(text,) for text in TEXTS], torch.cuda.Event
    expected = model.text_logits(texts)

    def slow_event():  # no batch ends before the other has been sent
        wait = (event := make()).synchronize
        event.synchronize = lambda: (both.wait(), wait())
        return event

    monkeypatch.setattr(torch.cuda, "Event", slow_event)
    with ThreadPoolExecutor(model.runner.callers) as pool:
        got = [*pool.map(model.text_logits, (texts[:100], texts[100:]))]
    numpy.testing.assert_allclose(numpy.concatenate(got), expected, atol=1e-5)
    model.runner.warm_up(20)
    assert {16, 32} < {bucket.tokens for bucket in model.runner.engine.graphs.replays}


def test_tritons_max_pooling_shows_an_overflow_in_any_token():
    pytest.importorskip("triton")
    (rows := torch.ones(40, 8, device=GPU))[3, 1] = torch.nan
    sequences = Sequences(torch.tensor([0, 38, 40], device=GPU), 40, 38)
    pooled = backends.module("triton").pool(rows, sequences, None, ("max",))
    assert pooled.isnan().nonzero().tolist() == [[0, 1]]


def test_a_card_with_bf16_trains_in_it_if_the_model_is_wide(monkeypatch):
    wide, narrow = (tiny_model(hidden=hidden, layers=1) for hidden in (256, 32))
    for offered, expected in (("fp16", "bf16"), True), (("fp16",), False):
        monkeypatch.setattr(sixteen_bits, "candidates", lambda device, own=offered: own)
        assert is_faster_in_bf16(wide, "triton") == expected
        assert not is_faster_in_bf16(narrow, "triton")
