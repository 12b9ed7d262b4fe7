"""Compare models on clean and attacked texts, with intervals and a paired test."""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from imkern.cli import options, processes, reports
from imkern.cli.outputs import check_not_input
from imkern.errors import ImkernError
from imkern.runtime.certificates.served import mismatches, uncovered
from imkern.runtime.certificates.stored import published
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.rows import Row, stream_rows
from imkern.runtime.folders.folder import Folder
from imkern.runtime.loading import as_served
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.shards import Shard
from imkern.runtime.reading import read_classifier
from imkern.runtime.storage.files import staged_text
from imkern.tools import plots
from imkern.tools.evaluation.limits import FALSE_POSITIVES, check_limits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="hub names or folders")
    add("--revision", action="append", default=[], help="one for each hub name, in their order")
    add("data", metavar="DATA", help="labelled rows, AdvGLUE's JSON or a TextAttack log")
    add("--adversarial", metavar="FILE", help="AdvGLUE's JSON or a TextAttack log, beside DATA")
    options.add_attack_options(parser, certified=0)
    add("--seed", type=int, default=0, help="for choosing the rows to attack, and their typos")
    add("--plot", type=Path, metavar="FILE", help="the accuracies, as a .png, .svg or .pdf")
    add("--predictions", type=Path, metavar="FILE", help="write each row's as JSON Lines")
    add("--mistakes", type=Path, metavar="FILE", help="write the wrong rows, as a .jsonl to repair")
    add(
        "--with-attacks",
        action="store_true",
        help="those include attacked texts: check their labels",
    )
    reports.add_report_option(parser)
    options.add_keep_option(parser)
    options.add_data_options(parser)
    options.add_precision_option(options.add_execution_options(parser), options.SERVED_PRECISION)


def _check(args: argparse.Namespace) -> None:
    check_limits(args.attack, args.certify, args.queries)
    options.check_flag_options(args)
    if args.plot:
        plots.check_kind(args.plot)
    for output in args.predictions, args.mistakes, args.plot, args.report:
        sources = args.data, args.adversarial, args.synonyms
        check_not_input(output, sources, args.models, quotes_rows=output is not args.plot)
    if args.mistakes and args.mistakes.suffix.lower() != ".jsonl":
        raise ImkernError(f"--mistakes {args.mistakes} must end in .jsonl.")
    if args.mistakes and args.predictions and args.mistakes.resolve() == args.predictions.resolve():
        raise ImkernError(f"--mistakes and --predictions are both {args.mistakes}. Give two files.")
    if args.with_attacks and not args.mistakes:
        raise ImkernError("--with-attacks is for --mistakes. Add that, or leave it out.")
    if args.keep_columns and not (args.predictions or args.mistakes):
        raise ImkernError("--keep-columns is for --predictions or --mistakes. Add one of them.")


def run(args: argparse.Namespace) -> int:
    _check(args)
    with processes.joined(args) as shard:
        _evaluate(args, shard)
    return 0


def _models(args: argparse.Namespace) -> list[tuple[str, Folder]]:
    """Each model's folder, with the name that the report gives it."""
    hub = [index for index, name in enumerate(args.models) if not Path(name).is_dir()]
    if args.revision and len(args.revision) != len(hub):
        raise ImkernError(
            f"--revision is given {len(args.revision)} times, and {len(hub)} of the models are hub "
            "names. Give it once for each of those, in their order."
        )
    revisions = dict(zip(hub, args.revision, strict=False))
    found = []
    for index, name in enumerate(args.models):
        revision = revisions.get(index)
        title = name if revision is None else f"{name}@{revision}"
        found.append((title, Folder.open(name, revision)))
    return found


def _frozen(folder: Folder, args: argparse.Namespace, shard: Shard) -> Classifier:
    """Measuring another setting is no fault, so a certificate that lacks it gets a notice."""
    classifier = options.model(read_classifier, folder, args, shard)
    frozen = as_served(classifier, args.precision, args.backend, certificate := published(folder))
    if certificate:
        reasons = [*mismatches(certificate, classifier)]
        if args.precision and (lacking := uncovered(certificate, frozen)):
            reasons.append(lacking)
        if reasons:
            options.notify(f"The certificate of {folder} may not hold here. {' '.join(reasons)}")
    return frozen


def _clean(source: str, columns: Columns) -> Iterator[Row]:
    for row in stream_rows(source, columns):
        if row.original or not row.attack:
            yield row._replace(text=row.original or row.text)


def _evaluate(args: argparse.Namespace, shard: Shard) -> None:
    from imkern.runtime.data.synonyms import Thesaurus
    from imkern.tools.evaluation import report
    from imkern.tools.evaluation.attack import Threat
    from imkern.tools.evaluation.lines import Lines
    from imkern.tools.evaluation.scoring import Evaluation, count_rows
    from imkern.tools.evaluation.thresholds import at_rate, flagged_class

    threat = Threat(Thesaurus(args.synonyms), queries=args.queries, seed=args.seed)
    names, folders = zip(*_models(args), strict=True)
    classifiers = [_frozen(folder, args, shard) for folder in folders]
    heads = [classifier.head for classifier in classifiers]
    if len(kinds := dict.fromkeys(head.kind for head in heads)) > 1:
        raise ImkernError(f"These models have different heads, and cannot be compared: {[*kinds]}.")
    columns = heads[0].reading(options.columns(args, heads[0].classes))
    # An attack's file seldom has the columns of the data, and its rows then get null for them.
    sources = [(args.data, columns)]
    if args.adversarial:
        sources.append((args.adversarial, replace(columns, must_keep=False)))
    left_out: list[Counter[str]] = [Counter() for _ in sources]
    totals = [
        count_rows(stream_rows(source, own, left_out=counter), classifiers)
        for (source, own), counter in zip(sources, left_out, strict=True)
    ]
    columns = replace(options.quietly(columns), must_keep=False)
    flag, flagged = None, None
    if args.flag is not None:
        flagged, rate = flagged_class(heads[0], args.flag), args.false_positives or FALSE_POSITIVES
        found = [
            at_rate(model, args.flag, _clean(args.data, columns), rate) for model in classifiers
        ]
        classifiers, figures = map(list, zip(*found, strict=True))
        flag = {"label": heads[0].names[flagged], "false_positives": rate, "models": figures}
    with ExitStack() as stack:
        paths = (None, None) if shard.rank else (args.predictions, args.mistakes)
        files = [path and stack.enter_context(staged_text(path)) for path in paths]
        lines = Lines(heads, columns.keep, files[0], files[1], args.with_attacks)
        evaluation = Evaluation(
            classifiers, max(args.attack, args.certify), args.seed, lines, flagged
        )
        evaluation.score(stream_rows(args.data, columns), totals[0])
        if args.adversarial:
            given = (
                row if row.attack or row.task else row._replace(attack="given")
                for row in stream_rows(args.adversarial, columns)
            )
            evaluation.score(given, totals[1], sample=False)
        evaluation.attack(threat, args.attack)
        evaluation.certify(args.certify)
        record = evaluation.record(names)
    record |= {"left_out": dict(sum(left_out, Counter())), "flag": flag}
    if shard.rank:
        return
    if args.plot:
        report.plot(record, args.plot)
    reports.show(args, record, report.document(record))
    if args.mistakes:
        attacked = (
            "Check the attacked texts' labels" if args.with_attacks else "None is an attacked text"
        )
        options.notify(f"Wrote {args.mistakes}. Mistakes: {lines.mistakes:,}. {attacked}.")
