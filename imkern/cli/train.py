"""Fine-tune a classifier, with IM connections or without. Run it again to resume."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from imkern.cli import options
from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.data.rows import read_rows
from imkern.runtime.data.set_aside import default_share
from imkern.runtime.folders.folder import CERTIFICATE
from imkern.tools.reports import terminal
from imkern.tools.training.settings import ADVERSARIES, MAX_ROWS, PLACEMENTS, Training

_NUMBERS = ("rows", "epochs", "batch_size", "micro_batches", "learning_rate", "dropout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, recipe = parser.add_argument, Training()
    options.add_model_argument(parser)
    add("data", metavar="DATA", help="labelled rows")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to resume")
    add("--drop-guards", action="store_true", help="train a repaired model, ending its guarantees")
    add("--stock", action="store_true", help="no IM connections: the result needs no imkern")
    placed = f"(default: {recipe.placement}; all for a --preset)"
    add("--placement", choices=PLACEMENTS, help=placed)
    add(
        "--warm-start",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="of the steps, taken as stock",
    )
    add("--adversary", choices=ADVERSARIES, help="adversarial training")
    add("--synonyms", type=Path, metavar="FILE", help="your own, for --adversary words")
    add(
        "--seeds", "--seed", type=options.numbers, default=[0], metavar="N,N", help="a run for each"
    )

    add = (group := parser.add_argument_group("optimisation")).add_argument
    options.add_count(group, "--rows", "train on a subset that the seed draws")
    add(
        "--set-aside",
        type=options.share,
        metavar="SHARE",
        help="of the rows, for imkern harden to judge on (default: a fifth, up to 2,000 rows)",
    )
    options.add_count(group, "--epochs", "passes over the rows", recipe.epochs)
    options.add_count(group, "--batch-size", "over all processes", recipe.batch_size)
    options.add_count(group, "--micro-batches", "in a batch (default: one a process; 2 on one CPU)")
    add("--learning-rate", type=float, help="AdamW's (default: 5e-5 at BERT-base's width)")
    add("--dropout", type=float, help="(default: the model's)")
    add(
        "--bf16",
        action=argparse.BooleanOptionalAction,
        help="autocast, with fp32 weights (default: where the device has bf16, if a check passes)",
    )
    options.add_connection_options(parser, "They start from the recipe: --preset anderson.")
    options.add_data_options(parser)
    options.add_training_machine_options(parser)


def _settings(args: argparse.Namespace) -> Training:
    recipe = Training()
    try:
        connection = options.connection_config(args, recipe.connection)
    except ImkernError as error:
        hint = " The optimiser's is --learning-rate." if args.lr else ""
        raise ImkernError(f"{error}{hint}") from error
    if args.stock and (args.preset or args.placement or connection != recipe.connection):
        raise ImkernError("--stock trains without IM connections, so leave out their options.")
    if args.synonyms and args.adversary != "words":
        raise ImkernError("--synonyms is for --adversary words. Add that, or leave it out.")
    if args.placement and args.layers:
        raise ImkernError("--placement and --layers both choose the layers. Give one.")
    return Training(
        None if args.stock else connection,
        args.placement or ("all" if args.preset or args.layers or args.stock else recipe.placement),
        args.warm_start,
        args.adversary,
        max_length=args.max_length,
        bf16=bool(args.bf16),
        **{name: getattr(args, name) for name in _NUMBERS},
    )


def _summary(results: list[dict[str, Any]], settings: Training) -> str:
    header = ["folder", "rows", "truncated", "steps", "last epoch's loss", "seconds"]
    lines = [
        [*(run[name] for name in header[:4]), f"{run['loss']:.3f}", f"{run['seconds']:.0f}"]
        for run in results
    ]
    labels = display.printable(display.some(results[0]["labels"], separator=", "))
    facts = f"Labels: {labels}\nConnections: {settings.connection}"
    if precisions := sorted({run["precision"] for run in results if "precision" in run}):
        facts += f"\nProducts: {', '.join(precisions)}"
    if aside := results[0].get("set_aside"):
        facts += f"\nRows set aside, for imkern harden to judge on: {aside:,}"
    return f"{facts}\n\n{terminal.table(header, lines)}"


def run(args: argparse.Namespace) -> int:
    runs = [replace(_settings(args), seed=seed) for seed in dict.fromkeys(args.seeds)]
    rows = read_rows(args.data, options.columns(args), most=MAX_ROWS)

    import torch

    from imkern.tools.training.resuming import recorded_identity
    from imkern.tools.training.run import FORMAT, RECORD, TrainingRun, train_into

    base = options.folder(args)
    if base.file(CERTIFICATE) and not args.drop_guards:
        raise ImkernError(
            f"Training would end the guarantees of {base}, which was repaired. Add --drop-guards, "
            "and then repair the new model with the same rows. imkern harden trains and keeps them."
        )
    results: list[dict[str, Any]] = []
    for settings in runs:
        folder = args.out / f"seed-{settings.seed}" if len(runs) > 1 else args.out
        machine = options.training_machine(args, args.bf16 is None)
        begun = recorded_identity(folder / RECORD, FORMAT)
        usual = begun.get("set_aside", 0.0) if begun or args.rows else default_share(len(rows))
        settings = replace(settings, set_aside=usual if args.set_aside is None else args.set_aside)
        training = TrainingRun(base, rows, settings, machine, args.label_map, args.synonyms, begun)
        results.append(
            {"folder": str(folder), "run": training.identity} | train_into(folder, training)
        )
    if training.processes.rank == 0:
        options.show(args, {"format": 1, "runs": results}, _summary(results, training.settings))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return 0
