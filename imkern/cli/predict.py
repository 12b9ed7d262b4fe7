"""Label or embed the rows of a file, or of standard input."""

import argparse
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

from imkern.cli import answering, certificates, options, processes
from imkern.cli.answer_files import AS_TEXT, AS_VECTORS, Answers, as_json, as_table
from imkern.cli.outputs import check_not_input
from imkern.errors import ImkernError
from imkern.runtime.data.results import kept_names
from imkern.runtime.data.rows import Row, stream_rows
from imkern.runtime.loading import ready
from imkern.runtime.predict.heads import Answer
from imkern.runtime.predict.shards import Shard
from imkern.runtime.predict.tagger import ENTITIES
from imkern.runtime.predict.text_model import TRUNCATED, TextModel
from imkern.runtime.predict.vectors import Vectors
from imkern.runtime.storage.files import staged, staged_text

_READ = "read_as"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model_argument(parser)
    add("data", nargs="?", default="-", metavar="DATA", help="(default: standard input)")
    kinds = "a .csv or a .jsonl, or for vectors a .npy or a .parquet"
    add("--out", type=Path, metavar="FILE", help=f"write {kinds}, instead of printing")
    add("--explain", action="store_true", help="add each text as it was read, after spelling")
    options.add_keep_option(parser)
    answering.add_options(parser)
    options.add_precision_option(options.add_execution_options(parser), options.SERVED_PRECISION)


def run(args: argparse.Namespace) -> int:

    kind = args.out and args.out.suffix.lower()
    check_not_input(args.out, [args.data], [args.model], args.evidence)
    if args.out and kind not in AS_TEXT | AS_VECTORS:
        raise ImkernError(f"--out {args.out} must end in {', '.join(AS_TEXT | AS_VECTORS)}.")
    if kind == ".npy" and (args.keep_columns or args.explain):
        raise ImkernError("A .npy holds the vectors alone. For more columns, write a .parquet.")
    with processes.joined(args) as shard, ExitStack() as stack:
        if args.data == "-" and shard.count > 1:
            raise ImkernError("Several processes cannot share standard input. Give a file.")
        model = _model(args, shard)
        if kind in AS_VECTORS and not isinstance(model.head, Vectors):
            raise ImkernError(f"A {kind} is for an embedder. Write a {' or '.join(AS_TEXT)}.")
        answers = _answers(model, answering.as_file(args.data, stack), args)
        if shard.rank:
            deque(answers.rows, maxlen=0)
        elif kind in AS_VECTORS:
            AS_VECTORS[kind](answers, stack.enter_context(staged(args.out)))
        elif args.out:
            AS_TEXT[kind](answers, stack.enter_context(staged_text(args.out)))
        else:
            (as_json if args.json else as_table)(answers, sys.stdout)
    return 0


def _model(args: argparse.Namespace, shard: Shard) -> TextModel:

    model = answering.prompted_model(folder := options.folder(args), args, shard)
    certificate = certificates.certificate_to_check(args, folder)
    model, _ = ready(
        model, args.precision, args.backend, certificate, always_rows=bool(args.verify)
    )
    return answering.zero_shot(model, args)


def _answers(model: TextModel, source: str | Path, args: argparse.Namespace) -> Answers:
    """Checks every row, and answers the first, so that nothing is written if either fails."""

    columns, alias = answering.columns(model, args), answering.alias(args.data)
    columns = replace(columns, by_position=bool(args.out) and args.out.suffix.lower() == ".npy")
    total, sizes, types = 0, set[int](), [set[type]() for _ in columns.keep]
    for row in stream_rows(source, columns, alias=alias, labels="ignored"):
        total += 1
        sizes.add(len(row.text))
        for seen, cell in zip(types, row.kept, strict=True):
            seen.add(object if isinstance(cell, int) and abs(cell) > 2**53 else type(cell))
    rows = stream_rows(source, options.quietly(columns), labels="ignored")
    first = next(found := _answered(model, rows, total, args.explain))
    texts = [name for size in sorted(sizes) for name in model.head.fields(("",) * size)]
    last = [name for name in (TRUNCATED, ENTITIES, _READ) if name in first[0]]
    own = [name for name in first[0] if name not in (*texts, *last)]
    kept = kept_names(columns.keep, [*own, *texts, *model.head.fields(("", "")), *last])
    return Answers(
        (answer | dict(zip(kept, cells, strict=True)) for answer, cells in chain([first], found)),
        total,
        [*own, *texts, *kept, *last],
        dict(zip(kept, types, strict=True)),
    )


def _answered(
    model: TextModel, rows: Iterable[Row], total: int, explain: bool
) -> Iterator[tuple[Answer, Sequence[object]]]:
    """Each row's answer, and its kept cells."""
    from imkern.runtime.progress import progress_bar

    truncated = 0
    with progress_bar("Predicting", total) as bar:
        for group in model.groups(rows):
            answers = model.answers([row.text for row in group], bar.update)
            truncated += sum(answer[TRUNCATED] for answer in answers)
            bar.clear()
            for row, answer in zip(group, answers, strict=True):
                if explain:
                    read = [*map(model.encoder.tokenizer.as_read, row.text)]
                    answer[_READ] = read if len(read) > 1 else read[0]
                yield answer, row.kept
    if truncated:
        options.notify(model.truncation_notice(truncated))
