"""Outputs and every gradient on real weights and real sentences.

The judge is our `reference`. To use an outside definition and SST-2 instead, set IMKERN_ORACLE
to a folder with oracle.py and data/sst2/dev.tsv.
"""

import importlib.util
import os
from dataclasses import asdict, replace
from functools import cache, lru_cache
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import imkern
from imkern import IMConfig
from imkern.on_torch.reference.warp import gap_jacobian
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.loading import load_classifier
from imkern.runtime.data.rows import built_in_rows, first_texts
from imkern.runtime.folders.families import encoder_layers
from imkern.runtime.predict.decisions import Decision
from imkern.tools.warp.certify.verify import verify
from imkern.tools.warp.problem import edit_of
from imkern.tools.warp.structure import trace
from tests.judging import BACKENDS, CPU, MODEL, SLOW, assert_as_accurate, assert_exact, error
from tests.support import clone, outputs_and_gradients, reference

pytestmark = pytest.mark.pretrained
OUTSIDE = os.environ.get("IMKERN_ORACLE")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REPAIRED = ["pre_classifier", "distilbert.transformer.layer.4.ffn.lin1"]
SETTINGS = {
    "capped": IMConfig(solver="polyak"),
    # Over all layers, a change in the input's last bit moves eager's own fp32 error twentyfold.
    "polyak": IMConfig(solver="polyak", lr=0.1, layers=[1]),
    "gradient": IMConfig(solver="gradient", lr=0.005),
    "anderson": IMConfig(solver="anderson"),
    "first_order": IMConfig(solver="polyak", backward="first_order"),
    "equation9": IMConfig.equation9(),
    "explicit": IMConfig.explicit(),
    # The paper's setting is chaotic: over many steps or layers, it amplifies any rounding.
    "paper": IMConfig.paper(steps=1, layers=[1]),
}


