"""What fewer bits do to a classifier's predictions.

python -m benches.precision DATA MODEL [MODEL ...] > precision.json
"""

import argparse
from pathlib import Path

import torch

from benches.machine import show
from imkern.runtime.compiled.processor import best
from imkern.runtime.data.rows import read_rows
from imkern.runtime.engine import PRECISIONS
from imkern.runtime.reading import read_classifier


def compare(name, data):
    classifier = read_classifier(name, "cpu")
    rows = read_rows(data, most=10**5)
    labels = torch.tensor([classifier.classes.index(row.label, row.where) for row in rows])
    tokens = classifier.encoder.tokens([row.text for row in rows])
    ways = {precision: classifier.frozen(precision) for precision in PRECISIONS}
    config = getattr(classifier.model.config, "imkern", None)
    logits = {way: torch.from_numpy(model.logits(tokens)) for way, model in ways.items()}
    truth = logits["fp32"]
    results = {
        way: {
            "accuracy": float((found.argmax(1) == labels).double().mean()),
            "changed": int((found.argmax(1) != truth.argmax(1)).sum()),
            "logit_error": float((found - truth).norm() / truth.norm()),
        }
        for way, found in logits.items()
    }
    return {"model": Path(name).name, "config": config, "rows": len(rows), "results": results}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="labelled rows")
    parser.add_argument("models", nargs="+", help="classifiers")
    args = parser.parse_args(argv)
    instructions = {precision: best(precision) for precision in PRECISIONS}
    show(instructions=instructions, cases=[compare(name, args.data) for name in args.models])


if __name__ == "__main__":
    main()
