"""Time IM connections beside eager autograd, the stock model, onnxruntime and the floor."""

import argparse
import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from imkern.cli import options
from imkern.errors import ImkernError
from imkern.runtime import backends
from imkern.runtime.data.rows import built_in_rows, first_texts
from imkern.runtime.folders.families import position_limit
from imkern.runtime.solvers.config import PRESETS
from imkern.tools.reports import terminal

if TYPE_CHECKING:
    from imkern.tools.bench.cases import Workload

_UNROLLED_TEXTS, _UNROLLED_LENGTH = 2, 32  # eager autograd keeps over 10 MB for each token


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, options.DEFAULT_MODEL)
    add = (work := parser.add_argument_group("work")).add_argument
    add("--full", action="store_true", help="the standard cases at full size: 8 x 128, 32 texts")
    add("--batch-sizes", type=options.counts, metavar="N,N", help="a grid instead of those cases")
    add("--lengths", type=options.counts, metavar="N,N", help="the grid's; else texts as they are")
    add("--mode", choices=("inference", "training"), help="only this one")
    add("--text", type=Path, metavar="FILE", help="your own texts, such as a .txt or a .csv")
    add("--text-column", metavar="NAME", help="the column of --text, if it has an unusual name")
    options.add_count(work, "--rounds", "least timed runs of a case", 1)
    add("--seconds", type=float, default=4, help="time more runs for this long (default: 4)")

    options.add_reading_options(parser)

    group = options.add_execution_options(parser)
    group.add_argument("--dtype", choices=options.DTYPES, default="fp32")
    options.add_precision_option(group, "--dtype")
    options.add_recompute_option(group)
    options.add_connection_options(parser)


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


def run(args: argparse.Namespace) -> int:
    from imkern.on_transformers import loading
    from imkern.tools.bench import cases, report
    from imkern.tools.bench.contenders import BenchOptions
    from imkern.tools.bench.run import run_cases

    if args.text_column and not args.text:
        raise ImkernError("--text-column names a column of --text, which is missing.")
    if not 0 <= args.seconds < math.inf:
        raise ImkernError(f"--seconds {args.seconds} must be a finite number, 0 or more.")
    workloads = _workloads(args)
    columns = replace(
        options.skipping(args), text=(args.text_column,) if args.text_column else (), tasks=("all",)
    )
    needed = max(w.batch_size * (w.length or 1) for w in workloads)
    texts = first_texts(args.text or built_in_rows(), columns, min(needed, cases.MAX_TOKENS))
    backends.check_name(args.backend)
    device = backends.find_device(args.device)
    dtype = options.DTYPES[args.dtype].in_torch
    model, tokenizer, saved = loading.load_encoder(options.folder(args), dtype, device)
    config = options.connection_config(args, saved)
    limit = position_limit(model)
    batches = [cases.make_case(w, tokenizer, texts, limit, device) for w in workloads]
    settings = BenchOptions(
        config, args.backend, args.recompute, args.rounds, args.seconds, args.precision
    )
    record = run_cases(model, batches, settings)
    asked = saved, args.preset, options.connection_changes(args), args.batch_sizes, args.lengths
    if not any(asked):  # the recipe has no unrolled gradient loop, so one is timed as well
        modes = dict.fromkeys(w.training for w in workloads)
        short = [cases.Workload(training, _UNROLLED_TEXTS, None) for training in modes]
        limit = min(limit, _UNROLLED_LENGTH)
        batches = [cases.make_case(w, tokenizer, texts, limit, device) for w in short]
        unrolled = replace(settings, config=PRESETS["polyak"])
        record["unrolled"] = run_cases(model, batches, unrolled, with_stock=False)
    options.show(args, record, terminal.render(report.document(record)))
    return 0
