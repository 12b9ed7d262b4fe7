"""Fine-tune over a grid and tabulate the results. Run it again to resume, or to share the work."""

import argparse
from pathlib import Path

from imkern.cli import options
from imkern.errors import ImkernError
from imkern.tools.reports import terminal
from imkern.tools.study.grid import SUPPLIED, read_grid


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("grid", metavar="GRID", help=f"a TOML file, or one that is supplied: {', '.join(SUPPLIED)}")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="TASK/train.tsv, TASK/dev.tsv, advglue/dev_ann.json",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="for the runs and the report")
    add("--report-only", action="store_true", help="tabulate the finished runs, and start none")
    options.add_reading_options(parser)
    options.add_training_machine_options(parser)


def run(args: argparse.Namespace) -> int:
    tables = read_grid(args.grid)
    if not (args.data or args.report_only):
        raise ImkernError("--data is needed: the folder that holds each task's files.")

    from imkern.tools.study import report, runner

    if not args.report_only:
        cells = sorted(
            (cell for cells in tables.values() for cell in cells),
            key=lambda cell: cell.training.seed,  # so that a study cut short has every line
        )
        machine = options.training_machine(args)
        runner.run_cells(cells, args.data, args.out, machine, options.skipping(args))
    record = report.tabulate(tables, args.out)
    report.write(record, args.out)
    options.show(args, record, terminal.render(report.document(record)))
    options.notify(f"The full report is {args.out / report.PAGE}.")
    return 0
