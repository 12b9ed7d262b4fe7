"""Label the rows of a file, or of standard input."""

import argparse
import csv
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from imkern import text
from imkern.cli import options
from imkern.data.rows import Row, stream_rows
from imkern.files import staged

if TYPE_CHECKING:
    from imkern.models.classifier import Classifier

Prediction = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("data", nargs="?", default="-", metavar="DATA", help="(default: standard input)")
    add("--out", type=Path, metavar="FILE", help="write a .csv or a .jsonl instead of printing")
    options.add_data_options(parser)
    options.add_execution_options(parser)


def _predictions(classifier: "Classifier", rows: Iterable[Row], total: int) -> Iterator[Prediction]:
    from tqdm import tqdm

    from imkern.tasks.evaluation.scoring import windows

    cut = 0
    with tqdm(total=total, unit="row", leave=False) as bar:
        for window in windows(rows):
            tokens, truncated = classifier.encode([row.text for row in window])
            sure, labels = classifier.logits(tokens, bar.update).softmax(1).max(1)
            cut += sum(truncated)
            bar.clear()
            for row, label, confidence in zip(window, labels.tolist(), sure.tolist(), strict=True):
                found = {"label": classifier.classes.names[label], "confidence": confidence}
                yield found | dict(zip(("text", "text_pair"), row.text, strict=False))
    if cut:
        print(f"Texts truncated to {classifier.max_length} tokens: {cut}.", file=sys.stderr)


def _as_table(predictions: Iterable[Prediction], file: TextIO, pairs: bool) -> None:
    print("label\tconfidence\ttext" + "\ttext_pair" * pairs, file=file)
    for one in predictions:
        cells = one | {"confidence": f"{one['confidence']:.4f}"}
        print("\t".join(map(text.printable, cells.values())), file=file)


def _as_json(predictions: Iterable[Prediction], file: TextIO, pairs: bool) -> None:
    file.write('{"format": 1, "predictions": [')
    for number, one in enumerate(predictions):
        file.write(f"{',' if number else ''}\n {json.dumps(one)}")
    file.write("\n]}\n")


def _as_json_lines(predictions: Iterable[Prediction], file: TextIO, pairs: bool) -> None:
    file.writelines(json.dumps(one) + "\n" for one in predictions)


def _as_csv(predictions: Iterable[Prediction], file: TextIO, pairs: bool) -> None:
    writer = csv.DictWriter(file, ["label", "confidence", "text", "text_pair"][: 3 + pairs])
    writer.writeheader()
    for one in predictions:
        writer.writerow({name: text.spreadsheet_cell(value) for name, value in one.items()})


_WRITERS = {".csv": _as_csv, ".jsonl": _as_json_lines, ".json": _as_json}


def run(args: argparse.Namespace) -> int:
    write = _as_json if args.json else _as_table
    if args.out:
        options.check_not_input(args.out, args.data)
        if args.out.suffix.lower() not in _WRITERS:
            raise ValueError(f"--out {args.out} must end in {', '.join(_WRITERS)}.")
        write = _WRITERS[args.out.suffix.lower()]
    classifier = options.classifier(args.model, args)
    columns = options.columns(args, classifier.classes)
    with ExitStack() as stack:
        source, file = args.data, sys.stdout
        if source == "-":  # it is read twice, so that a bad row is found before any is labelled
            source = Path(stack.enter_context(tempfile.TemporaryDirectory()), "stdin.txt")
            with source.open("wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        total, pairs = 0, False
        for row in stream_rows(source, columns, labels="ignored"):
            total, pairs = total + 1, pairs or len(row.text) > 1
        if args.out:
            draft = stack.enter_context(staged(args.out))
            file = stack.enter_context(draft.open("w", encoding="utf-8", newline=""))
        rows = stream_rows(source, columns, labels="ignored")
        write(_predictions(classifier, rows, total), file, pairs)
    return 0
