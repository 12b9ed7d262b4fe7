"""Repair a classifier's wrong predictions, with margins that `verify` can check."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path

from imkern.cli import certificates, options, outputs, processes
from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.engine import ALL_PRECISIONS
from imkern.runtime.predict.shards import ALONE, Shard
from imkern.runtime.reading import read_classifier, read_live_classifier
from imkern.tools.costs import COSTS

PARTIAL = 3  # the exit status
_OLDER_COPIES = "Other folders' evidence may still hold those rows. Delete it, or forget there too."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model_argument(parser)
    add("--repair", metavar="FILE", help="rows to get right")
    add("--remain", metavar="FILE", help="rows to keep right, or as they are if unlabelled")
    add("--out", type=Path, metavar="DIR", help="a new folder for the repaired model")
    add("--holdout", metavar="FILE", help="rows on which to measure side effects")
    add("--no-estimate", action="store_true", help="without --holdout, skip the trial repair")
    add("--allow-partial", action="store_true", help=f"certify what can be; exit with {PARTIAL}")
    add(
        "--max-cost",
        type=float,
        metavar="POINTS",
        help=f"of any class's accuracy (default: {COSTS[True]:g}; no labels, {COSTS[False]:g})",
    )
    add("--forget", metavar="FILE", help="rows to take out of the evidence; alone, in place")
    add("--rank-layers", action="store_true", help="repair nothing, and compare the layers")

    add = parser.add_argument_group("wider guarantees").add_argument
    add("--cover", default=(), metavar="typos,synonyms", help="every text one such change away")
    add("--synonyms", type=Path, metavar="FILE", help="your own, a group on each line")
    add("--precision", choices=ALL_PRECISIONS, help="hold in that encoder too; needs no --repair")

    add = parser.add_argument_group("method").add_argument
    add("--layer", help="a Linear's dotted name, or auto (default: the one before the classifier)")
    add("--margin", type=float, default=1.0, help="(default: 1)")
    add("--remain-margin", type=float, help="(default: 0.3, and most of each row's gap)")
    add("--rank", type=options.count, help="of the change (default: full)")
    add("--metric", choices=("whitened", "plain"), default="whitened")
    add("--preprocess", choices=("auto", "always", "never"), default="auto")
    certificates.add_guard_options(parser)
    options.add_data_options(parser)
    options.add_execution_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.out:
        outputs.check_new_folder(args.out, Path(args.model))
    if args.repair is None and args.forget and not args.precision:
        return _forget(args)
    if args.repair is None and (not args.precision or args.cover or args.rank_layers):
        raise ImkernError(
            "--repair is needed: it names a file of rows to get right. Without it, --precision "
            "only certifies a repaired model's rows again."
        )
    if args.out is None and not args.rank_layers:
        raise ImkernError("--out is needed: it names a new folder for the repaired model.")
    with processes.joined(args) as shard:
        return _repair(args, shard)


def _forget(args: argparse.Namespace) -> int:
    if args.remain or args.holdout or args.rank_layers:
        raise ImkernError(
            "--forget alone repairs nothing, so it takes no other rows. Add --repair."
        )

    from imkern.tools.forgetting import forget
    from imkern.tools.warp.forgotten import Forgotten

    classifier = options.model(read_classifier, folder := options.folder(args), args, ALONE)
    rows = Forgotten(
        args.forget, classifier.head.reading(options.columns(args, classifier.classes))
    )
    own, new = certificates.evidence_places(args, folder)
    own = own if args.out else own or next(iter(args.evidence), None)
    found = forget(folder, rows, own, args.out, new)
    lines = [f"Forgot {display.counted(found['found'], 'rows')}. The model is as it was."]
    if found["absent"]:
        lines.append(f"No record had these rows: {display.some(found['absent'])}.")
    if found["lost_covers"]:
        lost = display.counted(found["lost_covers"], "other rows")
        lines.append(f"The cover of {lost} named such a row, and is no longer certified.")
    options.show(args, found, "\n".join([*lines, _OLDER_COPIES]))
    return 0


def _repair(args: argparse.Namespace, shard: Shard) -> int:
    from imkern.runtime.certificates import cover
    from imkern.tools.private_folders import check_both_free
    from imkern.tools.warp import repair
    from imkern.tools.warp.forgotten import Forgotten
    from imkern.tools.warp.history import history_of
    from imkern.tools.warp.options import Options, read_requirements
    from imkern.tools.warp.reports import layers
    from imkern.tools.warp.reports.document import PAGE
    from imkern.tools.warp.solve import ranking

    chosen = Options(**{field.name: getattr(args, field.name) for field in fields(Options)})
    rule = cover.rule_of(args.cover, args.synonyms)
    earlier, evidence = certificates.evidence_places(args, folder := options.folder(args))
    if not (args.rank_layers or shard.rank):
        check_both_free(args.out, evidence)
    classifier = options.model(read_live_classifier, folder, args, shard)
    columns = options.columns(args, classifier.classes)
    if args.rank_layers:
        given = read_requirements(classifier, args.repair, args.remain, chosen, columns)
        if rule:
            cover.cover_rows([row for row in given if row.role == "repair"], rule)
        if not (scores := ranking.rank_layers(classifier, given, chosen)):
            raise ImkernError(f"{layers.NOTHING_SHORT} Give rows that the model gets wrong.")
        options.show(args, {"format": layers.FORMAT, "layers": scores}, layers.ranking(scores))
        return 0
    holdout = args.holdout or (False if args.no_estimate else None)
    forgotten = Forgotten(args.forget, classifier.head.reading(columns)) if args.forget else None
    sources = repair.Sources(args.repair, args.remain, holdout, forgotten, columns)
    history = history_of(classifier.model, earlier, args.drop_guards, folder)
    result = repair.run(classifier, sources, chosen, history, rule)
    if shard.rank:
        return 0  # the first process gives the status, and must not be stopped while it writes
    if result.patch:
        result.save(args.out, evidence=evidence)
    options.show(args, result.report, str(result))
    if result.patch is None:
        why = "costs too much" if result.report["status"] == "refused" else "stalled"
        print(f"imkern: the repair {why}, and nothing was written", file=sys.stderr)
        return 1
    print(file=sys.stderr)
    options.notify(f"Wrote {args.out}. The full report, which quotes rows, is {evidence / PAGE}.")
    if args.forget:
        options.notify(_OLDER_COPIES)
    return 0 if result.success else PARTIAL
