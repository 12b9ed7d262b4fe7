"""Options that several commands share."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imkern.errors import ImkernError
from imkern.runtime.arrays import DType
from imkern.runtime.backends import default_device, find_device
from imkern.runtime.data.attack_logs import tasks_for
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.labels import Classes
from imkern.runtime.display import as_json, printable
from imkern.runtime.engine import ALL_PRECISIONS
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict.shards import Shard
from imkern.runtime.predict.text_model import AnyModel
from imkern.runtime.solvers.config import CHOICES, PRESETS, IMConfig
from imkern.tools.evaluation.limits import QUERIES, ROWS, check_rate

if TYPE_CHECKING:
    from imkern.tools.training.machine import Machine

Group = argparse._ActionsContainer  # a parser, or a group of its options
DEFAULT_MODEL = "google-bert/bert-base-uncased"
DTYPES = {"fp32": DType.FLOAT32, "bf16": DType.BFLOAT16, "fp16": DType.FLOAT16}
SERVED_PRECISION = "the model's own, or on a GPU 16 bits if a check against fp32 passes"
_MOST_THREADS = 4096
_NUMBERS = {"steps": int, "lr": float, "step_size": float, "tol": float}


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def share(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def thread_count(text: str) -> int:
    if (threads := count(text)) > _MOST_THREADS:
        raise argparse.ArgumentTypeError(f"{threads} must be at most {_MOST_THREADS}")
    return threads


def thread_counts(text: str) -> list[int]:
    return [thread_count(part) for part in text.split(",")]


def numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def names(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(","))


def choices(known: Sequence[str]) -> Callable[[str], list[str]]:
    """The type of an option that takes several of these, with commas between them."""

    def chosen(text: str) -> list[str]:
        if unknown := [name for name in names(text.lower()) if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} must be one of {', '.join(known)}")
        return [*dict.fromkeys(names(text.lower()))]

    return chosen


def encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} must be one such as cp1252 or utf-16") from None
    return text


def label_map(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in names(text)]
    if not all(theirs and ours for theirs, _, ours in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} must be like negative=LABEL_0,positive=LABEL_1")
    return {theirs.strip(): ours.strip() for theirs, _, ours in pairs}


def add_model_argument(
    parser: argparse.ArgumentParser,
    default: str | None = None,
    meaning: str = "a hub name or a folder",
    *,
    optional: bool = False,
) -> None:
    spare: dict[str, Any] = {"nargs": "?", "default": default} if default or optional else {}
    parser.add_argument("model", metavar="MODEL", help=meaning, **spare)
    parser.add_argument("--revision", help="of a hub name: a branch, a tag or a commit")


def folder(args: argparse.Namespace) -> Folder:
    """Each call asks the hub which commit is meant, so a command calls it once."""
    return Folder.open(args.model, args.revision)


def add_count(group: Group, flag: str, meaning: str, default: int | None = None) -> None:
    """Adds an option that takes a whole number, 1 or more. Its help gives any default."""
    meaning += f" (default: {default})" if default else ""
    group.add_argument(flag, type=count, default=default, metavar="N", help=meaning)


def add_connection_options(
    parser: argparse.ArgumentParser,
    start: str = "They change a saved model's own, or IMConfig(). With none, it is the recipe.",
) -> None:
    group = parser.add_argument_group("IM connection", f"As in IMConfig. {start}")
    group.add_argument("--preset", choices=PRESETS)
    group.add_argument("--layers", type=numbers, metavar="N,N", help="counting from 0")
    for name, kind in _NUMBERS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind)
    for name, choices in CHOICES.items():
        group.add_argument(f"--{name}", choices=choices)


def connection_changes(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("layers", *_NUMBERS, *CHOICES)}
    return {name: value for name, value in options.items() if value is not None}


def connection_config(args: argparse.Namespace, saved: IMConfig | None) -> IMConfig:
    given = connection_changes(args)
    unsaved = IMConfig() if given else IMConfig.recipe()
    return replace(PRESETS[args.preset] if args.preset else saved or unsaved, **given)


def add_column_options(parser: argparse.ArgumentParser) -> Group:
    group = parser.add_argument_group("data", "Columns with the usual names need none of these.")
    add = group.add_argument
    for name in ("text", "pair", "label"):
        add(f"--{name}-column", action="append", default=[], metavar="NAME")
    add("--header", type=names, default=(), metavar="NAME,NAME", help="for a file that has none")
    tasks = "of AdvGLUE (default: those with the model's labels)"
    add("--task", type=names, default=(), help=tasks)
    add_reading_options(group)
    return group


def add_reading_options(group: Group) -> None:
    group.add_argument("--encoding", type=encoding, help="of text files (default: by their bytes)")
    group.add_argument(
        "--skip-bad-rows", action="store_true", help="list and count them, instead of stopping"
    )


def add_keep_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep-columns",
        type=names,
        action="extend",
        default=[],
        metavar="NAME,NAME",
        help="copy these into each row that is written",
    )


def notify(message: str) -> None:
    print(printable(message), file=sys.stderr)


def skipping(args: argparse.Namespace) -> Columns:
    """The usual columns, read as --encoding and --skip-bad-rows say."""
    return Columns(
        encoding=args.encoding,
        skip_bad_rows=args.skip_bad_rows,
        notify=notify,
        options=tuple(vars(args)),
    )


def quietly(columns: Columns) -> Columns:
    """The same columns without notices, for a second pass over the same rows."""
    return replace(columns, notify=lambda message: None)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = add_column_options(parser).add_argument
    add("--label-map", type=label_map, metavar="A=B,C=D", help="from your labels to the model's")
    add("--max-length", type=count, metavar="TOKENS", help="(default: the model's)")


def columns(args: argparse.Namespace, classes: Classes | None = None) -> Columns:
    tasks = tuple(task.lower().replace("sst-2", "sst2") for task in args.task)
    tasks = tasks or (tasks_for(classes) if classes else ())
    mapped = getattr(args, "label_map", None) or {}
    return replace(
        skipping(args),
        text=tuple(args.text_column),
        pair=tuple(args.pair_column),
        label=tuple(args.label_column),
        header=args.header,
        tasks=tasks,
        keep=tuple(dict.fromkeys(getattr(args, "keep_columns", ()))),
        classes=(*(classes.names if classes else ()), *mapped, *mapped.values()),
    )


def add_attack_options(parser: argparse.ArgumentParser, certified: int) -> None:
    add = parser.add_argument_group("attack").add_argument
    add("--attack", type=int, default=ROWS, metavar="N", help=f"clean rows (default: {ROWS})")
    add("--queries", type=int, default=QUERIES, help=f"for each row and kind (default: {QUERIES})")
    add("--synonyms", type=Path, metavar="FILE", help="your own, a group on each line")
    add("--flag", metavar="LABEL", help="the one class that must be caught, as in a filter")
    add("--false-positives", type=share, metavar="SHARE", help="of the other rows (default: 1%%)")
    add(
        "--certify",
        type=int,
        nargs="?",
        default=certified,
        const=ROWS,
        metavar="N",
        help=f"rows to try under every single typo (default: {certified}; alone, {ROWS})",
    )


def check_flag_options(args: argparse.Namespace) -> None:
    if args.false_positives is not None:
        check_rate(args.false_positives)
        if args.flag is None:
            raise ImkernError("--false-positives is for a flagged class. Name it with --flag.")


def add_device_option(parser: Group) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_execution_options(parser: argparse.ArgumentParser) -> Group:
    group = parser.add_argument_group("execution")
    add_device_option(group)
    group.add_argument("--backend", default="auto", help="auto, cpu, triton, cuda or torch")
    return group


def add_precision_option(group: Group, default: str = "the model's own") -> None:
    group.add_argument(
        "--precision",
        choices=ALL_PRECISIONS,
        help=f"of the encoder's products (default: {default})",
    )


def add_recompute_option(group: Group) -> None:
    group.add_argument(
        "--recompute",
        action=argparse.BooleanOptionalAction,
        help="activations in the backward pass (default: those that do not fit in memory)",
    )


def add_training_machine_options(parser: argparse.ArgumentParser) -> Group:
    add_recompute_option(group := add_execution_options(parser))
    every = "a checkpoint (default: 120)"
    group.add_argument("--save-every", type=float, default=120, metavar="SECONDS", help=every)
    return group


def training_machine(args: argparse.Namespace, tries_bf16: bool = False) -> "Machine":
    from imkern.tools.training.machine import Machine

    device = find_device(args.device)
    return Machine(device, args.backend, args.recompute, args.save_every, tries_bf16)


def model(
    read: Callable[..., AnyModel],
    folder: Folder,
    args: argparse.Namespace,
    shard: Shard,
    length: int | None = None,
) -> AnyModel:
    """By a function of `runtime.reading`. It cuts texts at --max-length, `length`, or its own."""
    device, length = default_device(args.device), args.max_length or length
    return read(folder, device, args.backend, length, args.label_map).changed(shard=shard)


def show(args: argparse.Namespace, record: object, words: str) -> None:
    print(as_json(record, indent=1) if args.json else words)
