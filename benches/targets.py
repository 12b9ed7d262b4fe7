"""The timings behind the GPU targets, on models of BERT-base's size with random weights.

python -m benches.targets table | training | repair | profile
python -m benches.targets kernels --share I N      compiles a share of the table's Triton kernels
python -m benches.targets compile --models NAME    fills torch.compile's cache for the table

Each case is printed as a line of JSON when it is done. A later line replaces one of the same name.
"""

import argparse
import copy
import json
import random
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity
from transformers import (
    AutoModel,
    BertConfig,
    BertForSequenceClassification,
    BertTokenizer,
    DebertaV2Config,
)

import imkern
from benches import rivals
from benches.machine import DEVICE, DTYPE, GPU, record
from imkern.on_torch.autograd.first_use import allowance, relative_error
from imkern.on_transformers import dry_run
from imkern.runtime.engine.buckets import bucket_for
from imkern.runtime.folders.families import placed
from imkern.tools.bench.agreement import DisagreementError, judge_correction, judge_one_step
from imkern.tools.bench.cases import Case, Workload
from imkern.tools.bench.contenders import BenchOptions, with_connections
from imkern.tools.bench.timing import summary, take_turns, timed, timers

DEBERTA_V3 = {
    **{"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]},
    **{"norm_rel_ebd": "layer_norm", "share_att_key": True, "position_biased_input": False},
}
MODELS = {
    "polyak": (BertConfig, rivals.CONFIG),
    "recipe": (BertConfig, imkern.IMConfig.recipe()),
    "stock": (BertConfig, None),
    "deberta": (partial(DebertaV2Config, **DEBERTA_V3), None),
}
SIZES = "one", "batch", "real"
# The 32 quantiles of the lengths of QNLI's development pairs, in BERT's tokens.
REAL_LENGTHS = (
    *(23, 27, 29, 32, 33, 35, 36, 38, 39, 40, 41, 42, 44, 45, 46, 47),
    *(48, 49, 51, 52, 54, 56, 57, 59, 61, 63, 65, 68, 73, 80, 88, 109),
)
_VOCABULARY = 2048
_SECONDS, _LEAST_ROUNDS = 2, 10  # after both, a contender drops out of a race


def _batch_of(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(5, _VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


def _plain(batch):
    """A rival gets no mask for a batch without padding, since that would slow its attention."""
    return {"input_ids": batch["input_ids"]} if batch["attention_mask"].all() else batch


def _precisions(config):
    """None is the model's own. Tuning a solver in int8 would take the time that its rival needs."""
    return [None] if config else [None, "int8"]


class Bench:
    def __init__(self, args):
        self.args, self.failed = args, False
        self.settings = BenchOptions(rivals.CONFIG, args.backend, True, 0, 0)
        real = [-(-length * args.length // 128) for length in REAL_LENGTHS]
        lengths = [args.length], [args.length] * args.batch, real[:: max(32 // args.batch, 1)]
        batches = dict(zip(SIZES, map(_batch_of, lengths), strict=True))
        self.batches = {size: batches[size] for size in args.sizes}
        self._built = cache(self._build)

    def config(self, make):
        heads = self.args.heads
        sizes = {"hidden_size": 64 * heads, "intermediate_size": 256 * heads}
        sizes["vocab_size"] = _VOCABULARY
        return make(num_hidden_layers=self.args.layers, num_attention_heads=heads, **sizes)

    def _build(self, make):
        options = {"add_pooling_layer": False} if make is BertConfig else {}
        with DEVICE:
            return AutoModel.from_config(self.config(make), **options).to(DTYPE).eval()

    def model(self, name):
        """A stock model, and the connections to give it."""
        make, config = MODELS[name]
        return (model := self._built(make)), config and placed(config, model)

    def served(self, name, precision=None):
        (model, config), backend = self.model(name), self.args.backend
        fused = with_connections(model, config, backend) if config else model
        options = {"max_batch": self.args.batch, "precision": precision, "backend": backend}
        fast = imkern.optimize(fused, frozen=True, **options)
        if fast.engine.backend == "torch" != backend:
            raise DisagreementError("its kernels failed their check on first use")
        return fast

    @contextmanager
    def surviving(self, failures, name):
        """A contender that fails is recorded, and the others go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failed, failures[name] = True, f"{type(error).__name__}: {error}"[:200]

    def race(self, calls, rounds=None):
        """In turns, after three calls of each."""

        def stays(name, samples):
            return len(samples[name]) < _LEAST_ROUNDS or sum(samples[name]) < _SECONDS

        take_turns(turns := timers(calls, DEVICE), min(3, self.args.rounds))
        samples = take_turns(turns, rounds or self.args.rounds, stays=stays)
        return {name: summary(seconds) for name, seconds in samples.items()}

    def case(self, size, training=False):
        batch = self.batches[size]
        return Case(Workload(training, *batch["input_ids"].shape), batch)

    def ours(self, fast, size):
        """imkern takes its ids from the host, as a server does, so its time has that copy."""
        batch = {name: value.cpu() for name, value in _plain(self.batches[size]).items()}
        return lambda: fast(**batch)[0]

    def replay(self, fast, size):
        """Of the last request, as the rivals' graphs are timed: with no Python and no copy."""
        lengths = self.batches[size]["attention_mask"].sum(1).tolist()
        return fast.engine.graphs.replays[
            bucket_for(sum(lengths), len(lengths), max(lengths), False)
        ]

    def compiled(self, function):
        return torch.compile(function, backend=self.args.compiler, dynamic=False, fullgraph=True)

    def rival(self, name, size, compiled):
        """One CUDA graph of eager's kernels, or of those of torch.compile for the whole model."""
        run = rivals.functional(*self.model(name))
        run = self.compiled(run) if compiled else run
        return partial(rivals.graphed(run) if GPU else run, _plain(self.batches[size]))


class _Race:
    """One model on one batch. Its errors are against eager with twice the bits."""

    def __init__(self, bench, name, size):
        (model, config), batch = bench.model(name), bench.batches[size]
        exact = copy.deepcopy(model).to(torch.float32 if DTYPE.itemsize == 2 else torch.float64)
        self._bench, self._real, self._calls = bench, batch["attention_mask"].bool(), {}
        self._truth = rivals.eager(exact, config)(batch)[self._real]
        self._case = {"name": f"{name}, {size}", "shape": self._real.shape}
        self._case |= {"errors": {}, "failed": {}}
        self.enter("eager", lambda: partial(rivals.eager(model, config), batch), judged=False)

    def enter(self, name, make, judged=True, replay=None):
        """`make` gives the call. A judged one takes no part if it errs much more than eager."""
        errors = self._case["errors"]
        with self._bench.surviving(self._case["failed"], name):
            (call := make())()  # so that what is judged is a replay
            errors[name] = error = relative_error(call()[self._real], self._truth)
            if not error <= (allowance(DTYPE, errors["eager"]) if judged else 1):
                raise DisagreementError(
                    f"its error is {error:.1e}, and eager's {errors['eager']:.1e}"
                )
            self._calls |= {name: call} | ({f"{name}, graph": replay()} if replay and GPU else {})

    def run(self):
        for call in self._calls.values():  # a bare replay reads the request that was sent last
            call()
        return self._case | {"contenders": self._bench.race(self._calls)}


@torch.no_grad()
def table(bench):
    """Each race is run again with torch.compile, which takes the longest to start."""
    for name in bench.args.models:
        (model, config), served = bench.model(name), cache(partial(bench.served, name))
        if config:
            found = {"name": f"{name}, agreement", "errors": {}, "failed": {}}
            with bench.surviving(found["failed"], "imkern"):
                settings, case = replace(bench.settings, config=config), bench.case("batch")
                found["errors"]["correction"] = judge_correction(model, settings, case)
            yield found
        races = {size: _Race(bench, name, size) for size in bench.batches}
        for size, race in races.items():
            for precision in _precisions(config):
                fast = partial(served, precision)
                race.enter(
                    precision or "imkern",
                    lambda fast=fast, size=size: bench.ours(fast(), size),
                    judged=precision is None,
                    replay=lambda fast=fast, size=size: bench.replay(fast(), size),
                )
            race.enter("eager, graph", partial(bench.rival, name, size, compiled=False))
            yield race.run()
        for size, race in races.items():
            race.enter("compile, graph", partial(bench.rival, name, size, compiled=True))
            yield race.run()


@torch.no_grad()
def compile(bench):
    for name in bench.args.models:
        for size in bench.batches:
            bench.rival(name, size, compiled=True)()
    return ()


def kernels(bench):
    """It launches nothing, so without a GPU it compiles for sm_90."""
    import triton

    from imkern.on_torch.kernels.triton import ahead, launch

    (own, shares), numbers = bench.args.share, {}
    with ahead.compiling_for(launch.architecture(DEVICE) if GPU else 90) as compiled:
        run = triton.JITFunction.run  # which `compiling_for` puts back

        def in_turns(kernel, *args, grid, **options):
            kinds = [getattr(one, "dtype", one is None) for one in args]
            number = numbers.setdefault((kernel, *kinds, *options.items()), len(numbers))
            return run(kernel, *args, grid=grid, **options) if number % shares == own else None

        triton.JITFunction.run = in_turns
        for make, config in map(MODELS.get, bench.args.models):
            for hidden in torch.bfloat16, torch.float32:  # the correction is judged in fp32
                spec = dry_run.meta_spec(bench.config(make), config, hidden).without_head()
                spec = spec._replace(layers=(spec.layers[0], spec.layers[-1]))
                for precision in _precisions(config):
                    dry_run.trace_inference(spec, torch.bfloat16, True, precision == "int8")
        if GPU:
            ahead.build_launchers(compiled)
    yield {"name": "kernels", "compiled": len(compiled.kernels), "of": len(numbers)}


def _training_step(model, hidden):
    """The forward and backward passes with dropout, and AdamW on weights in fp32."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=GPU)
    direction = torch.arange(model.config.hidden_size, device=DEVICE).cos()

    @torch.enable_grad()
    def step(batch):
        optimizer.zero_grad()
        (loss := (hidden(batch) * direction).mean()).backward()
        optimizer.step()
        return loss.detach()

    return step


def training(bench):
    """The rival compiles a pass and a solver's step, which all layers share, and is one graph."""
    stock, batch = bench.model("polyak")[0], _plain(bench.batches["batch"])
    judge_one_step(stock, bench.settings, bench.case("batch", training=True))
    ours, theirs = (copy.deepcopy(stock).float().train() for _ in range(2))
    imkern.apply(ours, rivals.CONFIG, bench.args.backend)
    under_autocast = torch.autocast(DEVICE.type, DTYPE, enabled=GPU)
    step = partial(_training_step(ours, under_autocast(lambda given: ours(**given)[0])), batch)
    calls = {"imkern": step}
    calls["imkern, no graphs"] = patch.dict("os.environ", IMKERN_TRAINING_GRAPHS="0")(
        lambda: step()
    )
    case, rounds = {"name": "training", "failed": {}}, min(bench.args.rounds, 20)
    yield case | {"contenders": bench.race(calls, rounds)}
    with bench.surviving(case["failed"], "compile, graph"):
        rival = _training_step(theirs, rivals.functional(theirs, wrap=bench.compiled, dtype=DTYPE))
        (call := partial(rivals.graphed(rival) if GPU else rival, batch))()
        calls["compile, graph"] = call
    yield case | {"contenders": bench.race(calls, rounds)}


def repair(bench):
    """A default repair. The texts are random, with real lengths."""
    from imkern.on_transformers.live import LiveClassifier  # which needs the spelling packages

    (count, remain), words = bench.args.rows, [f"w{number}" for number in range(5, _VOCABULARY)]
    vocabulary = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words
    tokenizer = BertTokenizer({word: number for number, word in enumerate(vocabulary)})
    lengths = random.choices(
        bench.batches["real"]["attention_mask"].sum(1).tolist(), k=count + remain
    )
    texts = [" ".join(random.choices(words, k=max(length - 2, 1))) for length in lengths]
    with DEVICE:
        model = BertForSequenceClassification(bench.config(BertConfig)).eval()
    logits = LiveClassifier(model, tokenizer).frozen().text_logits([(text,) for text in texts])
    leads, head = torch.from_numpy(logits[:, 1] - logits[:, 0]), model.classifier
    # A random head gives every text one label. This one divides them, with gaps of a trained size.
    head.bias.data[1] -= float(leads.mean())
    for weight in head.parameters():
        weight.data *= 4 / float(leads.std())
    # As a trained model's mistakes do, most of those to repair lie near the boundary.
    scores = (leads - leads.mean()) / leads.std()
    order = (scores.abs() + 0.3 * torch.randn_like(scores)).argsort().tolist()
    rows = [
        {"text": texts[number], "label": int(bool(scores[number] > 0) != (rank < count))}
        for rank, number in enumerate(order)
    ]
    given, options = (tokenizer, rows[:count], rows[count:]), {"backend": bench.args.backend}
    case = {"name": "repair", "rows": bench.args.rows, "failed": {}}
    for _ in range(2):  # the first compiles, and the second's line replaces its own
        call = partial(imkern.repair, copy.deepcopy(model), *given, max_cost=100, **options)
        result, seconds = timed(call, DEVICE)
        if (status := result.report["status"]) != "repaired":
            bench.failed, case["failed"]["imkern"] = True, f"Its status is {status}."
        yield case | {
            "contenders": {"imkern": summary([seconds])},
            "stages": result.report["seconds"],
        }


@torch.no_grad()
def profile(bench):
    """The card's time by kernel. Where two overlap, the earlier one is charged."""
    for name in bench.args.models:
        (call := bench.ours(bench.served(name), "batch"))()
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
            timed(call, DEVICE)
        events = (one for one in profiler.events() if one.device_type.name == "CUDA")
        seconds, busy_until = Counter(), 0
        for event in sorted(events, key=lambda one: one.time_range.start):
            start, end = max(event.time_range.start, busy_until), event.time_range.end
            seconds[event.name[:60]] += max(end - start, 0) / 1e6
            busy_until = max(busy_until, end)
        yield {"name": f"{name}, profile", "kernels": dict(seconds.most_common())}


def main(words=None):
    parts = {one.__name__: one for one in (table, compile, kernels, training, repair, profile)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES, help="to compile")
    parser.add_argument(
        "--rows", type=int, nargs=2, metavar=("REPAIR", "REMAIN"), default=(500, 8000)
    )
    parser.add_argument("--share", type=int, nargs=2, metavar=("I", "N"), default=(0, 1))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's back end")
    defaults = {"rounds": 300, "layers": 12, "heads": 12, "batch": 32, "length": 128}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(words)
    torch.manual_seed(0)
    random.seed(0)
    bench = Bench(args)
    with torch._dynamo.config.patch(recompile_limit=64):
        for case in parts[args.part](bench):
            print(json.dumps(record(**case)), flush=True)
    return int(bench.failed)


if __name__ == "__main__":
    sys.exit(main())
