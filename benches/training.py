"""Fine-tuning a stock model after `imkern.fuse`, beside eager autograd and torch.compile.

python -m benches.training DATA CACHE --prepare
python -m benches.training DATA CACHE --out benches/results/MACHINE

--models and --parts choose among the cases. The record keeps those of earlier runs.
"""

import argparse
import copy
import gc
import json
import os
import random
from functools import partial
from itertools import product
from statistics import fmean, median

import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

import imkern
from benches import frozen, race
from benches.machine import record, save
from benches.runtimes import DTYPES
from imkern.on_torch.autograd.first_use import relative_error
from imkern.runtime import backends
from imkern.runtime.data.row import in_groups
from imkern.runtime.data.rows import read_rows
from imkern.runtime.folders.families import encoder_layers
from imkern.tools.bench.floor import Floor, count_passes, product_weights
from imkern.tools.bench.meters import watch_memory
from imkern.tools.bench.timing import seconds_of, summary, take_turns

MODELS = {name: source for name, (source, _) in frozen.MODELS.items()}
MODELS["ModernBERT"] = "answerdotai/ModernBERT-base"
TUNED, BATCH, RATE = "MiniLM", 32, 1e-4


def load(name, seed=0):
    """The seed draws the new head."""
    torch.manual_seed(seed)
    options = {"num_labels": 2, "ignore_mismatched_sizes": True, "dtype": torch.float32}
    return AutoModelForSequenceClassification.from_pretrained(MODELS[name], **options).train()


def collated(name, rows):
    """Batches in the rows' order, each padded to its longest text, as in `Trainer`."""
    tokenizer = AutoTokenizer.from_pretrained(MODELS[name])
    features = (tokenizer(row.text[0]) | {"label": int(row.label.name)} for row in rows)
    return [*map(DataCollatorWithPadding(tokenizer), in_groups(features, BATCH))]


def adamw(model, rate):
    return torch.optim.AdamW(model.parameters(), rate, fused=True)  # which is Trainer's default


def backward(model, batch, precision="fp32"):
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
        loss = model(**batch).loss
    loss.backward()


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def runtimes_of(model, names):
    """They share its weights, and so one optimiser."""

    def twin():
        return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})

    def compiled():
        """Layer by layer, as torch's guide advises. The whole model would take minutes to trace."""
        for layer in encoder_layers(other := twin()):
            layer.compile(dynamic=True)
        return other

    # With its back end named, a model that cannot be fused raises.
    makers = {
        "imkern": lambda: imkern.fuse(twin(), "cpu"),
        "torch.compile": compiled,
        "eager": twin,
    }
    return {name: makers[name]() for name in names}


def gradient_errors(models, batch, precisions):
    """Against eager's in fp32, on a few texts. Dropout is off, since each draws other masks."""
    batch = {name: values[:4] for name, values in batch.items()}

    def gradients(runtime, precision):
        backward((model := models[runtime]).eval(), batch, precision)
        found = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
        model.train().zero_grad()
        return torch.cat(found)

    exact, pairs = gradients("eager", "fp32"), product(("imkern", "eager"), precisions)
    return {pair: relative_error(gradients(*pair), exact) for pair in pairs}


def stepping(model, optimizer, precision, batches):
    """Each step takes the next batch, and gives its seconds and those of the optimiser in it."""
    for batch in batches:
        passes = seconds_of(partial(backward, model, batch, precision))
        yield passes + (updating := seconds_of(partial(update, optimizer))), updating


def floor_of(model, precision, tokens):
    layers, weights = len(encoder_layers(model)), product_weights(model)
    passes = count_passes(imkern.IMConfig(steps=0), layers, training=True, recompute=False)
    cast = [weight.to(DTYPES[precision]) for weight in weights]
    return Floor(backends.load("cpu", race.CPU), cast, tokens, passes)


