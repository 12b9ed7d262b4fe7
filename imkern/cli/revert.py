"""Undo a folder's latest repair exactly, or list its repairs."""

import argparse
from pathlib import Path

from imkern.cli import certificates, options, outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, meaning="the --out of a repair, or its hub name")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder for the earlier model"
    )
    action.add_argument("--list", action="store_true", help="change nothing, and list the repairs")
    certificates.add_guard_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.out:
        outputs.check_new_folder(args.out, Path(args.model))

    from imkern.tools.warp.folder import revert, saved_listing, table

    folder = options.folder(args)
    if args.list:
        listed = saved_listing(folder)
        options.show(args, listed, table(listed))
        return 0
    options.notify(f"Reverting the latest repair of {folder}.")
    earlier, evidence = certificates.evidence_places(args, folder)
    left, notices = revert(folder, args.out, earlier, evidence, args.drop_guards)
    for notice in notices:
        options.notify(notice)
    rest = f"Its repairs:\n{table(left)}" if left["repairs"] else "It lists no repairs."
    options.show(args, left, f"Wrote {args.out}. {rest}")
    return 0
