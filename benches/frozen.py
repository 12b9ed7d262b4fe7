"""Frozen encoders in each precision, beside the same models in other runtimes.

python -m benches.frozen DATA CACHE --prepare
python -m benches.frozen DATA CACHE --out benches/results/MACHINE
"""

import argparse
import gc
import time
from functools import partial

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import imkern
from benches import race, runtimes
from benches.race import CPU, bits, precision_of
from benches.rivals import by_length
from imkern.on_torch.autograd.first_use import relative_error
from imkern.runtime.compiled.processor import best
from imkern.runtime.data.rows import first_texts
from imkern.runtime.engine import PRECISIONS
from imkern.tools.bench.cases import Workload, make_case
from imkern.tools.bench.contenders import with_connections

MODELS = {  # and each one's share of the time
    "BERT-base": ("google-bert/bert-base-uncased", 11),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", 2),
    "MPNet": ("sentence-transformers/all-mpnet-base-v2", 7),
    "DeBERTa": ("cross-encoder/nli-deberta-v3-xsmall", 4),
}
SHAPES = "8x128", "1x512", "32xsst2"  # benches.limits times one short text
CALIBRATION = "200xsst2", "90xrte", "8x128", "2x512"  # the 300 texts that NNCF asks for
EXACT = "transformers, fp32"


def batch_of(shape, tokenizer, data, split="dev"):
    size, kind = shape.split("x")
    texts = first_texts(data / ("sst2" if kind.isdigit() else kind) / f"{split}.tsv", None, 256)
    workload = Workload(False, int(size), int(kind) if kind.isdigit() else None)
    batch = make_case(workload, tokenizer, texts, 512, CPU).batch
    return {name: batch[name] for name in runtimes.INPUTS}


def calibration(tokenizer, data):
    """Training texts, one at a time and without padding. The timed ones are from dev."""
    batches = [batch_of(shape, tokenizer, data, "train") for shape in CALIBRATION]
    return [
        {name: values[row : row + 1, :length] for name, values in batch.items()}
        for batch in batches
        for row, length in enumerate(batch["attention_mask"].sum(1))
    ]


def first_output(model):
    return lambda batch: model(**batch)[0]


def frozen(model, precision):
    return first_output(imkern.optimize(model, precision=precision))


def errors_of(runs, batches):
    """Over all the batches' real tokens. These calls also warm each contender up."""

    def states(run):
        return torch.cat([run(batch)[batch["attention_mask"].bool()] for batch in batches])

    exact = states(runs[EXACT])
    return {name: relative_error(states(run), exact) for name, run in runs.items()}


def load_rivals(name, args):
    """The model's prepared settings that are as wide as any of our precisions."""
    return {
        setting: load()
        for setting, load in runtimes.prepared(args.runtimes, args.cache / name).items()
        if bits(precision_of(setting)) in map(bits, args.precisions)
    }


def compare(name, classifier, tokenizer, args, deadline):
    encoder, rivals = classifier.base_model, load_rivals(name, args)
    rivals[EXACT] = first_output(encoder)
    ours = {f"imkern, {precision}": frozen(encoder, precision) for precision in args.precisions}
    batches = {shape: batch_of(shape, tokenizer, args.data) for shape in args.shapes}
    runs = ours | {setting: sorted_if_ragged(run) for setting, run in rivals.items()}
    errors = errors_of(runs, batches.values())
    variants = {"classifier": classifier}
    if name == "BERT-base":
        variants["recipe"] = with_connections(encoder, imkern.IMConfig.recipe())
    for variant, model in variants.items():
        for precision in args.precisions:
            runs[f"imkern, {precision}, {variant}"] = run = frozen(model, precision)
            run(max(batches.values(), key=lambda batch: batch["input_ids"].numel()))
    cases = {
        shape: {setting: partial(run, batch) for setting, run in runs.items()}
        for shape, batch in batches.items()
    }
    recipes = [setting for setting in runs if setting.endswith("recipe")]
    results = race.race(cases, args.runs, deadline, once=recipes)
    instructions = {precision: best(precision) for precision in args.precisions}
    about = {"model": MODELS[name][0], "instructions": instructions, "errors": errors}
    race.report(f"frozen-{name.lower()}", args.out, **about, **results)


def sorted_if_ragged(run):
    return lambda batch: (run if batch["attention_mask"].all() else by_length(run))(batch)


@torch.no_grad()
def main(argv=None, compare=compare, description=__doc__, seconds=510):
    race.add_options(parser := argparse.ArgumentParser(description=description), seconds)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=[*MODELS])
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--runtimes", nargs="*", choices=runtimes.RUNTIMES, default=[*runtimes.RUNTIMES])
    add("--shapes", nargs="+", default=SHAPES)
    args = parser.parse_args(argv)
    race.keep_freed_memory()
    deadline, shares = time.monotonic(), sum(MODELS[name][1] for name in args.models)
    for name in args.models:
        source, share = MODELS[name]
        classifier = AutoModelForSequenceClassification.from_pretrained(source).eval()
        tokenizer = AutoTokenizer.from_pretrained(source)
        if args.prepare:
            rows = calibration(tokenizer, args.data)
            for runtime in args.runtimes:
                runtimes.prepare(runtime, classifier.base_model, args.cache / name, rows)
        else:
            deadline += args.seconds * share / shares
            compare(name, classifier, tokenizer, args, deadline)
            gc.collect()  # BERT-base's contenders hold 13 GB


if __name__ == "__main__":
    main()