def step_cases(name, rows, args):
    """In each round, every contender takes a step on the same new batch."""
    model, (first, *batches) = load(name), collated(name, rows[: BATCH * (args.runs + 1)])
    models, optimizer = runtimes_of(model, ("imkern", *args.rivals, "eager")), adamw(model, 2e-5)
    errors = gradient_errors(models, first, args.precisions)
    tokens = round(fmean(int(batch["attention_mask"].sum()) for batch in batches))
    for precision in args.precisions:
        steps, peaks = {}, {}
        for runtime, own in models.items():
            if runtime != "eager":  # which comes last, and has nothing to compile or check
                next(stepping(own, optimizer, precision, [first]))
            steps[runtime] = stepping(own, optimizer, precision, [first, *batches])
            peak = watch_memory(race.CPU)
            next(steps[runtime])
            peaks[runtime] = peak()
        floor = floor_of(model, precision, tokens)
        turns = {runtime: partial(next, own) for runtime, own in steps.items()}
        samples = take_turns(turns | {"floor": lambda floor=floor: (floor.measure(), 0)}, args.runs)
        contenders = {
            runtime: summary([whole for whole, _ in found], tokens, BATCH, samples=True)
            for runtime, found in samples.items()
        }
        for runtime in models:
            contenders[runtime] |= {
                "optimiser_s": median(updating for _, updating in samples[runtime]),
                "peak_bytes": peaks[runtime],
                "gradient_error": errors.get((runtime, precision)),
            }
        padded = round(fmean(batch["input_ids"].numel() for batch in batches))
        about = {"part": "step", "model": name, "precision": precision}
        sizes = {"tokens": tokens, "padded_tokens": padded}
        yield {"name": f"{name}, {precision}", **about, **sizes, "contenders": contenders}


def tuned(model, batches, dev, seed):
    """One epoch. Returns the seconds of each step, and the accuracy."""
    optimizer, seconds = adamw(model, RATE), []
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    torch.manual_seed(seed)
    for whole, _ in stepping(model, optimizer, "fp32", batches):
        seconds.append(whole)
        schedule.step()
    with torch.no_grad():  # both are scored as the stock models that they save as
        imkern.remove(model).eval()
        right = [model(**batch).logits.argmax(1) == batch["labels"] for batch in dev]
    return seconds, float(torch.cat(right).double().mean())


def tuning_cases(rows, args):
    """A seed draws the rows, their order, the head and the dropout."""
    dev_rows = read_rows(args.data / "sst2" / "dev.tsv", most=10**6)
    dev = collated(TUNED, sorted(dev_rows, key=lambda row: len(row.text[0])))
    for seed in range(args.seeds):
        batches = collated(TUNED, random.Random(seed).sample(rows, args.rows))
        models = {"imkern": imkern.fuse(load(TUNED, seed), "cpu"), "eager": load(TUNED, seed)}
        runs = take_turns(
            {name: partial(tuned, own, batches, dev, seed) for name, own in models.items()}
        )
        contenders = {
            name: summary(seconds, texts=BATCH) | {"accuracy": accuracy}
            for name, [(seconds, accuracy)] in runs.items()
        }
        about = {"part": "tuning", "model": TUNED, "seed": seed, "rows": args.rows}
        yield {"name": f"Fine-tuning, seed {seed}", **about, "contenders": contenders}


def prepare(name, rows, args):
    """Fills torch.compile's cache. It tunes its code to the first batch, so that is a real one."""
    (compiled,) = runtimes_of(load(name), ["torch.compile"]).values()
    for precision in args.precisions:
        backward(compiled, *collated(name, rows[:BATCH]), precision)


def add(case, folder):
    """Prints the case. In the record, it replaces any of the same name from the same machine."""
    ours = case["contenders"]["imkern"]["median_s"]
    others = (f"{name} {own['median_s'] / ours:.2f}×" for name, own in case["contenders"].items())
    print(f"{case['name']}: {ours:.3g} s; {', '.join(others)}", flush=True)
    if folder:
        path, new = folder / "training.json", record(cases=[])
        old = json.loads(path.read_text()) if path.exists() else new
        same = all(old[key] == new[key] for key in ("hardware", "threads"))
        cases = {own["name"]: own for own in [*(old["cases"] if same else ()), case]}
        save(path, new | {"cases": [*cases.values()]})


# Past its limit of versions of one function, torch.compile would run a layer eagerly.
@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
def main(argv=None):
    race.add_options(parser := argparse.ArgumentParser(description=__doc__), runs=5)
    option = parser.add_argument
    option("--parts", nargs="+", choices=("step", "tuning"), default=("step", "tuning"))
    option("--models", nargs="+", choices=MODELS, default=[*MODELS], help="for the step")
    option("--precisions", nargs="+", choices=DTYPES, default=[*DTYPES])
    option("--rivals", nargs="*", choices=["torch.compile"], default=["torch.compile"])
    option("--rows", type=int, default=3200, help="for the fine-tuning")
    option("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    race.keep_freed_memory()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.cache.resolve() / "training")
    rows = read_rows(args.data / "sst2" / "train.tsv", most=10**6)
    random.Random(0).shuffle(rows)
    for name in args.models if "step" in args.parts else ():
        if args.prepare:
            prepare(name, rows, args)
        else:
            for case in step_cases(name, rows, args):
                add(case, args.out)
        torch._dynamo.reset()
        gc.collect()
    if "tuning" in args.parts and not args.prepare:
        for case in tuning_cases(rows, args):
            add(case, args.out)


if __name__ == "__main__":
    main()
