"""The timings behind the GPU targets, on models of BERT-base's size with random weights.

python -m benches.targets table | training | backends | autotune | profile
python -m benches.targets kernels --share I N      compiles a share of the table's Triton kernels
python -m benches.targets compile --models NAME    fills torch.compile's cache for the table

Each case is printed as a line of JSON when it is done. A later line replaces one of the same name.
"""

import argparse
import copy
import json
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import torch
from torch.profiler import ProfilerActivity
from transformers import AutoModel, BertConfig, DebertaV2Config

import imkern
from benches import rivals
from benches.machine import DEVICE, DTYPE, GPU, record
from benches.serving import random_batch
from imkern.on_torch.autograd.first_use import allowance, relative_error
from imkern.on_torch.engine.graphs import bucket_for
from imkern.on_transformers import dry_run
from imkern.runtime.folders.families import placed
from imkern.tools.bench.agreement import DisagreementError, judge_correction, judge_one_step
from imkern.tools.bench.cases import Case, Workload
from imkern.tools.bench.contenders import BenchOptions, Contender, with_connections
from imkern.tools.bench.meters import summary, timed
from imkern.tools.bench.run import floor_of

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
_SECONDS, _LEAST_ROUNDS = 0.5, 10  # after both, a rival drops out of a race


class Bench:
    def __init__(self, args):
        self.args, self.failed = args, False
        self.settings = BenchOptions(rivals.CONFIG, args.backend, True, 0, 0)
        self.batches = {
            name: random_batch(size, args.length)
            for name, size in (("one", 1), ("batch", args.batch))
        }
        self._built = cache(self._build)

    def config(self, make):
        heads = self.args.heads
        sizes = {"hidden_size": 64 * heads, "intermediate_size": 256 * heads, "vocab_size": 2048}
        return make(num_hidden_layers=self.args.layers, num_attention_heads=heads, **sizes)

    def _build(self, make):
        options = {"add_pooling_layer": False} if make is BertConfig else {}
        with DEVICE:
            return AutoModel.from_config(self.config(make), **options).to(DTYPE).eval()

    def model(self, name):
        """A stock model, and the connections to give it."""
        make, config = MODELS[name]
        return (model := self._built(make)), config and placed(config, model)

    def served(self, name, backend=None):
        """The back end is named, so that a failed check is never a timing of `torch`."""
        (model, config), backend = self.model(name), backend or self.args.backend
        fused = with_connections(model, config, backend) if config else model
        return imkern.optimize(fused, frozen=True, max_batch=self.args.batch, backend=backend)

    @contextmanager
    def surviving(self, failures, name):
        """A contender that fails is recorded, and the others go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failed, failures[name] = True, f"{type(error).__name__}: {error}"[:200]

    def race(self, calls, rounds=None, floor=None):
        """In turns, after three calls of each."""
        for call in [*calls.values()] * 3:
            call()
        samples = {name: [] for name in calls}
        for number in range(rounds or self.args.rounds):
            for name, call in calls.items():
                if number < _LEAST_ROUNDS or name == "imkern" or sum(samples[name]) < _SECONDS:
                    samples[name].append(timed(call, DEVICE)[1])
        if floor:
            samples["floor"] = [floor.measure() for _ in range(min(self.args.rounds, 5))]
        return {name: summary(seconds) for name, seconds in samples.items()}

    def case(self, size, training=False):
        batch = self.batches[size]
        return Case(Workload(training, *batch["input_ids"].shape), batch)

    def ours(self, fast, size):
        """imkern takes its ids from the host, as a server does, so its time has that copy."""
        return partial(fast, self.batches[size]["input_ids"].cpu())

    def rival(self, name, size, compiler=None, mode=None):
        """One CUDA graph of eager's kernels, or of those of torch.compile."""
        options = {"backend": compiler, "mode": mode, "dynamic": False}
        wrap = partial(torch.compile, **options) if compiler else None
        run = rivals.functional(*self.model(name), wrap)
        batch = {"input_ids": self.batches[size]["input_ids"]}  # a mask would slow its attention
        return partial(rivals.graphed(run) if GPU else run, batch)


def _agreement(bench, name, fast):
    """Errors against eager with twice the bits. Raises if ours is too large."""
    (model, config), found = bench.model(name), {}
    exact = copy.deepcopy(model).to(torch.float32 if DTYPE.itemsize == 2 else torch.float64)
    truths = {size: rivals.eager(exact, config)(batch) for size, batch in bench.batches.items()}
    for size, batch in bench.batches.items():
        bench.ours(fast, size)()  # so that what is judged is a replay
        outputs = bench.ours(fast, size)()[0], rivals.eager(model, config)(batch)
        ours, eager = (relative_error(one, truths[size]) for one in outputs)
        if not ours <= allowance(DTYPE, eager):
            raise DisagreementError(f"imkern's error is {ours:.1e}, and eager's {eager:.1e}")
        found = {"imkern": ours, "eager": eager}
    if config:
        settings = replace(bench.settings, config=config)
        found["correction"] = judge_correction(model, settings, bench.case("one"))
    return found, truths


