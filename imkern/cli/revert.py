"""Undo a folder's latest repair exactly, or list its repairs."""

import argparse
from pathlib import Path

from imkern.cli import certificates, options, outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --out of a repair")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder for the earlier model"
    )
    action.add_argument("--list", action="store_true", help="change nothing, and list the repairs")
    certificates.add_guard_options(parser, dropping=False)


def run(args: argparse.Namespace) -> int:
    if args.out:
        outputs.check_new_folder(args.out, args.folder)

    from imkern.warp import folder

    if args.list:
        listed = folder.saved_listing(args.folder)
        options.show(args, listed, folder.table(listed))
        return 0
    options.quieten_transformers()
    options.notify(f"Reverting the latest repair of {args.folder}.")
    left, notices = folder.revert(
        args.folder, args.out, *certificates.evidence_places(args, args.folder)
    )
    for notice in notices:
        options.notify(notice)
    rest = f"Its repairs:\n{folder.table(left)}" if left["repairs"] else "It lists no repairs."
    options.show(args, left, f"Wrote {args.out}. {rest}")
    return 0
