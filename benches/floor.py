"""Polyak's steps on BERT-base's layers, beside their floor and eager autograd.

python -m benches.floor DATA > floor.json
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer, BertConfig, BertModel

import imkern
from benches.frozen import CPU, batch_of
from benches.machine import show
from imkern.tools.bench.cases import Case, Workload
from imkern.tools.bench.contenders import BenchOptions, Contender, with_connections
from imkern.tools.bench.meters import summary, timed
from imkern.tools.bench.run import floor_of

CONFIG = imkern.IMConfig(solver="polyak")
WORDS = 2048  # few, so that the embeddings' gradient takes no part in the time
SHAPES = "1x16", "8x128", "32xsst2"
WORK = {  # whether it trains, and whether in bf16
    "Frozen": (False, False),
    "Live weights": (False, False),
    "Training step": (True, False),
    "Training step in bf16": (True, True),
}


def turns(measures, rounds):
    samples = [{name: measure() for name, measure in measures.items()} for _ in range(rounds + 1)]
    return {name: summary([one[name] for one in samples[1:]]) for name in measures}


def seconds(contender, batch, training, bf16):
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        return timed(partial(contender, batch, training), CPU)[1]


def main(argv=None):
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("data", type=Path, help="with sst2/dev.tsv")
    add("--layers", type=int, default=1)
    add("--rounds", type=int, default=3, help="and three times as many of a single text")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    config = BertConfig(vocab_size=WORDS, num_hidden_layers=args.layers)
    model = BertModel(config, add_pooling_layer=False).eval()
    fused, cases = with_connections(model, CONFIG), []
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    for work, (training, bf16) in WORK.items():
        ours = Contender(fused, served=imkern.optimize(fused, frozen=work == "Frozen"))
        for shape in SHAPES:
            batch = batch_of(shape, tokenizer, args.data)
            batch["input_ids"] %= WORDS
            measures = {
                name: partial(seconds, one, batch, training, bf16)
                for name, one in {"imkern": ours, "eager": Contender(model, CONFIG)}.items()
            }
            case = Case(Workload(training, size := len(batch["input_ids"]), None), batch)
            if not bf16:
                floor = floor_of(model, case, BenchOptions(CONFIG, "auto", None, 0, 0))
                measures["floor"] = floor.measure
            times = turns(measures, args.rounds * (3 if size == 1 else 1))
            cases.append({"name": shape, "work": work, "contenders": times})
    show(layers=args.layers, cases=cases)


if __name__ == "__main__":
    main()
