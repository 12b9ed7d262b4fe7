"""Make a classifier harder to fool, and measure it by a fresh attack. Run it again to resume."""

import argparse
from dataclasses import fields
from pathlib import Path

from imkern.cli import certificates, options, outputs, processes
from imkern.runtime.reading import read_live_classifier
from imkern.runtime.solvers.config import IMConfig
from imkern.tools.costs import COSTS
from imkern.tools.evaluation.limits import FALSE_POSITIVES
from imkern.tools.hardening.settings import CERTIFIED, TRAINING_ROWS, Hardening
from imkern.tools.reports import terminal

UNREPAIRED = 3  # the exit status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model_argument(parser, meaning="a trained classifier: a hub name or a folder")
    add("data", metavar="DATA", help="texts, with labels or without")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to resume")
    add("--holdout", metavar="FILE", help="unseen rows to judge on (default: a part of DATA)")
    add("--seed", type=int, default=0)

    add = (stages := parser.add_argument_group("stages")).add_argument
    add("--no-spelling", dest="spelling", action="store_false")
    add("--keep", type=Path, metavar="FILE", help="words to leave alone, which are published")
    add("--no-training", dest="training", action="store_false")
    add("--im", action="store_true", help="also try training with the recipe's IM connections")
    add("--must-hold", metavar="FILE", help="labelled rows that a final repair makes right")
    add("--cover", default="typos", metavar="typos,synonyms|none", help="(default: typos)")
    add(
        "--max-cost",
        type=float,
        metavar="POINTS",
        help=f"of clean accuracy (default: {COSTS[True]:g}; no labels or --flag, {COSTS[False]:g})",
    )
    options.add_count(stages, "--rows", "to train on", TRAINING_ROWS)
    options.add_count(stages, "--epochs", "(default: 1, and more for few rows)")
    add("--learning-rate", type=float, help="AdamW's (default: 3e-5 at BERT-base's width)")
    add("--no-bf16", dest="bf16", action="store_false", help="train in fp32 on any processor")
    options.add_attack_options(parser, CERTIFIED)
    certificates.add_guard_options(parser)
    options.add_data_options(parser)
    options.add_precision_option(options.add_training_machine_options(parser))


def run(args: argparse.Namespace) -> int:
    from imkern.runtime.certificates.cover import kinds_of
    from imkern.runtime.data.synonyms import read_words
    from imkern.tools.hardening import report
    from imkern.tools.hardening.harden import harden_into
    from imkern.tools.hardening.run import FORMAT, HardeningRun
    from imkern.tools.training.resuming import recorded_identity, resumed_length
    from imkern.tools.warp.history import history_of

    options.check_flag_options(args)
    args.connections = IMConfig.recipe() if args.im else None
    args.cover = () if args.cover == "none" else kinds_of(args.cover)
    args.false_positives = args.false_positives or FALSE_POSITIVES
    args.keep = read_words(args.keep or ())
    settings = Hardening(**{field.name: getattr(args, field.name) for field in fields(Hardening)})
    outputs.check_outside(args.out, Path(args.model))
    with processes.joined(args) as shard:
        earlier, evidence = certificates.evidence_places(args, folder := options.folder(args))
        # Earlier releases kept a run's record in --out, and had another default length.
        length = recorded_identity(args.out / report.FILE, FORMAT).get("max_length")
        length = length or resumed_length(recorded_identity(evidence / report.FILE, FORMAT))
        classifier = options.model(read_live_classifier, folder, args, shard, length)
        hardening = HardeningRun(
            classifier,
            (args.data, args.holdout, args.must_hold),
            args.synonyms,
            settings,
            options.training_machine(args, args.bf16),
            history_of(classifier.model, earlier, args.drop_guards, folder),
            args.drop_guards,
            options.columns(args, classifier.classes),
            args.label_map,
        )
        record = harden_into(args.out, evidence, hardening, not shard.rank)
        options.show(args, record, terminal.render(report.document(record)))
        home = args.out if (args.out / report.PAGE).exists() else evidence
        options.notify(
            f"Wrote {args.out}. The full report, which quotes rows, is {home / report.PAGE}."
        )
    return UNREPAIRED if record["repair"] not in (None, "repaired") and not shard.rank else 0
