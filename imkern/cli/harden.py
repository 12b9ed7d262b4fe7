"""Make a classifier harder to fool, and measure it by a fresh attack. Run it again to resume."""

import argparse
from pathlib import Path

from imkern.cli import options, processes
from imkern.solvers.config import IMConfig
from imkern.tasks.hardening.settings import CERTIFIED, COSTS, TRAINING_ROWS, Hardening

UNREPAIRED = 3  # the exit status
_PLAIN = (
    "max_cost rows epochs learning_rate attack certify queries seed precision spelling training"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a trained classifier: a hub name or a folder")
    add("data", metavar="DATA", help="texts, with labels or without")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to resume")
    add("--holdout", metavar="FILE", help="rows to judge on (default: a fifth, up to 1,000)")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("stages").add_argument
    add("--no-spelling", dest="spelling", action="store_false")
    add("--no-training", dest="training", action="store_false")
    add("--im", action="store_true", help="also try training with the recipe's IM connections")
    add("--must-hold", metavar="FILE", help="labelled rows that a final repair makes right")
    add("--cover", default="typos", metavar="typos,synonyms|none", help="(default: typos)")
    add(
        "--max-cost",
        type=float,
        metavar="POINTS",
        help=f"of clean accuracy, in all (default: {COSTS[True]:g}; no labels, {COSTS[False]:g})",
    )
    add(
        "--rows",
        type=options.count,
        default=TRAINING_ROWS,
        help="to train on (default: %(default)s)",
    )
    add("--epochs", type=options.count, help="(default: 1, and more for few rows)")
    add("--learning-rate", type=float, help="AdamW's (default: 3e-5 at BERT-base's width)")
    options.add_attack_options(parser, CERTIFIED)
    options.add_data_options(parser)
    options.add_precision_option(options.add_training_machine_options(parser))


def run(args: argparse.Namespace) -> int:
    from imkern.tasks.hardening import report
    from imkern.tasks.hardening.harden import harden_into
    from imkern.tasks.hardening.run import Run
    from imkern.warp.cover import kinds_of

    settings = Hardening(
        connections=IMConfig.recipe() if args.im else None,
        cover=() if args.cover == "none" else kinds_of(args.cover),
        **{name: getattr(args, name) for name in _PLAIN.split()},
    )
    options.check_outside(args.out, Path(args.model))
    with processes.joined(args) as share:
        classifier = options.classifier(args.model, args, share)
        sources, machine = (args.data, args.holdout, args.must_hold), options.training_machine(args)
        columns = options.columns(args, classifier.classes)
        one = Run(classifier, sources, args.synonyms, settings, machine, columns, args.label_map)
        record = harden_into(args.out, one, not share.rank)
        options.show(args, record, report.summary(record))
        options.notify(f"Wrote {args.out}. Open its {report.PAGE}, which holds some rows' text.")
    return UNREPAIRED if record["repair"] not in (None, "repaired") and not share.rank else 0
