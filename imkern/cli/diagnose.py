"""Find out whether the inner loop converges on a model, and which setting to use."""

import argparse
from pathlib import Path

from imkern.cli import options, reports
from imkern.cli.outputs import check_not_input
from imkern.runtime.backends import find_device
from imkern.runtime.data.rows import built_in_rows, first_texts
from imkern.tools import plots


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="texts (default: built-in sentences)")
    options.add_count(parser, "--rows", "how many of the first to use", 4)
    add("--plot", type=Path, metavar="FILE", help="draw the results: a .png, .svg or .pdf")
    reports.add_report_option(parser)
    options.add_connection_options(parser)
    options.add_column_options(parser)
    options.add_execution_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plots.check_kind(args.plot)
    for output in args.plot, args.report:
        check_not_input(output, [args.data], [args.model], quotes_rows=False)

    import torch

    from imkern.on_transformers import loading, patch
    from imkern.tools.diagnosis import diagnose, report

    diagnose.check_rows(args.rows)
    texts = first_texts(args.data or built_in_rows(), options.columns(args), args.rows)
    device = find_device(args.device)
    model, tokenizer, saved = loading.load_encoder(options.folder(args), torch.float32, device)
    if saved:
        patch.apply(model, saved, args.backend)
    config = options.connection_config(args, saved)
    found = diagnose.examine(model, tokenizer, texts, config, args.backend)
    if args.plot:
        found.plot(args.plot)
    reports.show(args, found.report, report.document(found.report))
    return 0
