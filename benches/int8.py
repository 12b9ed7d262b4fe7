"""`optimize(int8=True)` beside fp32: its speed, and how many predictions it changes.

python -m benches.int8 MODEL DATA
"""

import argparse
from functools import partial

import torch

import imkern
from benches.machine import show
from imkern.data.rows import first_texts
from imkern.models.classifier import Classifier
from imkern.models.loading import load_classifier
from imkern.models.saving import is_im_model
from imkern.tasks.bench.meters import timed

CPU = torch.device("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an IM classifier, or a stock one to run with --steps")
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=0)
    args = parser.parse_args()
    model, tokenizer = load_classifier(args.model, CPU)
    if not is_im_model(args.model):
        imkern.apply(model, imkern.IMConfig(steps=args.steps))
    classifier = Classifier(model, tokenizer)
    tokens = classifier.encode(first_texts(args.data, None, args.rows))[0]
    ways = {"fp32": imkern.optimize(model), "int8": imkern.optimize(model, int8=True)}
    for fast in ways.values():
        fast(**classifier.collate(tokens[:1]))
    seconds, changed = dict.fromkeys(ways, 0.0), 0
    for batch in classifier.batches(tokens):
        inputs, guesses = classifier.collate([tokens[i] for i in batch]), []
        for name, fast in ways.items():
            output, took = timed(partial(fast, **inputs), CPU)
            seconds[name] += took
            guesses.append(output.logits.argmax(1))
        changed += int((guesses[0] != guesses[1]).sum())
    show(config=model.config.imkern, rows=len(tokens), changed=changed, seconds=seconds)


if __name__ == "__main__":
    main()
