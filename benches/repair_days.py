"""Ten repairs in a row with the default settings, of ten of the model's own mistakes each.

python -m benches.repair_days TASK DATA RECORD [--seeds ...]

A seed divides the task's rows into those that a MiniLM is trained on, a stream whose mistakes are
repaired, and a holdout for `repair`. The dev set only scores. Where the stream has too few
mistakes, it goes on with typos in its rows. RECORD keeps the seeds that it has.
"""

import argparse
import copy
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy
import torch

import imkern
from benches.hardening import command, written
from benches.machine import DEVICE, record, save
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.loading import load_classifier
from imkern.runtime.data.rows import read_rows
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import gaps
from imkern.runtime.predict.flag import threshold_for
from imkern.runtime.predict.text_model import Input, unnoticed
from imkern.runtime.text.edits import changed, typos, words_of
from imkern.tools.warp import problem
from imkern.tools.warp.linearise.boundary_texts import blended_texts
from imkern.tools.warp.linearise.head_edit import HeadInputs
from imkern.tools.warp.structure import trace

MODEL, DAYS, MISTAKES, MISTYPED = "sentence-transformers/all-MiniLM-L6-v2", 10, 10, 0.3
WAYS = "default", "no anchors", "unseen"  # the last adds the stream's right rows to the remain rows
# The rows to train on, to repair from and to hold out; epochs; the ways to repair.
TASKS = {"sms": ((800, 1600, 600), 4, WAYS), "sst2": ((2000, 1000, 600), 2, WAYS[:2])}
KNOWN = {}  # no repair changes the encoder, so its outputs are kept


def remembering(classifier, decisions, width, advance=unnoticed, read=Classifier.read):
    if width == len(classifier.classes.names) or not decisions:  # the logits, which do change
        return read(classifier, decisions, width, advance)
    new = [decision for decision in dict.fromkeys(decisions) if decision not in KNOWN]
    KNOWN.update(zip(new, read(classifier, new, width, advance), strict=True))
    return numpy.stack([KNOWN[decision] for decision in decisions])


def parts(task, data, seed):
    learnt, stream, held = TASKS[task][0]
    files = (data / task / name for name in ("train.tsv", "dev.tsv"))
    rows, dev = ([*{row.text: row for row in read_rows(f, most=10**6)}.values()] for f in files)
    rows = random.Random(seed).sample(rows, len(rows))
    rest = rows[learnt:]
    return rows[:learnt], rest[:stream], rest[stream : stream + held], dev


def mistyped(row, chooser):
    words = (found for found in words_of(row.text).items() if chooser.random() < MISTYPED)
    slips = [(at, chooser.choice([*typos(word)])) for at, word in words]
    return row._replace(text=changed(row.text, *slips), attack="typos")


def topped_up(stream, scorer, mistakes, chooser):
    """With typos in its rows, until the present model gets that many wrong."""
    stream, sources = [*stream], [row for row in stream if not row.attack]
    while len(scorer.wrong(stream)) < mistakes:
        stream += [mistyped(row, chooser) for row in chooser.sample(sources, len(sources) // 2)]
    return [*{row.text: row for row in reversed(stream)}.values()][::-1]


def as_dicts(rows):
    return [{"text": row.text[0], "label": row.label.name} for row in rows]


class Scorer:
    """Runs each text through the encoder once, and then only through the model's present head."""

    def __init__(self, classifier):
        self._classifier, self._vectors = classifier, {}
        head = trace(classifier, classifier.encoder.tokens([("a",)])[0]).head
        self._encoder = classifier.changed(runner=HeadInputs(classifier.model, head)).frozen()

    def logits(self, rows):
        model, encoder = self._classifier.model, self._encoder
        if new := [*{row.text for row in rows} - self._vectors.keys()]:
            found = encoder.run([*map(Input, encoder.encoder.tokens(new))])
            self._vectors.update(zip(new, found, strict=True))
        vectors = torch.from_numpy(numpy.stack([self._vectors[row.text] for row in rows]))
        pooled = model.bert.pooler(vectors[:, None].to(model.device, model.dtype))
        return model.classifier(pooled).detach().cpu().double()

    def labels(self, rows):
        return torch.tensor([self._classifier.head.truth(row)[0] for row in rows])

    def wrong(self, rows):
        found = gaps(self.logits(rows), self.labels(rows)).tolist()
        return [row for row, gap in zip(rows, found, strict=True) if gap <= 0]

    def scores(self, rows):
        found = {"accuracy": 1 - len(self.wrong(rows)) / len(rows)}
        if "spam" in self._classifier.classes.names:
            odds, spam = self.logits(rows).diff()[:, 0], self.labels(rows) == 1
            found["false_positives"] = float((odds[~spam] > 0).double().mean())
            threshold = threshold_for(odds[~spam].numpy(), 0.01)
            found["recall"] = float((odds[spam] > threshold).double().mean())
        return found


def measure(classifier, scorer, way, seed, remain, stream, holdout, dev):
    if way == "unseen":
        wrong = scorer.wrong(stream)
        remain = remain + [row for row in stream if row not in wrong]
    model, chooser = classifier.model, random.Random(seed)
    first, before, given, statuses = copy.deepcopy(model.state_dict()), scorer.scores(dev), [], []
    stream = topped_up(stream, scorer, 1.5 * DAYS * MISTAKES, chooser)
    blends = (lambda *_: []) if way == "no anchors" else blended_texts
    for _ in range(DAYS):
        stream = topped_up(stream, scorer, MISTAKES, chooser)
        given += (rows := scorer.wrong(stream)[:MISTAKES])
        stream = [row for row in stream if row not in rows]
        sources = as_dicts(rows), as_dicts(remain)
        with (
            patch.object(Classifier, "read", remembering),
            patch.object(problem, "blended_texts", blends),
        ):
            result = imkern.repair(model, classifier.tokenizer, *sources, holdout=as_dicts(holdout))
        statuses.append(result.report["status"])
    found = {"seed": seed, "way": way, "before": before, "after": scorer.scores(dev)}
    found |= {"repairs": DAYS, "repaired": statuses.count("repaired")}
    found["held"] = len(given) - len(scorer.wrong(given))
    found["mistyped"] = sum(bool(row.attack) for row in given)
    model.load_state_dict(first)
    vars(model).pop("imkern_repairs", None)
    print(found, flush=True)
    return found


def runs_of(task, data, seed, work):
    rows = parts(task, data, seed)
    how = "--stock", "--set-aside", 0, "--epochs", TASKS[task][1], "--seed", seed
    command("train", MODEL, written(rows[0], work / "rows.jsonl"), "--out", work / "model", *how)
    classifier = LiveClassifier(*load_classifier(str(work / "model"), DEVICE))
    scorer = Scorer(classifier)
    KNOWN.clear()
    return [measure(classifier, scorer, way, seed, *rows) for way in TASKS[task][2]]


if __name__ == "__main__":
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("task", choices=TASKS)
    add("data", type=Path, help="with the task's train.tsv and dev.tsv")
    add("record", type=Path)
    add("--seeds", type=int, nargs="+", default=[3, 4, 5], help="anchors were chosen on 0 to 2")
    args = parser.parse_args()
    runs = json.loads(args.record.read_text())["runs"] if args.record.exists() else []
    for seed in sorted({*args.seeds} - {run["seed"] for run in runs}):
        with TemporaryDirectory() as work:
            runs += runs_of(args.task, args.data, seed, Path(work))
        save(args.record, record(task=args.task, runs=runs))