@cache
def outside_oracle():
    spec = importlib.util.spec_from_file_location("oracle", Path(OUTSIDE, "oracle.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def judge(model, batch, config):
    if not OUTSIDE or config.solver == "anderson":  # which the outside definition lacks
        return reference(model, batch, config)
    settings = {name: value for name, value in asdict(config).items() if name != "tol"}
    mask = batch["attention_mask"].to(model.device)
    with outside_oracle().im_layers(model, mask, **settings), sdpa_kernel(SDPBackend.MATH):
        return outputs_and_gradients(model, batch)


@cache
def load(name, sentences, layers=None):
    """The model, or its lowest layers, and short sentences with left padding and a hole.

    With no `sentences`, a long text and a shorter one.
    """
    rows = first_texts(Path(OUTSIDE, "data/sst2/dev.tsv") if OUTSIDE else built_in_rows(), None, 99)
    texts = [text for (text,) in rows if len(text) < 50][:sentences]
    texts = texts or [" ".join(text for (text,) in rows[:count]) for count in (32, 1)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    batch = dict(
        tokenizer(texts, padding=True, truncation=True, max_length=150, return_tensors="pt")
    )
    batch["attention_mask"][0, -3] = 0
    model = transformers.AutoModel.from_pretrained(
        name, attn_implementation="sdpa" if name == MODERNBERT else "eager", use_safetensors=True
    )  # ModernBERT's eager softmax is always in fp32
    # Most of the memory is words that the batch lacks. The first few keep their special numbers.
    used, ids = torch.cat([torch.arange(3), batch["input_ids"].flatten()]).unique(
        return_inverse=True
    )
    batch["input_ids"] = ids[3:].view_as(batch["input_ids"])
    model.set_input_embeddings(
        torch.nn.Embedding.from_pretrained(model.get_input_embeddings().weight[used])
    )
    if layers:
        del encoder_layers(model)[layers:]
    return model, batch


@lru_cache(2)
def judged(case, config, dtype, device):
    model, batch = load(*case)
    return judge(clone(model, device, dtype), batch, config)


def check(case, config, backend, dtypes):
    """`case` holds the arguments of `load`."""
    (model, batch), truth = load(*case), judged(case, config, torch.float64, "cpu")
    for dtype in dtypes:
        eager = truth if dtype == torch.float64 else judged(case, config, dtype, backend.device)
        fused = imkern.apply(clone(model, backend.device, dtype), config, backend.name)
        assert_as_accurate(outputs_and_gradients(fused, batch), eager, truth, MODEL)


def check_descents(name, sentences, layers, config, backend):
    """In fp32, through several layers' descents, a change in the input's last bit moves eager's
    own error tenfold. So there one layer has the connection."""
    check((name, sentences, layers), config, backend, [torch.float64])
    check((name, sentences, 2), replace(config, layers=[1]), backend, [torch.float32])


@pytest.mark.parametrize(
    "backend", BACKENDS, ids=lambda backend: backend.name
)  # they share a truth
@pytest.mark.parametrize("config", SETTINGS.values(), ids=SETTINGS)
def test_each_setting(backend, config):
    if backend.interpreted and not SLOW:
        if config != IMConfig(solver="polyak"):
            pytest.skip("minutes in the interpreter: set IMKERN_SLOW=1")
        config = replace(config, steps=1)
    if backend.interpreted:
        check((MINILM, 2, 2), replace(config, layers=[1]), backend, [torch.float32])
    else:
        check_descents(MINILM, 3, None, config, backend)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize(
    ("config", "layers"),
    [(IMConfig.paper(), 1), (IMConfig(solver="polyak", lr=0.1), None)],
    ids=["paper", "polyak"],
)
def test_all_of_an_ill_conditioned_setting_in_fp64(backend, config, layers):
    if backend.interpreted and not SLOW:
        pytest.skip("minutes in the interpreter: set IMKERN_SLOW=1")
    check((MINILM, 3 if layers is None else 2, layers), config, backend, [torch.float64])


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        SST2,
        MODERNBERT,
    ],
)
def test_each_family(name):
    check_descents(name, 2, 2, IMConfig(solver="polyak"), CPU)


@pytest.mark.parametrize(
    ("name", "layers", "config"),
    [
        (MINILM, None, IMConfig.recipe()),
        (MINILM, 1, IMConfig(solver="polyak", steps=1)),  # more would amplify rounding
        (MODERNBERT, 2, IMConfig(layers=[1], solver="anderson", steps=2)),
    ],
    ids=["recipe", "polyak", "modernbert"],
)
def test_long_texts(name, layers, config):
    """Longer than a block of queries, and than ModernBERT's window."""
    assert load(name, 0, layers)[1]["attention_mask"][0].sum() == 149
    check((name, 0, layers), config, CPU, [torch.float64, torch.float32])


@pytest.mark.parametrize("layer", REPAIRED)
def test_jacobian_products(layer):
    model, tokenizer = load_classifier(SST2, torch.device("cpu"))
    classifier = LiveClassifier(model.double(), tokenizer)
    weight, labels = model.get_submodule(layer).weight, torch.tensor([0, 1, 1])
    tokens = classifier.encoder.tokens(first_texts(built_in_rows(), None, 3))
    if OUTSIDE:
        with classifier.padded(tokens) as batch:
            truth = outside_oracle().gap_jacobian(model, batch, labels, weight)
    else:
        logits = [classifier.forward([row])[0] for row in tokens]
        truth = torch.stack(list(map(gap_jacobian, logits, labels.tolist(), [weight] * 3)))
    edit = edit_of(classifier, trace(classifier, tokens[0]), layer, "cpu")
    edit.add([Decision((one,)) for one in tokens])
    factors = edit.factors(torch.arange(3), labels, 1 - labels)
    change, alpha, flat = torch.randn_like(weight), torch.randn(3).double(), truth.flatten(1)
    basis = torch.randn(len(weight), 2).double()
    got = factors.dots(change), factors.combine(alpha), factors.gram(), factors.project(basis)
    expected = (
        flat @ change.flatten(),
        (alpha @ flat).view_as(weight),
        flat @ flat.T,
        basis.T @ truth,
    )
    assert_exact(dict(enumerate(got)), dict(enumerate(expected)))


@pytest.mark.parametrize("layer", REPAIRED)
def test_a_repair_holds_after_saving_and_loading(layer, tmp_path):
    model, tokenizer = load_classifier(SST2, torch.device("cpu"))
    wrong = [{"text": "a dull, lifeless film", "label": "positive"}]
    remain = [{"text": text} for (text,) in first_texts(built_in_rows(), None, 8)]
    imkern.repair(model, tokenizer, wrong, remain, layer=layer).save(tmp_path / "fixed")
    assert verify(tmp_path / "fixed")["problems"] == []
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "fixed"))
    assert pipeline(wrong[0]["text"])[0]["label"] == "POSITIVE"


def test_load_on_deberta_v3_and_mpnet():
    from sentence_transformers import SentenceTransformer

    texts = [text for (text,) in first_texts(built_in_rows(), None, 16)]
    texts.append(" ".join(texts))  # which reaches the logarithmic buckets
    name, pairs = "cross-encoder/nli-deberta-v3-xsmall", [*zip(texts, reversed(texts), strict=True)]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        truth = torch.cat(
            [model(**tokenizer([pair], return_tensors="pt")).logits for pair in pairs]
        )
    for precision, most in ("fp32", 1e-5), ("int8", 0.05):
        assert (
            error(torch.from_numpy(imkern.load(name, precision, "cpu").logits(pairs)), truth) < most
        )
    name = "sentence-transformers/all-mpnet-base-v2"
    truth = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    assert error(torch.from_numpy(imkern.load(name, device="cpu").embed(texts)), truth) < 1e-5
