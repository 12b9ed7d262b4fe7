"""Showing a report, for a command that writes no folder for its page to lie in."""

import argparse
from pathlib import Path

from imkern.cli import options
from imkern.tools.reports import html, terminal
from imkern.tools.reports.document import Document


def _page(text: str) -> Path:
    if not text.lower().endswith(".html"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .html")
    return Path(text)


def add_report_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", type=_page, metavar="FILE", help="the full report, as .html")


def show(args: argparse.Namespace, record: object, document: Document) -> None:
    where = "--report FILE.html writes the full report."
    if args.report:
        html.write(document, args.report)
        where = f"The full report is {args.report}."
    options.show(args, record, terminal.render(document))
    options.notify(where)