@torch.no_grad()
def table(bench):
    """Agreement, then latency, and last torch.compile's, which takes the longest to start."""
    right, cases = {}, {}
    for name in bench.args.models:
        found = {"name": f"{name}, agreement", "errors": {}, "failed": {}}
        with bench.surviving(found["failed"], "imkern"):
            found["errors"], truths = _agreement(bench, name, fast := bench.served(name))
            right[name] = fast, truths, found["errors"]["eager"]
        yield found

    def checked(name, size, compiler=None):
        _, truths, eager = right[name]
        (call := bench.rival(name, size, compiler))()
        if not (error := relative_error(call(), truths[size])) <= allowance(DTYPE, eager):
            raise DisagreementError(f"its error is {error:.1e}, and eager's {eager:.1e}")
        return call

    for name, size in ((name, size) for name in right for size in bench.batches):
        (model, config), batch, fast = bench.model(name), bench.batches[size], right[name][0]
        case = {"name": f"{name}, {size}", "shape": batch["input_ids"].shape, "failed": {}}
        calls = {"imkern": bench.ours(fast, size)}
        if GPU:  # as the rivals' graphs are timed, with no Python and no copy
            calls["imkern"]()
            bucket = bucket_for(batch["input_ids"].numel(), *batch["input_ids"].shape)
            if replay := fast.engine.graphs.replays.get(bucket):
                calls["imkern, graph"] = replay
            else:
                bench.failed, case["failed"]["imkern"] = True, "it ran without a graph"
        calls["eager"] = partial(rivals.eager(model, config), batch)
        with bench.surviving(case["failed"], "eager, graph"):
            calls["eager, graph"] = checked(name, size)
        floor = floor_of(model, bench.case(size), bench.settings) if name == "polyak" else None
        case["contenders"] = bench.race(calls, floor=floor)
        yield cases.setdefault((name, size), case)
    for (name, size), case in cases.items():
        with bench.surviving(case["failed"], "compile, graph"):
            call = checked(name, size, bench.args.compiler)
            case["contenders"] |= bench.race({"compile, graph": call})
        yield case


@torch.no_grad()
def compile(bench):
    for name in bench.args.models:
        for size in bench.batches:
            bench.rival(name, size, bench.args.compiler)()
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
                dry_run.trace_inference(spec, torch.bfloat16, every_candidate=True)
        if GPU:
            ahead.build_launchers(compiled)
    yield {"name": "kernels", "compiled": len(compiled.kernels), "of": len(numbers)}


def training(bench):
    model, case = bench.model("polyak")[0], bench.case("batch", training=True)
    judge_one_step(model, bench.settings, case)
    ours = Contender(with_connections(model, rivals.CONFIG, bench.args.backend))
    contenders = {"imkern": ours, "eager": Contender(model, rivals.CONFIG)}
    calls = {name: partial(one, case.batch, True) for name, one in contenders.items()}
    yield {"name": "training", "contenders": bench.race(calls, min(bench.args.rounds, 10))}


@torch.no_grad()
def backends(bench):
    served = {"imkern": bench.served("polyak"), "cuda": bench.served("polyak", "cuda")}
    calls = {name: bench.ours(fast, "batch") for name, fast in served.items()}
    yield {"name": "back ends", "contenders": bench.race(calls)}


@torch.no_grad()
def autotune(bench):
    served = {"imkern": bench.served("stock"), "recipe": bench.served("recipe")}
    calls = {name: bench.ours(fast, "batch") for name, fast in served.items()}
    # The whole model under "max-autotune", with torch's own graphs, is much slower than this.
    mode = "max-autotune-no-cudagraphs" if bench.args.compiler == "inductor" else None
    calls["compile"] = bench.rival("stock", "batch", bench.args.compiler, mode)
    yield {"name": "autotune", "contenders": bench.race(calls)}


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
    parts = {
        one.__name__: one
        for one in (table, compile, kernels, training, backends, autotune, profile)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--share", type=int, nargs=2, metavar=("I", "N"), default=(0, 1))
    parser.add_argument("--backend", default="triton" if GPU else "cpu")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's back end")
    defaults = {"rounds": 300, "layers": 12, "heads": 12, "batch": 32, "length": 128}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(words)
    torch.manual_seed(0)
    bench = Bench(args)
    with torch._dynamo.config.patch(recompile_limit=64):
        for case in parts[args.part](bench):
            print(json.dumps(record(**case)), flush=True)
    return int(bench.failed)


if __name__ == "__main__":
    sys.exit(main())
