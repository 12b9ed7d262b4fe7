"""Searches the sizes in the Triton kernels' tiles.toml on this GPU, for BERT-base in bf16.

python -m benches.tiles

Each search is printed as a line of JSON when it is done. --prepare I N only compiles share I of N,
and without a GPU it compiles for sm_90.
"""

import argparse
import json
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoModel
from triton.runtime.errors import TritonError

from benches.machine import DEVICE, GPU, record
from benches.targets import MODELS
from imkern.on_torch.engine import capture, choices
from imkern.on_torch.engine.interpreter import Interpreter
from imkern.on_torch.kernels import triton as kernels
from imkern.on_torch.kernels.triton import ahead, launch, tiles
from imkern.on_transformers.modules import read_spec
from imkern.runtime.contract import Branches, Heads, Norm, Relative, Sequences
from imkern.runtime.engine.spec import outline
from imkern.tools.bench.contenders import with_connections

HIDDEN, DTYPE, PLACE = 768, torch.bfloat16, DEVICE if GPU else torch.device("meta")
MOST, LEAST_GAIN = 4, 0.01  # of a list's tiles: each one lengthens a model's first load


def tma(*shapes, programs=1, style="tma"):
    return [[*shape, 1, programs, style] for shape in shapes]


NARROW = tma((64, 32, 128, 4, 4), (64, 64, 64, 4, 6), (64, 64, 128, 4, 4))
MIDDLE = tma((128, 64, 64, 4, 4), (64, 128, 128, 4, 4), (128, 128, 64, 8, 4))
WIDE = [
    *tma((128, 128, 64, 4, 3)),
    *tma((128, 128, 64, 8, 3), programs=2),
    *tma((128, 128, 64, 8, 4), (128, 256, 64, 8, 3), style="persistent"),
]
SPLIT = [[64, 32, 128, 4, 4, 4], [64, 64, 128, 4, 4, 4], [64, 64, 128, 4, 3, 8]]
CANDIDATES = {  # beside the default ones
    "product up to 128": [[64, 32, 128, 4, 4], *tma((64, 16, 128, 4, 6)), *NARROW, *SPLIT],
    "product up to 256": [*NARROW, *MIDDLE],
    "product up to 512": [*NARROW, *MIDDLE],
    "product up to 1536": [*MIDDLE, *WIDE],
    "product large": WIDE,
    "attention forward": [[64, 64, 4, 3], [64, 64, 4, 3, 4], [64, 128, 4, 2], [128, 64, 8, 3, 2]],
    "attention relative": [[64, 32, 4, 1], [32, 64, 4, 1], [16, 128, 4, 1]],
}
DERIVATIVES = [[64, *sizes] for sizes in product((16, 32, 64), [4], (2, 3))]
DERIVATIVES += [[64, 16, 4, 3, 3], [64, 32, 4, 3, 3], [128, 32, 8, 3]]
RELATIVE = [[*sizes, 4, 1] for sizes in product((16, 32, 64), repeat=2)]
FORMS = "jvp", "vjp", "tangent"
FOR_TRAINING = {
    **{f"attention {form}": DERIVATIVES for form in FORMS},
    **{f"attention relative {form}": RELATIVE for form in FORMS},
    "norm": [[2, 2]],
}


def candidates(name, architecture):
    usual = tiles.TABLE["default"][name]
    others = [one for one in (CANDIDATES | FOR_TRAINING)[name] if one not in usual]
    return usual + [one for one in others if architecture >= 90 or not isinstance(one[-1], str)]


@contextmanager
def listing(lists):
    with patch.dict(tiles.TABLE, {f"sm_{launch.architecture(PLACE)}": lists}):
        yield


def passes(name, choose):
    make, config = MODELS[name]
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 12, "intermediate_size": 4 * HIDDEN}
    with PLACE:
        model = AutoModel.from_config(make(num_hidden_layers=2, vocab_size=2048, **sizes))
    model = model.to(DTYPE).eval()
    model = with_connections(model, config, "torch") if config else model
    shapes, tensors = outline(read_spec(model)[0].without_head())
    run = Interpreter(tensors, kernels, DTYPE, PLACE, choose)
    run.prepare(run.plan(shapes), copy=False)
    return choices.sample_passes(shapes, run)


def list_of(job):
    """None for a job whose candidates are not searched here."""
    if job[0].isdigit() and "int8" not in job:
        return f"product {job.rpartition(', ')[2]}"
    if job.startswith("attention") and "VJP" not in job:
        return "attention relative" if "relative" in job else "attention forward"
    return None


