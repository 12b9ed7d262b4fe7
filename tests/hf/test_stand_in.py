"""What `optimize` returns stands in for the model, and every verb takes the models' holders."""

import copy
import logging
import pickle
import tempfile

import datasets
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import imkern
from imkern import IMConfig
from imkern.on_transformers.stand_in import Optimized
from tests.hf.test_fuse import files, fused_layers
from tests.support import batch_of, clone, save, tiny_classifier, tiny_model, tiny_tokenizer

TEXTS = ["the film .", "a"]
FILES = "config.json", "model.safetensors"
EACH_WAY = pytest.mark.parametrize("options", [{}, {"frozen": True}], ids=["live", "frozen"])


@EACH_WAY
def test_trainer_predicts_evaluates_and_saves(options, tmp_path):
    model, tokenizer = tiny_classifier(), tiny_tokenizer()
    rows = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1], **tokenizer(TEXTS)})
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    stock, fast = (
        transformers.Trainer(own, arguments, processing_class=tokenizer)
        for own in (model, imkern.optimize(model, **options))
    )
    expected, got = stock.predict(rows), fast.predict(rows)
    torch.testing.assert_close(got.predictions, expected.predictions)
    assert got.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    stock.save_model(tmp_path / "stock")
    fast.save_model(tmp_path / "fast")
    assert files(tmp_path / "fast", *FILES) == files(tmp_path / "stock", *FILES)


@EACH_WAY
def test_a_pipeline_is_built_on_it_without_complaint(options, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model, parts = tiny_classifier(), {"tokenizer": tiny_tokenizer(), "device": "cpu"}
    stock, fast = (
        transformers.pipeline("text-classification", own, **parts)
        for own in (model, imkern.optimize(model, **options))
    )
    assert fast(TEXTS)[0]["score"] == pytest.approx(stock(TEXTS)[0]["score"], rel=1e-5)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("options", [{}, {"precision": "int8"}], ids=["live", "int8"])
def test_a_copy_gives_the_same_bits(duplicate, options):
    model, batch = imkern.apply(tiny_classifier()), batch_of(5, 2)
    fast = imkern.optimize(model, **options)
    twin, expected = duplicate(fast), fast(**batch).logits
    model.bert.encoder.layer[0].output.dense.weight.data.mul_(2)
    assert isinstance(twin, Optimized)
    assert torch.equal(twin(**batch).logits, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: imkern.apply(tiny_classifier("modernbert")),
        lambda: tiny_model("albert", "AutoModelForMaskedLM", torch.bfloat16),
        lambda: tiny_model("deberta-v2", dtype=torch.float32),
    ],
)
@pytest.mark.parametrize("can_write", [True, False])
def test_a_snapshot_saves_the_model_as_it_was(make, can_write, tmp_path, monkeypatch):
    (model := make()).save_pretrained(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / ("" if can_write else "missing")))
        fast = imkern.optimize(model, precision="int8")
    for weight in model.parameters():
        weight.data.zero_()
    fast.save_pretrained(tmp_path / "fast")
    assert files(tmp_path / "fast", *FILES) == files(tmp_path / "model", *FILES)


def test_live_weights_are_loaded_by_the_models_own_names():
    fast, other, batch = imkern.optimize(tiny_classifier()), tiny_classifier(), batch_of(5, 2)
    fast.load_state_dict(other.state_dict())
    torch.testing.assert_close(fast(**batch).logits, other(**batch).logits)


def test_what_a_stand_in_cannot_do_is_refused():
    model, batch = tiny_classifier(), batch_of(5, 2)
    fast = imkern.optimize(model, frozen=True)
    with pytest.raises(ValueError, match="weights cannot change"):
        fast.load_state_dict(tiny_classifier().state_dict())
    with pytest.raises(ValueError, match="runs only as a whole"):
        fast.bert(**batch)
    for verb in imkern.fuse, imkern.apply, imkern.remove:
        with pytest.raises(ValueError, match="only for serving"):
            verb(fast)
    with pytest.raises(ValueError, match="training mode"):
        fast.train()(**batch)
    torch.testing.assert_close(imkern.optimize(fast.eval())(**batch).logits, model(**batch).logits)


def embedder(folder):
    return SentenceTransformer(str(folder), device="cpu")


def reranker(folder):
    return CrossEncoder(str(folder), device="cpu")


def pipeline(folder):
    return transformers.pipeline("text-classification", str(folder), device="cpu")


ANSWERS = {
    embedder: lambda holder: torch.tensor(holder.encode(TEXTS)),
    reranker: lambda holder: torch.tensor(holder.predict([TEXTS, TEXTS[:1] * 2])),
    pipeline: lambda holder: torch.tensor([own["score"] for own in holder(TEXTS, batch_size=2)]),
}


@pytest.mark.parametrize("load", ANSWERS)
def test_every_verb_takes_a_holder(load, tmp_path):
    model, answers, config = tiny_classifier(labels=1), ANSWERS[load], IMConfig.equation9(steps=1)
    connected = answers(load(save(imkern.apply(clone(model), config), tmp_path / "connected")))
    stock = answers(holder := load(save(model, tmp_path / "stock")))
    module = holder.model if load is pipeline else holder
    assert imkern.fuse(holder) is holder
    assert len(fused_layers(module)) == 2
    torch.testing.assert_close(answers(holder), stock)
    torch.testing.assert_close(answers(imkern.apply(holder, config)), connected)
    for options in {}, {"frozen": True}:
        fast = pickle.loads(pickle.dumps(imkern.optimize(holder, **options)))
        assert type(fast) is type(holder)
        inside = (fast.model if load is pipeline else fast).modules()
        assert any(isinstance(part, Optimized) for part in inside)
        torch.testing.assert_close(answers(fast), connected)
        fast.save_pretrained(str(folder := tmp_path / f"saved{len(options)}"))
        torch.testing.assert_close(answers(load(folder)), connected)
    assert not any(isinstance(part, Optimized) for part in module.modules())
    assert torch.equal(answers(imkern.remove(holder)), stock)
    assert not fused_layers(module)


@pytest.mark.parametrize("verb", ["fuse", "apply", "optimize"])
def test_a_holder_that_scores_masked_tokens_or_has_no_model_is_refused(verb, tmp_path):
    holder = embedder(save(tiny_model(dtype=torch.float32), tmp_path))
    holder[0].query_expansion = {"strategy": "fixed", "length": 8}
    with pytest.raises(ValueError, match="scores masked tokens"):
        getattr(imkern, verb)(holder)
    with pytest.raises(ValueError, match="holds no transformers model"):
        getattr(imkern, verb)(SentenceTransformer(modules=[holder[1]], device="cpu"))
