"""The `imkern` command. Nothing here imports torch until a command runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

import imkern
from imkern.cli import options
from imkern.errors import ImkernError, advising_installs
from imkern.runtime import container, display

# Each is a module here, whose docstring is its summary.
_NAMES = (
    "bench harden train eval predict diagnose study repair verify revert serve export build doctor"
)
_COMMANDS = {name: import_module(f"imkern.cli.{name}") for name in _NAMES.split()}


def _is_expected(error: Exception) -> bool:
    """Whether the user can put it right. Any other error is our bug, and keeps its traceback."""
    if isinstance(error, RuntimeError):
        kind = type(error)
        return kind.__module__.startswith("imkern.") or kind.__name__ == "OutOfMemoryError"
    return isinstance(error, ImkernError | OSError)


def _quieten_transformers() -> None:
    """Turns off its bars and its report of missing weights, which the commands check themselves."""
    if transformers := sys.modules.get("transformers"):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    else:  # which it reads if it is imported
        os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="imkern", description=imkern.__doc__)
    parser.add_argument("--version", action="version", version=f"imkern {imkern.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print JSON instead of the table")
        threads = "on the CPU (default: one for each core, within a container's quota)"
        add_threads = partial(command.add_argument, "--threads", help=threads)
        if name == "bench":  # which sets each of several itself
            add_threads(dest="thread_counts", type=options.thread_counts, metavar="N,N")
        else:
            add_threads(type=options.thread_count, metavar="N")
        command.set_defaults(run=module.run, threads=None)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whatever the locale, as in the files
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    _quieten_transformers()
    if count := args.threads or container.quota_to_follow():
        container.use_threads(count)
    try:
        with advising_installs():
            status: int = args.run(args)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if not _is_expected(error):
            raise
        print("imkern:", display.printable(error, keep="\n"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("imkern: interrupted", file=sys.stderr)
        return 130
    return status
