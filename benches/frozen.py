"""A frozen classifier, stock and with the recipe, beside the stock model in other runtimes.

python -m benches.frozen DATA --precision fp32 > frozen-fp32.json
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import imkern
from benches import runtimes
from benches.machine import show
from benches.rivals import by_length
from imkern.runtime.compiled.processor import best
from imkern.runtime.data.rows import first_texts
from imkern.runtime.engine import PRECISIONS
from imkern.tools.bench.cases import Workload, make_case
from imkern.tools.bench.contenders import with_connections
from imkern.tools.bench.meters import summary, timed

CPU = torch.device("cpu")
SHAPES = ("1x16", "1x128", "8x128", "1x512", "32xsst2", "8xrte")
AGREEMENT = {"fp32": 1e-4, "bf16": 0.05}  # relative. int8's differences are recorded, not judged.


def batch_of(shape, tokenizer, data):
    size, kind = shape.split("x")
    texts = first_texts(data / ("sst2" if kind.isdigit() else kind) / "dev.tsv", None, 256)
    workload = Workload(False, int(size), int(kind) if kind.isdigit() else None)
    batch = make_case(workload, tokenizer, texts, 512, CPU).batch
    return {name: batch[name] for name in runtimes.INPUTS}


def ours(model, precision):
    def frozen(one):
        fast = imkern.optimize(one, frozen=True, precision=precision)
        return lambda batch: fast(**batch)[0]

    recipe = with_connections(model, imkern.IMConfig.recipe())
    return {"imkern": frozen(model), "imkern, recipe": frozen(recipe)}


def race(runs, batch, rounds, seconds):
    """Each takes a turn in each round. A short one is first called once more, as if in use."""
    order, samples, spent = list(runs), {name: [] for name in runs}, 0
    while len(samples[order[0]]) < rounds or spent < seconds:
        for name in order:
            if batch["input_ids"].numel() <= 16:
                runs[name](batch)
            samples[name].append(timed(partial(runs[name], batch), CPU)[1])
            spent += samples[name][-1]
        order = order[1:] + order[:1]
    return {name: summary(times) for name, times in samples.items()}


@torch.no_grad()
def main(argv=None):
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("data", type=Path, help="with sst2/dev.tsv and rte/dev.tsv")
    add("--model", default="google-bert/bert-base-uncased")
    add("--precision", choices=PRECISIONS, default="fp32")
    add("--shapes", nargs="+", default=SHAPES)
    add("--runtimes", nargs="*", default=list(runtimes.RUNTIMES))
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=20)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    head = {"num_labels": 32, "ignore_mismatched_sizes": True}
    model = AutoModelForSequenceClassification.from_pretrained(args.model, **head).eval()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batches = {shape: batch_of(shape, tokenizer, args.data) for shape in args.shapes}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        rivals = runtimes.installed(
            model, args.precision, Path(folder), list(batches.values()), args.runtimes
        )
    rivals["eager fp32"] = lambda batch: model(**batch).logits
    own, cases = ours(model, args.precision), []
    for shape, batch in batches.items():
        print(shape, file=sys.stderr)
        ragged = not batch["attention_mask"].all()
        runs = own | {name: by_length(run) if ragged else run for name, run in rivals.items()}
        answers = {name: run(batch) for name, run in runs.items()}
        del answers["imkern, recipe"]  # another function, which `imkern bench` checks
        truth = answers.pop("eager fp32")
        apart = {name: float((y - truth).norm() / truth.norm()) for name, y in answers.items()}
        if not max(apart.values()) < AGREEMENT.get(args.precision, float("inf")):
            raise SystemExit(f"{shape}: the answers differ from eager's: {apart}")
        times = race(runs, batch, args.rounds, args.seconds)
        tokens = int(batch["attention_mask"].sum())
        cases.append({"name": shape, "tokens": tokens, "difference": apart, "contenders": times})
    model_name = Path(args.model).name
    show(model=model_name, precision=args.precision, instructions=best(args.precision), cases=cases)


if __name__ == "__main__":
    main()
