"""Find the setting in which to serve a model, or time IM connections beside eager autograd."""

import argparse
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from imkern.cli import answering, certificates, options
from imkern.cli.outputs import check_not_input
from imkern.errors import ImkernError
from imkern.runtime import backends, container
from imkern.runtime.data.rows import built_in_rows, first_texts, stream_rows
from imkern.runtime.engine import ALL_PRECISIONS
from imkern.runtime.folders.families import position_limit
from imkern.runtime.folders.folder import Folder
from imkern.runtime.loading import ready
from imkern.runtime.predict.shards import ALONE
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.solvers.config import PRESETS, IMConfig
from imkern.runtime.storage.files import write_json
from imkern.tools import plots
from imkern.tools.bench.serving import OURS, RIVALS
from imkern.tools.reports import terminal
from imkern.tools.reports.document import Document

if TYPE_CHECKING:
    from imkern.tools.bench.cases import Workload

_BATCH_SIZES, _BUDGET_MS, _MAX_CHANGED = (1, 8, 32), 100, 0.01
_CONTENDERS = OURS, *RIVALS
_UNROLLED_TEXTS, _UNROLLED_LENGTH = 2, 32  # eager autograd keeps over 10 MB for each token
_ONLY_FOR_SERVING = (
    *("budget", "max_changed", "contenders", "profile", "plot"),
    *("prompt_name", "candidate_labels", "hypothesis_template", "multi_label"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, optional=True)
    add = parser.add_argument
    add("--text", metavar="DATA", help="your own texts, as `predict` takes them")
    add("--batch-sizes", type=options.counts, metavar="N,N", help="(default with MODEL: 1,8,32)")
    known = options.choices(ALL_PRECISIONS)
    add("--precision", type=known, metavar="A,B", help="(default with MODEL: all that are fast)")
    options.add_count(parser, "--rounds", "least timed runs of each setting", 1)
    add("--seconds", type=float, default=2, help="time more runs for this long (default: 2)")
    add("--out", type=Path, metavar="FILE", help="also save the JSON, with every sample")
    add("--compare", type=Path, nargs=2, metavar=("OLD", "NEW"), help="two saved runs; times none")

    add = parser.add_argument_group("serving", "MODEL is timed from texts to answers.").add_argument
    add("--budget", type=float, metavar="MS", help=f"for a batch's p99 (default: {_BUDGET_MS})")
    add("--max-changed", type=options.share, metavar="SHARE", help="of its answers (default: 1%%)")
    among = f"among {', '.join(_CONTENDERS)} (default: imkern)"
    add("--contenders", type=options.choices(_CONTENDERS), metavar="A,B", help=among)
    add("--profile", action="store_true", help="time the tokenizer and each kind of operation")
    add("--plot", type=Path, metavar="FILE", help="throughput against p99: a .png, .svg or .pdf")

    instead = "With one of these, a connection option or no MODEL, layers run on fixed batches."
    add = (layers := parser.add_argument_group("layers", instead)).add_argument
    add("--full", action="store_true", help="the standard cases at full size: 8 x 128, 32 texts")
    add("--lengths", type=options.counts, metavar="N,N", help="in tokens, for each batch size")
    add("--mode", choices=("inference", "training"), help="only this one")
    add("--dtype", choices=options.DTYPES, help="of the weights (default: fp32)")
    options.add_recompute_option(layers)

    options.add_connection_options(parser, "They change a saved model's own, or IMConfig().")
    answering.add_options(parser)
    options.add_execution_options(parser)


def run(args: argparse.Namespace) -> int:
    from imkern.tools.bench import comparison
    from imkern.tools.bench.timing import on_threads

    if args.compare and args.model:
        raise ImkernError("--compare reads two saved runs, and times nothing. Leave out MODEL.")
    if args.text_column and not args.text:
        raise ImkernError("--text-column names a column of --text, which is missing.")
    if not 0 <= args.seconds < math.inf:
        raise ImkernError(f"--seconds {args.seconds} must be a finite number, 0 or more.")
    inputs, models = [args.text, *(args.compare or ())], [args.model] if args.model else []
    for output in args.out, args.plot:
        check_not_input(output, inputs, models, args.evidence, quotes_rows=False)
    backends.check_name(args.backend)
    with on_threads(max(args.thread_counts or [container.threads()])), ExitStack() as files:
        if args.model and not _asks_for_layers(args):
            _serving(args, files)
        elif given := [name for name in _ONLY_FOR_SERVING if vars(args)[name]]:
            raise ImkernError(
                f"--{given[0].replace('_', '-')} is for a MODEL as it is served. Give one, and no "
                "option for layers or connections."
            )
        elif args.compare:
            changes = comparison.compare(*args.compare)
            _show(args, changes, comparison.document(changes))
        else:
            _layers(args, files)
    return 0


def _asks_for_connections(args: argparse.Namespace) -> bool:
    return bool(args.preset or options.connection_changes(args))


def _asks_for_layers(args: argparse.Namespace) -> bool:
    fixed = args.full, args.lengths, args.mode == "training", args.dtype, args.recompute is not None
    return any(fixed) or _asks_for_connections(args)


def _show(args: argparse.Namespace, record: object, document: Document) -> None:
    options.show(args, record, terminal.render(document))
    if args.out:
        write_json(args.out, record)


def _serving(args: argparse.Namespace, files: ExitStack) -> None:
    from imkern.tools.bench.serving import contenders, report, sweep
    from imkern.tools.bench.serving.profile import profile
    from imkern.tools.bench.serving.traffic import Traffic

    sizes, runtimes = args.batch_sizes or _BATCH_SIZES, args.contenders or [OURS]
    _check_serving_options(args, sizes, runtimes)
    saved = answering.prompted_model(folder := options.folder(args), args, ALONE)
    certificate = certificates.certificate_to_check(args, folder)
    asked = answering.zero_shot(saved, args)
    source = answering.as_file(args.text, files) if args.text else built_in_rows()
    columns = answering.columns(asked, args) if args.text else None
    rows = stream_rows(source, columns, alias=answering.alias(args.text), labels="ignored")
    traffic = Traffic.drawn((row.text for row in rows), asked)
    if max(sizes) > (count := len(traffic.texts)):
        options.notify(f"The largest batch is cut to {count}, since there are no more texts.")
    sizes = sorted({min(size, count) for size in sizes})

    def serve(precision: str | None) -> TextModel:
        model, _ = ready(saved, precision, args.backend, certificate, always_rows=bool(args.verify))
        return answering.zero_shot(model, args)

    field = contenders.Field(asked, args.backend, args.precision)
    entered = field.ours(serve) if OURS in runtimes else []
    entered += field.rivals([name for name in runtimes if name != OURS], folder, traffic, files)
    threads = sorted({*(args.thread_counts or [container.threads()])})
    settings = sweep.settings_of(entered, field.reference, traffic, threads, sizes)
    max_changed = _MAX_CHANGED if args.max_changed is None else args.max_changed
    limits = sweep.Limits((args.budget or _BUDGET_MS) / 1000, max_changed)
    sweep.measure(settings, traffic, limits, args.rounds, args.seconds)
    profiled = None
    if args.profile:
        own = [setting for setting in settings if setting.contender.runtime == OURS]
        chosen = sweep.best(own, limits) or own[0]
        profiled = chosen, profile(chosen, traffic, args.seconds)
    named = answering.alias(args.text) or args.text or "the built-in sentences"
    results = report.Results(
        args.model, named, traffic, settings, limits, field.exact, field.left_out, profiled
    )
    _show(args, report.record(results), report.document(results))
    if args.plot:
        report.plot(results, args.plot)


def _check_serving_options(
    args: argparse.Namespace, sizes: Sequence[int], runtimes: Sequence[str]
) -> None:
    from imkern.tools.bench.serving.traffic import MOST_TEXTS

    if args.budget is not None and not 0 < args.budget < math.inf:
        raise ImkernError(f"--budget {args.budget} must be a number of milliseconds above 0.")
    if args.max_changed is not None and not 0 <= args.max_changed <= 1:
        raise ImkernError(f"--max-changed {args.max_changed:g} must be a share, such as 1%.")
    if max(sizes) > MOST_TEXTS:
        raise ImkernError(f"A batch of {max(sizes)} is past the benchmark's limit of {MOST_TEXTS}.")
    if args.profile and OURS not in runtimes:
        raise ImkernError(f"--profile is of imkern's operations. Add {OURS} to --contenders.")
    if args.plot:
        plots.check_kind(args.plot)


def _workloads(args: argparse.Namespace) -> list["Workload"]:
    from imkern.tools.bench.cases import Workload, standard_workloads

    if not (args.batch_sizes or args.lengths):
        workloads = standard_workloads(full=args.full)
    elif args.full:
        raise ImkernError("--full sizes the standard cases: leave out --batch-sizes and --lengths.")
    else:
        grid = product((False, True), args.batch_sizes or [1], args.lengths or [None])
        workloads = [Workload(*point) for point in grid]
    return [w for w in workloads if args.mode is None or w.training == (args.mode == "training")]


def _layers(args: argparse.Namespace, files: ExitStack) -> None:
    from imkern.on_transformers import loading
    from imkern.tools.bench import cases, report
    from imkern.tools.bench.contenders import BenchOptions
    from imkern.tools.bench.run import run_cases

    if len(args.precision or ()) > 1 or len(args.thread_counts or ()) > 1:
        raise ImkernError(
            "Layers are timed in one --precision, and with one number of --threads. To compare "
            "several, give a MODEL and no option for layers or connections."
        )
    workloads, columns = _workloads(args), options.columns(args)
    source = answering.as_file(args.text, files) if args.text else built_in_rows()
    needed = min(max(w.batch_size * (w.length or 1) for w in workloads), cases.MAX_TOKENS)
    texts = first_texts(source, replace(columns, tasks=columns.tasks or ("all",)), needed)
    device, dtype = backends.find_device(args.device), options.DTYPES[args.dtype or "fp32"]
    folder = Folder.open(args.model or options.DEFAULT_MODEL, args.revision)
    model, tokenizer, saved = loading.load_encoder(folder, dtype.in_torch, device)
    as_it_is = args.model and not (saved or _asks_for_connections(args))
    config = IMConfig(steps=0) if as_it_is else options.connection_config(args, saved)
    limit = min(limit := position_limit(model), args.max_length or limit)
    batches = [cases.make_case(w, tokenizer, texts, limit, device) for w in workloads]
    (precision,) = args.precision or [None]
    settings = BenchOptions(
        config, args.backend, args.recompute, args.rounds, args.seconds, precision
    )
    record = run_cases(model, batches, settings)
    if not any((args.model, _asks_for_connections(args), args.batch_sizes, args.lengths)):
        # The recipe has no unrolled gradient loop, so one is timed as well.
        modes = dict.fromkeys(w.training for w in workloads)
        short = [cases.Workload(training, _UNROLLED_TEXTS, None) for training in modes]
        limit = min(limit, _UNROLLED_LENGTH)
        batches = [cases.make_case(w, tokenizer, texts, limit, device) for w in short]
        unrolled = replace(settings, config=PRESETS["polyak"])
        record["unrolled"] = run_cases(model, batches, unrolled, with_stock=False)
    _show(args, record, report.document(record))
