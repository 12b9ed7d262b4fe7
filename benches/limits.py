"""One short text beside its floor and its rivals, and what limits the lead on larger batches.

python -m benches.limits DATA CACHE --prepare
python -m benches.limits DATA CACHE --out benches/results/MACHINE
"""

import math
from collections import Counter
from functools import partial
from unittest.mock import patch

import numpy
import torch

import imkern
from benches import frozen, race
from imkern.on_transformers.calls import read_batch
from imkern.on_transformers.copies import shared_copy
from imkern.runtime.compiled.processor import library
from imkern.runtime.engine import packing, program
from imkern.runtime.engine.operations import Kernel
from imkern.runtime.folders.families import encoder_layers

SHORT, DENSE = "1x16", "8x128"
SEVEN_BITS, EIGHT_BITS = "imkern, int8", "imkern, int8, eight bits"
PROFILES = 3


def reading(plan):
    """Reads as many bytes as the plan's packed weights have, on huge pages as those are."""
    floats = sum(
        getattr(library().packed, plan.operations[uses[0]].instructions).size(*matrix.shape)
        for matrix, uses in plan.products.items()
    )
    return partial(torch.dot, *torch.from_numpy(numpy.ones((2, floats // 2), numpy.float32)))


def with_one_layer_repeated(encoder):
    """It does the same work on weights that stay in the cache, and so never wait for memory."""
    layers = encoder_layers(copy := shared_copy(encoder))
    for number in range(len(layers)):
        layers[number] = layers[0]
    return copy


def in_eight_bits(encoder):
    """int8 on the plain loop, which gives up no bit."""
    with (
        patch.object(packing, "WINOGRAD_WIDTH", math.inf),
        patch.object(program, "_plan_of", program._plan_of.__wrapped__),
    ):
        return frozen.frozen(encoder, "int8")


def shares(fast, batch):
    """Of a call on one thread, for the products and for attention."""
    engine, parts = fast.engine, Counter()
    request = read_batch(fast.model, engine.outline, batch).request
    seconds = numpy.median([engine.profile(request) for _ in range(PROFILES)], axis=0)
    for operation, own in zip(engine.plan.operations, seconds / seconds.sum(), strict=True):
        parts[operation.kernel] += float(own)
    return {"products": parts[Kernel.PRODUCT], "attention": parts[Kernel.ATTENTION]}


def compare(name, classifier, tokenizer, args, deadline):
    encoder = classifier.base_model
    batches = {shape: frozen.batch_of(shape, tokenizer, args.data) for shape in args.shapes}
    short = frozen.batch_of(SHORT, tokenizer, args.data)
    ours = {f"imkern, {own}": imkern.optimize(encoder, precision=own) for own in args.precisions}
    runs = {setting: frozen.first_output(fast) for setting, fast in ours.items()}
    runs[frozen.EXACT] = frozen.first_output(encoder)
    cases = {}
    if "int8" in args.precisions:
        runs[EIGHT_BITS] = in_eight_bits(encoder)
        dense = frozen.batch_of(DENSE, tokenizer, args.data)
        cases[DENSE] = {own: partial(runs[own], dense) for own in (SEVEN_BITS, EIGHT_BITS)}
    errors = frozen.errors_of(runs, batches.values())
    found = {
        shape: {setting: shares(fast, batch) for setting, fast in ours.items()}
        for shape, batch in batches.items()
    }
    runs |= frozen.load_rivals(name, args)
    repeated = with_one_layer_repeated(encoder)
    runs |= {f"imkern, {own}, in cache": frozen.frozen(repeated, own) for own in args.precisions}
    cases[SHORT] = {setting: partial(run, short) for setting, run in runs.items()} | {
        f"{setting}, reading": reading(fast.engine.plan) for setting, fast in ours.items()
    }
    for call in cases[SHORT].values():
        call()
    about = {"model": frozen.MODELS[name][0], "errors": errors, "shares": found}
    race.report(
        f"limits-{name.lower()}", args.out, **about, **race.race(cases, args.runs, deadline)
    )


if __name__ == "__main__":
    frozen.main(compare=compare, description=__doc__, seconds=210)
