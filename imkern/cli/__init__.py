"""The `imkern` command. Nothing here imports torch until a command runs."""

import argparse
import sys
from collections.abc import Sequence

import imkern
from imkern.cli import bench, build, doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="imkern", description=imkern.__doc__)
    parser.add_argument("--version", action="version", version=f"imkern {imkern.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {"bench": bench, "build": build, "doctor": doctor}.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print JSON instead of the table")
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        status: int = args.run(args)
    except (OSError, RuntimeError, ValueError) as error:
        # A message can quote a user's file, whose control characters must not reach a terminal.
        text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(error))
        print(f"imkern: {text}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("imkern: interrupted", file=sys.stderr)
        return 130
    return status
