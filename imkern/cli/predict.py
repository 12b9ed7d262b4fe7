"""Label the rows of a file, or of standard input."""

import argparse
import csv
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from imkern import display, drafts
from imkern.cli import certificates, options, processes
from imkern.cli.outputs import check_not_input
from imkern.data.results import FORMAT, kept_names
from imkern.data.rows import Row, stream_rows
from imkern.errors import ImkernError
from imkern.files import staged_text

if TYPE_CHECKING:
    from imkern.predict.classifier import Classifier
    from imkern.predict.shards import Shard

_READ = "read_as"
Prediction = dict[str, Any]
Writer = Callable[[Iterable[Prediction], TextIO, Sequence[str]], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model_argument(parser)
    add("data", nargs="?", default="-", metavar="DATA", help="(default: standard input)")
    add("--out", type=Path, metavar="FILE", help="write a .csv or a .jsonl instead of printing")
    add("--explain", action="store_true", help="add each text as it was read, after spelling")
    options.add_keep_option(parser)
    certificates.add_verify_options(parser)
    options.add_data_options(parser)
    options.add_precision_option(options.add_execution_options(parser))


def _cells(prediction: Prediction, names: Sequence[str]) -> list[Any]:
    """With JSON for a list, an object or a truth value."""
    cells = ("" if (cell := prediction.get(name)) is None else cell for name in names)
    return [
        display.as_json(cell) if isinstance(cell, list | dict | bool) else cell for cell in cells
    ]


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: round(one, 4) for name, one in value.items()}
    if isinstance(value, list):
        return [round(one, 4) if isinstance(one, float) else one for one in value]
    return f"{value:.4f}" if isinstance(value, float) else value


def _as_table(predictions: Iterable[Prediction], file: TextIO, names: Sequence[str]) -> None:
    print("\t".join(map(display.printable, names)), file=file)
    for one in predictions:
        cells = _cells(one | {name: _rounded(one.get(name)) for name in names[:2]}, names)
        file.write("\t".join(map(display.printable, cells)) + "\n")


def _as_json(predictions: Iterable[Prediction], file: TextIO, names: Sequence[str]) -> None:
    file.write(f'{{"format": {FORMAT}, "predictions": [')
    for number, one in enumerate(predictions):
        file.write(f"{',' if number else ''}\n {display.as_json(one)}")
    file.write("\n]}\n")


def _as_json_lines(predictions: Iterable[Prediction], file: TextIO, names: Sequence[str]) -> None:
    file.writelines(display.as_json(one) + "\n" for one in predictions)


def _as_csv(predictions: Iterable[Prediction], file: TextIO, names: Sequence[str]) -> None:
    rows = chain([names], (_cells(one, names) for one in predictions))
    csv.writer(file).writerows(map(display.spreadsheet_cell, cells) for cells in rows)


_WRITERS = {".csv": _as_csv, ".jsonl": _as_json_lines, ".json": _as_json}


def run(args: argparse.Namespace) -> int:
    write = _as_json if args.json else _as_table
    if args.out:
        check_not_input(args.out, [args.data], [args.model], args.evidence)
        if args.out.suffix.lower() not in _WRITERS:
            raise ImkernError(f"--out {args.out} must end in {', '.join(_WRITERS)}.")
        write = _WRITERS[args.out.suffix.lower()]
    with processes.joined(args) as shard:
        _predict(args, write, shard)
    return 0


def _predictions(
    classifier: "Classifier", rows: Iterable[Row], total: int, kept: Sequence[str], explain: bool
) -> Iterator[Prediction]:
    from imkern.evaluation.scoring import windows
    from imkern.hf.spelling import as_read
    from imkern.predict.answers import TRUNCATED, answers
    from imkern.progress import progress_bar

    cut = 0
    with progress_bar("Predicting", total) as bar:
        for window in windows(rows):
            found = answers(classifier, [row.text for row in window], bar.update)
            cut += sum(one[TRUNCATED] for one in found)
            bar.clear()
            for row, answer in zip(window, found, strict=True):
                if explain:
                    read = [as_read(classifier.tokenizer, part) for part in row.text]
                    answer[_READ] = read if len(read) > 1 else read[0]
                yield answer | dict(zip(kept, row.kept, strict=True))
    if cut:
        print(f"Texts truncated to {classifier.max_length} tokens: {cut}.", file=sys.stderr)


def _predict(args: argparse.Namespace, write: Writer, shard: "Shard") -> None:
    from imkern.loading import ready
    from imkern.predict.answers import ENTITIES, TRUNCATED, own_columns

    if args.data == "-" and shard.count > 1:
        raise ImkernError("Several processes cannot share standard input. Give a file.")
    folder = options.folder(args)
    classifier = options.classifier(folder, args, shard, modules=False)
    setting = args.precision, args.backend, certificates.certificate_to_check(args, folder)
    classifier, _ = ready(classifier, *setting, always_rows=bool(args.verify))
    last = [TRUNCATED, *[ENTITIES] * classifier.head.per_token, *[_READ] * args.explain]
    columns = classifier.head.reading(options.columns(args, classifier.classes))
    with ExitStack() as stack:
        source, file = args.data, sys.stdout
        alias = "standard input" if source == "-" else None
        if source == "-":  # it is read twice, so that a bad row is found before any is labelled
            source = stack.enter_context(drafts.scratch(Path(tempfile.gettempdir()))) / "stdin.txt"
            with source.open("wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        total, pairs = 0, False
        for row in stream_rows(source, columns, alias=alias, labels="ignored"):
            total, pairs = total + 1, pairs or len(row.text) > 1
        if args.out and not shard.rank:
            file = stack.enter_context(staged_text(args.out))
        kept = kept_names(columns.keep, [*own_columns(classifier.head, pairs=True), *last])
        rows = stream_rows(source, options.quietly(columns), labels="ignored")
        found = _predictions(classifier, rows, total, kept, args.explain)
        first = next(found)  # so that nothing is printed for a model that has no answer
        write(chain([first], found), file, [*own_columns(classifier.head, pairs), *kept, *last])
