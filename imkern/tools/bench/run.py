"""Running the benchmark, and the record of its results."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from imkern.errors import ImkernError
from imkern.on_transformers.modules import read_layers
from imkern.runtime import backends
from imkern.runtime.folders.families import UnfusableError, encoder_layers, placed
from imkern.runtime.progress import progress_bar
from imkern.tools.bench.agreement import CLOSE_ENOUGH, differences, judge_correction, judge_one_step
from imkern.tools.bench.cases import Case
from imkern.tools.bench.contenders import BenchOptions, Contender, connected, stock
from imkern.tools.bench.floor import Floor, count_passes, product_weights
from imkern.tools.bench.meters import watch_memory
from imkern.tools.bench.records import record
from imkern.tools.bench.timing import summary, take_turns, timed, timers

_MAX_ROUNDS = 1000


def run_cases(
    model: PreTrainedModel, cases: Sequence[Case], settings: BenchOptions, with_stock: bool = True
) -> dict[str, Any]:
    """Time a stock `model`, with and without IM connections, on each case."""
    try:
        read_layers(model)
    except UnfusableError as error:
        raise ImkernError(
            f"There is nothing to compare: no layer can be fused, since {error}."
        ) from error
    settings = replace(settings, config=placed(settings.config, model))
    contenders = connected(model.eval(), settings, cases)
    contenders |= stock(model, settings, cases) if with_stock else {}
    results: list[dict[str, Any]] = []
    with progress_bar("Timing", unit="case", iterable=cases) as progress:
        for case in progress:
            progress.set_description(case.name)
            results.append(_run_case(model, contenders, case, settings, not results))
    return record(
        model.device,
        model=model.name_or_path,
        weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        dtype=str(model.dtype).removeprefix("torch."),
        backend=backends.resolve(settings.backend, model.device),
        precision=settings.precision,
        recompute=settings.recompute,
        config=asdict(settings.config),
        cases=results,
    )


def _run_case(
    model: PreTrainedModel,
    contenders: dict[str, Contender],
    case: Case,
    settings: BenchOptions,
    is_first: bool,
) -> dict[str, Any]:
    training = case.workload.training
    calls = {
        name: partial(contender, case.batch, training)
        for name, contender in contenders.items()
        if contender.model or not training
    }
    first, results = {}, {}
    for name, call in calls.items():
        peak = watch_memory(model.device)
        results[name], seconds = timed(call, model.device)
        first[name] = {"first_call_s": seconds, "peak_bytes": peak()}
    apart = differences(results["imkern"], results["eager"], case)
    plain = results.get("stock", results["eager"])
    stock_apart = {
        name: differences(result, plain, case)["outputs"]
        for name, result in results.items()
        if name.startswith("stock, ")
    }
    del results, plain
    if judged := max(apart.values()) > CLOSE_ENOUGH:
        judge_one_step(model, settings, case)
    correction_error = judge_correction(model, settings, case) if is_first else None

    floor = floor_of(model, case, settings)
    most = max(_MAX_ROUNDS, settings.rounds)
    samples = take_turns(
        timers(calls, model.device) | {"floor": floor.measure},
        settings.rounds,
        settings.seconds,
        stays=lambda name, so_far: len(so_far[name]) < most,
    )
    size = case.tokens, case.workload.batch_size
    return {
        "name": case.name,
        **asdict(case.workload),
        "tokens": case.tokens,
        "difference_from_eager": apart,
        "difference_from_stock": stock_apart,
        "judged_on_one_step": judged,
        "correction_error": correction_error,
        "floor_routines": floor.routines,
        "contenders": {
            name: summary(seconds, *size, samples=True) | first.get(name, {})
            for name, seconds in samples.items()
        },
    }


def floor_of(model: PreTrainedModel, case: Case, settings: BenchOptions) -> Floor:
    stack = encoder_layers(model)
    kernels = backends.load(settings.backend, model.device)
    passes = count_passes(
        settings.config,
        len(stack),
        training=case.workload.training,
        recompute=bool(settings.recompute),
    )
    precision = None if case.workload.training else settings.precision
    return Floor(kernels, product_weights(model), case.tokens, passes, precision)