def fewest(jobs):
    """The few tiles with which, beside the libraries, these jobs' passes lose the least time."""

    def loss(taken):
        def best(seconds):
            usable = [time for way, time in seconds.items() if way in taken or way == "cublas"]
            return min(usable, default=2 * max(seconds.values()))

        return sum(best(seconds) / min(seconds.values()) for seconds in jobs)

    sound = [way for way in jobs[0] if isinstance(way, tuple) and all(way in one for one in jobs)]
    taken = []
    while len(taken) < MOST:
        way = min(sound, key=lambda way: loss([*taken, way]))
        if taken and loss(taken) - loss([*taken, way]) < LEAST_GAIN:
            break
        taken.append(way)
    return taken


def inference(architecture):
    """Each candidate is timed within a layer, as a frozen model does it."""
    found = {name: {} for name in CANDIDATES}
    with listing({name: candidates(name, architecture) for name in CANDIDATES}):
        chosen = choices.Choices(DEVICE, DTYPE)
        for name in "stock", "polyak", "deberta":
            chosen.time(passes(name, chosen))
    for job, seconds in chosen.seconds.items():
        if (name := list_of(job)) in found:
            found[name][job] = seconds
    for name, jobs in found.items():
        times = {
            job: [*zip(seconds.values(), seconds, strict=True)] for job, seconds in jobs.items()
        }
        yield {"name": name, "best": fewest([*jobs.values()]), "seconds": times}


def derivatives(count=32, length=128):
    """A call for each list of `FOR_TRAINING`. The relative positions are DeBERTa-v3's."""
    tokens, places = count * length, torch.arange(count * length, device=PLACE)
    sequences = Sequences(torch.arange(count + 1, device=PLACE) * length, tokens, length)
    random = partial(torch.randn, 2, device=PLACE)
    (qkv, tqkv), (d, td) = (random(tokens, n * HIDDEN, dtype=DTYPE) for n in (3, 1))
    buckets = torch.arange(2 * 512 + 1, device=PLACE).clamp(max=1023) // 2
    relative = Relative(192**-0.5, buckets, None, *random(HIDDEN, 512), places)
    calls = {
        "norm": partial(kernels.add_norm, Branches(d.float(), td), Norm(*random(HIDDEN), 1e-5))
    }
    for kind, positions in ("attention", None), ("attention relative", relative):
        heads = Heads(sequences, HIDDEN // 64, None, None, positions)
        out = kernels.attention(qkv, heads)
        tout = kernels.attention_jvp(qkv, out, tqkv, heads)
        forms = (
            partial(kernels.attention_jvp, qkv, out, tqkv, heads),
            partial(kernels.attention_vjp, qkv, out, d, heads),
            partial(kernels.attention_vjp_tangent, qkv, out, d, tqkv, tout, td, heads),
        )
        calls |= {f"{kind} {form}": call for form, call in zip(FORMS, forms, strict=True)}
    return calls


def search(name, call, listed, timer):
    """The seconds of each candidate that fits the card and gives the default's answer."""
    expected = tree_leaves(call())
    for sizes in listed:
        with listing({name: [sizes]}), suppress(TritonError):
            pairs = zip(tree_leaves(call()), expected, strict=True)
            if all((a - b).float().norm() < 0.01 * b.float().norm() for a, b in pairs):
                yield timer(call), sizes


def best_of_each_style(found):
    """Training takes the first that fits, and a tile for whole texts takes only short ones."""
    best = {}
    for _, sizes in sorted(found, key=lambda timing: timing[0]):
        best.setdefault("whole" in sizes, sizes)
    return [*best.values()]


def training(architecture):
    timer = capture.ColdTimer(DEVICE)
    for name, call in derivatives().items():
        found = [*search(name, call, candidates(name, architecture), timer)]
        # A frozen model times all of a norm's, and training takes the first.
        best = (
            [sizes for _, sizes in sorted(found)] if name == "norm" else best_of_each_style(found)
        )
        yield {"name": name, "best": best, "seconds": found}


def prepare(own, shares):
    architecture = launch.architecture(DEVICE) if GPU else 90
    with ahead.compiling_for(architecture) as compiled:
        for name, call in derivatives().items():
            for sizes in candidates(name, architecture)[own::shares]:
                with listing({name: [sizes]}):
                    call()
        lists = {name: candidates(name, architecture) for name in CANDIDATES}
        ways = range(1 + max(map(len, lists.values())))
        with listing(lists):
            for name, number in [*product(("stock", "polyak", "deberta"), ways)][own::shares]:
                choose = choices.nth_candidate(number)
                for work in passes(name, lambda job, own=choose: not_torchs(job, own(job))):
                    work()
        if GPU:
            ahead.build_launchers(compiled)


def not_torchs(job, way):
    return job.candidates[0] if way == "torch" else way


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prepare", type=int, nargs=2, metavar=("I", "N"))
    if share := parser.parse_args().prepare:
        return prepare(*share)
    architecture = launch.architecture(DEVICE)
    for part in training, inference:
        for found in part(architecture):
            print(json.dumps(record(architecture=architecture, **found)), flush=True)
    return None


if __name__ == "__main__":
    main()
