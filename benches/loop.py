"""Polyak's unrolled loop on one layer of BERT-base, beside eager autograd and torch.compile.

python -m benches.loop DATA CACHE --prepare
python -m benches.loop DATA CACHE --out benches/results/MACHINE
"""

import argparse
import os
import time
from functools import partial
from math import prod

import torch
from transformers import AutoTokenizer, BertConfig, BertModel

import imkern
from benches import race
from benches.frozen import MODELS, batch_of
from benches.rivals import CONFIG, functional
from benches.runtimes import DTYPES
from imkern.on_torch.autograd.first_use import relative_error
from imkern.on_transformers.copies import shared_copy
from imkern.runtime import backends
from imkern.runtime.engine import PRECISIONS
from imkern.tools.bench.contenders import Contender, with_connections
from imkern.tools.bench.floor import Floor, count_passes, product_weights

WORDS = 2048  # few, so that the embeddings' gradient takes no part in the time
SHAPES = "1x16", "8x128"
COMPILED = "8x128"  # each shape is compiled anew, which takes minutes
EXACT, FLOOR = "eager autograd, fp32", "imkern, fp32, products alone"


class Compiled(torch.nn.Module):
    """The first pass and a step, each one graph. It takes no mask, which would slow attention."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.run = functional(model, wrap=partial(torch.compile, dynamic=False, fullgraph=True))

    def forward(self, input_ids, attention_mask):
        return (self.run({"input_ids": input_ids}),)


def frozen(model):
    fused = with_connections(model, CONFIG)
    found = {
        f"imkern, {precision}": Contender(None, served=imkern.optimize(fused, precision=precision))
        for precision in PRECISIONS
    }
    for precision, dtype in DTYPES.items():
        cast = shared_copy(model).to(dtype)
        found[f"eager autograd, {precision}"] = Contender(cast, CONFIG)
        found[f"torch.compile, {precision}"] = Contender(Compiled(cast))
    return {name: partial(contender, training=False) for name, contender in found.items()}


def training(model):
    def step(contender, bf16, batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return contender(batch, training=True)

    found = {
        "imkern": Contender(with_connections(model, CONFIG)),
        "eager autograd": Contender(model, CONFIG),
        "torch.compile": Contender(Compiled(shared_copy(model).requires_grad_().train())),
    }
    return {
        f"{runtime}, {precision}": partial(step, contender, precision == "bf16")
        for runtime, contender in found.items()
        for precision in DTYPES
    }


def products_alone(model, tokens):
    """Those of a training step in fp32, on weights that are already packed."""
    passes = count_passes(CONFIG, 1, training=True, recompute=False)
    return Floor(backends.load("cpu", race.CPU), product_weights(model), tokens, passes).run


def errors_of(calls):
    """Of the gradients if there are any, or else of the outputs. The calls also warm each up."""
    results = {name: call() for name, call in calls.items()}
    flat = {
        name: torch.cat([part.flatten() for part in found.get("gradients", found["outputs"])])
        for name, found in results.items()
    }
    return {name: relative_error(values, flat[EXACT]) for name, values in flat.items()}


def main(argv=None):
    race.add_options(parser := argparse.ArgumentParser(description=__doc__), seconds=120)
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.seconds
    race.keep_freed_memory()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.cache.resolve() / "loop")
    torch._inductor.config.freezing = True  # which applies only where no gradient is taken
    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(vocab_size=WORDS, num_hidden_layers=1, **no_dropout)
    model = BertModel(config, add_pooling_layer=False).eval()
    tokenizer, cases = AutoTokenizer.from_pretrained(MODELS["BERT-base"][0]), {}
    for work, runs in {"Frozen": frozen(model), "Training step": training(model)}.items():
        for shape in SHAPES:
            batch = batch_of(shape, tokenizer, args.data)
            batch["input_ids"] %= WORDS
            cases[f"{work}, {shape}"] = {
                name: partial(run, batch)
                for name, run in runs.items()
                if shape == COMPILED or race.runtime_of(name) != "torch.compile"
            }
    errors = {case: errors_of(calls) for case, calls in cases.items()}
    if not args.prepare:
        for shape in SHAPES:
            tokens = prod(map(int, shape.split("x")))
            cases[f"Training step, {shape}"][FLOOR] = products_alone(model, tokens)
        race.report("loop", args.out, errors=errors, **race.race(cases, args.runs, deadline))


if __name__ == "__main__":
    main()
