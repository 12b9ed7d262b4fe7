"""`optimize` beside its rivals, on BERT-base with random weights, so it needs no network.

python benches/serving.py latency 1x128 32x128 --rivals apply eager graph compile
python benches/serving.py threads
python benches/serving.py grid 1x128 32x128
"""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from transformers import BertConfig, BertModel

import imkern
from imkern.bench.cases import Case, Workload
from imkern.bench.contenders import Contender, Settings, with_connections
from imkern.bench.meters import hardware, summary, timed
from imkern.bench.run import run_cases
from imkern.kernels.contract import STEEPNESS_FLOOR

GPU = torch.cuda.is_available()
DEVICE, DTYPE = (
    (torch.device("cuda", 0), torch.bfloat16) if GPU else (torch.device("cpu"), torch.float32)
)
CONFIG = imkern.IMConfig()


def functional(layer, x):
    """The default connection by torch.func, on a batch with no padding: a form that compiles."""
    h = layer(x)
    for _ in range(CONFIG.steps):
        y, pull = torch.func.vjp(layer, h)
        r = 2 * h - x - y
        g = 2 * (2 * r - pull(r)[0])
        squares, steepness = (t.square().sum((1, 2), keepdim=True) for t in (r, g))
        h = (
            h
            - (squares / steepness.clamp(min=STEEPNESS_FLOOR)).clamp(max=CONFIG.lr).to(g.dtype) * g
        )
    return h


def by_functional(model, connect, ids):
    h = model.embeddings(ids)
    for layer in model.encoder.layer:
        h = connect(layer, h)
    return h


def as_graph(call):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return lambda: graph.replay() or result


def contender(name, model, batch):
    """A call that returns the last hidden state."""
    ids = batch["input_ids"]
    if name == "eager":
        return lambda: Contender(model, CONFIG)(batch, False)["outputs"][0]
    if name == "graph":
        return as_graph(partial(by_functional, model, functional, ids))
    if name == "compile":
        return partial(by_functional, model, torch.compile(functional, dynamic=False), ids)
    config = imkern.IMConfig(solver="anderson") if name == "anderson" else CONFIG
    fused = with_connections(model, config, "cuda" if name == "cuda" else "auto")
    if name != "apply":
        fused = imkern.optimize(fused, max_batch=ids.shape[0], max_length=ids.shape[1])
    return lambda: fused(**batch)[0]


def random_batch(size, length):
    ids = torch.randint(1000, 2000, (size, length), device=DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@torch.no_grad()
def latency(model, args):
    for size, length in args.shapes:
        batch = random_batch(size, length)
        calls = {name: contender(name, model, batch) for name in ("optimize", *args.rivals)}
        first = {name: call().float() for name, call in calls.items()}
        gaps = {name: float((h - first["optimize"]).norm() / h.norm()) for name, h in first.items()}
        if not all(gap < 0.1 for name, gap in gaps.items() if name != "anderson"):
            raise SystemExit(f"The contenders disagree: {gaps}")
        seconds = {name: [] for name in calls}
        for number in range(args.rounds):
            for name in list(calls)[:: -1 if number % 2 else 1]:
                seconds[name].append(timed(calls[name], DEVICE)[1])
        results = {
            n: summary(s, size * length) | {"difference": gaps[n]} for n, s in seconds.items()
        }
        yield {"batch_size": size, "length": length, "contenders": results}


def threads(model, args):
    """Mixed lengths from four threads. Nothing should compile once `optimize` has returned."""
    import triton

    fast, compilations = (
        imkern.optimize(with_connections(model, CONFIG), max_batch=8, max_length=128),
        [],
    )
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: compilations.append(1)
    draw = random.Random(0).randint
    batches = [random_batch(draw(1, 8), draw(4, 128)) for _ in range(4 * args.rounds)]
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
    yield run_cases(model, cases, Settings(CONFIG, "auto", True, args.rounds, 0))


def main():
    parts = {part.__name__: part for part in (latency, threads, grid)}
    rivals = ("apply", "anderson", "cuda", "eager", "graph", "compile")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("shapes", nargs="*", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--rivals", nargs="+", choices=rivals, default=["apply", "anderson"])
    parser.add_argument("--rounds", type=int, default=200 if GPU else 5)
    parser.add_argument("--layers", type=int, default=12)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = BertModel(BertConfig(num_hidden_layers=args.layers)).to(DEVICE, DTYPE).eval()
    record = {"format": 1, "hardware": hardware(DEVICE), "torch": torch.__version__}
    record |= {"dtype": str(DTYPE), "layers": args.layers}
    print(json.dumps(record | {"results": list(parts[args.part](model, args))}, indent=1))


if __name__ == "__main__":
    main()
