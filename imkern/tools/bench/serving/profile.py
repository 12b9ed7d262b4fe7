"""Where a setting's time goes: the tokenizer, and each kind of operation."""

from collections import Counter
from functools import partial

from imkern.runtime.engine.operations import Operation
from imkern.runtime.engine.request import Request
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.runner import PlanRunner, Runner
from imkern.runtime.predict.text_model import TextModel
from imkern.tools.bench.serving.sweep import Setting
from imkern.tools.bench.serving.traffic import Traffic
from imkern.tools.bench.timing import on_threads, seconds_of, timed

TOKENIZER, AROUND, OTHERS = "tokenizer", "batching and the head", "other operations"
# By a part of the kernel's name. The first that fits counts, and any other goes by its own name.
_KINDS = {
    "attention": "attention",
    "rotate": "attention",
    "angles": "attention",
    "norm": "norms",
    "gelu": "activations",
    "activate": "activations",
    "embed": "embeddings",
    "pool": "pooling",
    "first_rows": "pooling",
    "convert": "rounding for products",
    "cast": "rounding for products",
    "step": "IM steps",
    "residual": "IM steps",
    "history": "IM steps",
}
_MOST_BATCHES, _NAMED_KERNELS = 200, 8


class _Watched(Runner):
    """Keeps the requests that pass through it, and their time."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.model, runner.precision)
        self._runner, self.pads = runner, runner.pads
        self.requests: list[Request] = []
        self.seconds = 0.0

    def __call__(self, request: Request) -> Floats:
        rows, seconds = timed(partial(self._runner, request))
        self.requests.append(request)
        self.seconds += seconds
        return rows


def _kind(operation: Operation) -> str:
    if "matrix" in operation.operands:
        return "matrix products"
    name = operation.kernel.function
    return next((kind for part, kind in _KINDS.items() if part in name), name)


def _by_torch(model: TextModel, requests: list[Request]) -> dict[str, float]:
    """The kernels that took longest, by torch's names. On a GPU, the time is the card's."""
    from torch.profiler import profile

    with profile() as profiler:
        for request in requests:
            model.runner(request)
    on_host = model.device == "cpu"
    microseconds = Counter(
        {
            event.key[:60]: event.self_cpu_time_total if on_host else event.self_device_time_total
            for event in profiler.key_averages()
            if (event.device_type.name == "CPU") == on_host
        }
    )
    return {name: time / 1e6 for name, time in microseconds.most_common(_NAMED_KERNELS)}


def _by_kind(model: TextModel, requests: list[Request]) -> dict[str, float]:
    kinds: dict[str, float] = {}
    runner = model.runner
    for request in requests:
        if not isinstance(runner, PlanRunner) or (each := runner.engine.profile(request)) is None:
            return _by_torch(model, requests)
        for kind, seconds in zip(map(_kind, runner.engine.plan.operations), each, strict=True):
            kinds[kind] = kinds.get(kind, 0) + seconds
    return kinds


def profile(setting: Setting, traffic: Traffic, seconds: float) -> dict[str, float]:
    """The seconds of an average batch on one thread, by part, with the longest first."""
    model = setting.model.changed(runner=(watched := _Watched(setting.model.runner)))
    tokenizing, answering, batches = 0.0, 0.0, 0
    with on_threads(1):
        for texts, _ in traffic.batches(setting.batch_size):
            for group in model.groups(texts):
                encoded, spent = timed(partial(model.encode, group))
                values, running = timed(partial(model.values, encoded))
                answering += running + seconds_of(partial(model.head.answers, encoded, values))
                tokenizing += spent
            batches += 1
            if tokenizing + answering >= seconds or batches == _MOST_BATCHES:
                break
        kinds = _by_kind(setting.model, watched.requests)
    # The operations were timed in a second pass, so the rest can come out a little below 0.
    rest = max(watched.seconds - sum(kinds.values()), 0)
    parts = kinds | {TOKENIZER: tokenizing, AROUND: answering - watched.seconds, OTHERS: rest}
    longest_first = sorted(parts.items(), key=lambda part: -part[1])
    return {name: spent / batches for name, spent in longest_first if spent}
