"""BERT-base with random weights, so it needs no network.

python -m benches.serving threads
python -m benches.serving grid 1x128 32x128
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from transformers import BertConfig, BertModel

import imkern
from benches.machine import DEVICE, DTYPE, GPU, show
from imkern.tools.bench.cases import Case, Workload
from imkern.tools.bench.contenders import BenchOptions, with_connections
from imkern.tools.bench.meters import summary, timed
from imkern.tools.bench.run import run_cases

CONFIG = imkern.IMConfig(solver="polyak")


def random_batch(size, length):
    ids = torch.randint(1000, 2000, (size, length), device=DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def threads(model, args):
    """Mixed lengths from four threads. Nothing should compile once `optimize` has returned."""
    import triton

    fast, compilations = (
        imkern.optimize(with_connections(model, CONFIG), frozen=True, max_batch=8, max_length=128),
        [],
    )
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: compilations.append(1)
    draw = random.Random(0).randint
    batches = [random_batch(draw(1, 8), draw(4, 128)) for _ in range(4 * args.rounds)]
    for batch in batches:  # `timed` waits for the whole device, which would break a capture
        fast(**batch)
    with ThreadPoolExecutor(4) as pool:
        seconds = list(pool.map(lambda batch: timed(partial(fast, **batch), DEVICE)[1], batches))
    tokens = sum(batch["input_ids"].numel() for batch in batches) // len(batches)
    yield summary(seconds, tokens) | {"compilations": len(compilations)}


def grid(model, args):
    """What `imkern bench` measures."""
    cases = [
        Case(Workload(training, *shape), random_batch(*shape))
        for training in (False, True)
        for shape in args.shapes
    ]
    yield run_cases(model, cases, BenchOptions(CONFIG, "auto", True, args.rounds, 0))


def main():
    parts = {part.__name__: part for part in (threads, grid)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("shapes", nargs="*", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--rounds", type=int, default=200 if GPU else 5)
    parser.add_argument("--layers", type=int, default=12)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = BertModel(BertConfig(num_hidden_layers=args.layers)).to(DEVICE, DTYPE).eval()
    show(layers=args.layers, results=list(parts[args.part](model, args)))


if __name__ == "__main__":
    main()
