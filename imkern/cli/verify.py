"""Check a repaired model's certificate again, from its files alone."""

import argparse

from imkern import text
from imkern.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --out of a repair")
    options.add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    from imkern.warp.certify.verify import verify

    options.quieten_transformers()
    found = verify(args.folder, args.device)
    if problems := [text.printable(problem) for problem in found["problems"]]:
        words = "The certificate does not hold:\n  " + text.some(problems, 20, "\n  ")
    else:
        words = (
            f"The certificate holds for all {found['rows']} rows. "
            f"The closest is {found['least_slack']:.3g} above its margin."
        )
    options.show(args, found | {"holds": not problems}, words)
    return 1 if problems else 0
