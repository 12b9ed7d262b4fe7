"""One layer of BERT-base and all twelve, beside the rivals and the floor. Weights are random.

pytest benches/test_models.py --data DATA --benchmark-json=models.json
"""

from dataclasses import replace
from functools import cache, partial
from itertools import product

import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertModel

import imkern
from benches.machine import DEVICE, DTYPE, GPU
from benches.rivals import CONFIG, rivals
from imkern.bench.agreement import judge_correction, judge_one_step
from imkern.bench.cases import Case, Workload, make_case
from imkern.bench.contenders import BenchOptions, Contender, with_connections
from imkern.bench.meters import watch_memory
from imkern.bench.run import floor_of
from imkern.data.rows import first_texts

SETTINGS = BenchOptions(CONFIG, "auto", True, 0, 0)
FULL = [f"{size}x{kind}" for size, kind in product((1, 8, 32, 256), (16, 128, 512, "sst2", "rte"))]
QUICK = {
    "test_layer": ["1x16", "1x128", "1x512", "8x16", "8x128", "32x16", "32xsst2", "8xrte"],
    "test_model": ["1x16", "1x128", "8x128", "8xsst2"],
    "test_layer_training": ["1x128", "8x128", "32xsst2"],
}
WORDS = 2048  # few, so that the embeddings' gradient takes no part in one layer's time
# Between rivals. 16 bits hide a wrong step at any such limit, so imkern is judged against fp64.
AGREEMENT = 0.1 if GPU else 1e-4


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("full")
    metafunc.parametrize("shape", FULL if full else QUICK[metafunc.function.__name__])


@cache
def bert(layers):
    torch.manual_seed(0)
    config = BertConfig(vocab_size=WORDS, num_hidden_layers=layers)
    return BertModel(config, add_pooling_layer=False).to(DEVICE, DTYPE).eval()


@pytest.fixture
def batch(shape, request):
    size, kind = shape.split("x")
    if kind.isdigit():
        ids = torch.randint(1, WORDS, (int(size), int(kind)), device=DEVICE)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    texts = first_texts(str(request.getfixturevalue("data") / kind / "dev.tsv"), None, int(size))
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    found = make_case(Workload(False, int(size), None), tokenizer, texts, 512, DEVICE).batch
    return {"input_ids": found["input_ids"] % WORDS, "attention_mask": found["attention_mask"]}


def case(batch, training):
    return Case(Workload(training, len(batch["input_ids"]), None), batch)


def floor(model, batch, training):
    return floor_of(model, case(batch, training), SETTINGS)


@torch.no_grad()
def infer(model, batch, race, info, rounds):
    (size, length), real = batch["input_ids"].shape, batch["attention_mask"].bool()
    errors = {}

    def optimized(config, backend="auto"):
        settings = replace(SETTINGS, config=config, backend=backend)
        errors[f"{config.solver}, {backend}"] = judge_correction(
            model, settings, case(batch, False)
        )
        fused = with_connections(model, config, backend)
        fast = imkern.optimize(fused, frozen=True, max_batch=size, max_length=length)
        return lambda: fast(**batch)[0]

    ours, others = optimized(CONFIG), rivals(model, ragged=not real.all())
    calls = {name: partial(run, batch) for name, run in others.items()}
    calls |= {"imkern, cuda": optimized(CONFIG, "cuda")} if GPU else {}
    truth = ours()[real].float()
    apart = {n: float((call()[real] - truth).norm() / truth.norm()) for n, call in calls.items()}
    assert max(apart.values()) < AGREEMENT, apart
    (anderson := optimized(imkern.IMConfig(solver="anderson")))()
    info.update(tokens=int(real.sum()), padded=real.numel(), difference=apart)
    info.update(correction_error=errors)
    race(ours, calls | {"imkern, anderson": anderson}, rounds, floor(model, batch, False))


def test_layer(batch, race, benchmark):
    infer(bert(1), batch, race, benchmark.extra_info, 200 if GPU else 7)


def test_model(batch, race, benchmark):
    rounds = 100 if GPU else 7 if batch["input_ids"].numel() <= 128 else 3
    infer(bert(12), batch, race, benchmark.extra_info, rounds)


def test_layer_training(batch, race, benchmark):
    model, peaks, grads = bert(1), {}, {}
    keeping = with_connections(model, CONFIG, recompute=False)
    calls = {
        "imkern": partial(Contender(with_connections(model, CONFIG)), batch, True),
        "imkern, keeping": partial(Contender(keeping), batch, True),
        "eager": partial(Contender(model, CONFIG), batch, True),
    }
    for name, call in calls.items():
        peak = watch_memory(DEVICE)
        found = call()["gradients"]
        peaks[name], grads[name] = peak(), torch.cat([grad.flatten() for grad in found]).float()
    apart = float((grads["imkern"] - grads["eager"]).norm() / grads["eager"].norm())
    assert apart < AGREEMENT
    judge_one_step(model, SETTINGS, case(batch, True))
    benchmark.extra_info.update(tokens=int(batch["attention_mask"].sum()), peak_bytes=peaks)
    race(calls.pop("imkern"), calls, 20 if GPU else 3, floor(model, batch, True))
