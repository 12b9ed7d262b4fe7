"""Ten repairs in a row with the default settings, of ten of the model's own mistakes each.

python -m benches.repair_days TASK DATA WORK [--seeds 3] [--rivals 1] > repair-days-TASK.json

MiniLM is first trained on a part of the task's rows, and kept in WORK. A seed divides the others
into a stream, whose mistakes are repaired, a holdout for `repair`, and rows that only score.
Where the stream has too few mistakes, it goes on with typos in its rows.
"""

import argparse
import copy
import random
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy
import torch

import imkern
from benches.hardening import command, written
from benches.machine import DEVICE, show
from benches.repair_effects import fine_tune
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.loading import load_classifier
from imkern.runtime.data.rows import read_rows
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import gaps
from imkern.runtime.predict.flag import threshold_for
from imkern.runtime.predict.text_model import Input, unnoticed
from imkern.runtime.text.candidates import random_typo
from imkern.runtime.text.edits import changed, words_of
from imkern.tools.bench.timing import seconds_of, timed
from imkern.tools.warp import groups
from imkern.tools.warp.linearise.head_edit import HeadInputs
from imkern.tools.warp.structure import trace

MODEL, DAYS, MISTAKES, MISTYPED = "sentence-transformers/all-MiniLM-L6-v2", 10, 10, 0.3
# The files, the last of which scores; the rows to train on, to repair from and to hold out; epochs.
TASKS = {
    "sms": (("sms/train.tsv", "sms/dev.tsv"), (800, 1600, 600), 4),
    "sst2": (("sst2/train.tsv", "sst2/dev.tsv"), (2000, 1000, 600), 2),
    "banking77": (("formats/banking77_string_labels.csv",), (300, 130, 60), 30),
}


KNOWN = {}  # no repair changes the encoder, so its outputs are kept. Only a first day is timed.


def remembering(classifier, decisions, width, advance=unnoticed, read=Classifier.read):
    if width == len(classifier.classes.names) or not decisions:  # the logits, which do change
        return read(classifier, decisions, width, advance)
    new = [decision for decision in dict.fromkeys(decisions) if decision not in KNOWN]
    KNOWN.update(zip(new, read(classifier, new, width, advance), strict=True))
    return numpy.stack([KNOWN[decision] for decision in decisions])


def parts(task, data, seed):
    files, (learnt, stream, held), _ = TASKS[task]
    rows, *last = ([*{r.text: r for r in read_rows(data / f, most=10**6)}.values()] for f in files)
    rows = random.Random(0).sample(rows, len(rows))
    rest = random.Random(seed).sample(rows[learnt:], len(rows) - learnt)
    scored = last[0] if last else rest[stream + held :]
    return rows[:learnt], rest[:stream], rest[stream : stream + held], scored


def mistyped(row, chooser):
    words = words_of(row.text).items()
    slips = [(at, random_typo(word, chooser)) for at, word in words if chooser.random() < MISTYPED]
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


def by_warp(classifier, scorer, remain, stream, holdout, options, chooser):
    """Returns each day's rows, its status and its time."""
    days, left = [], [*stream]
    with patch.object(Classifier, "read", remembering):
        for _ in range(DAYS):
            left = topped_up(left, scorer, MISTAKES, chooser)
            rows = scorer.wrong(left)[:MISTAKES]
            left = [row for row in left if row not in rows]
            given = classifier.model, classifier.tokenizer, as_dicts(rows), as_dicts(remain)
            result, seconds = timed(
                partial(imkern.repair, *given, holdout=as_dicts(holdout), **options)
            )
            days.append((rows, result.report, seconds))
    return days


def by_fine_tuning(classifier, days, remain):
    """Each day's rows, beside the remain rows and those of the earlier days."""
    model, kept, seconds = copy.deepcopy(classifier.model), [*remain], []
    for rows, *_ in days:
        given = ([(r.text, classifier.head.truth(r)[0]) for r in own] for own in (rows, kept))
        seconds.append(seconds_of(partial(fine_tune, classifier.on(model), *given)))
        kept += rows
    return classifier.on(model), seconds


def measure(classifier, scorer, task, data, seed, rival, options, unseen):
    remain, stream, holdout, scored = parts(task, data, seed)
    if unseen:
        wrong = scorer.wrong(stream)
        remain = remain + [row for row in stream if row not in wrong]
    chooser, first = random.Random(seed), copy.deepcopy(classifier.model.state_dict())
    stream = topped_up(stream, scorer, 1.5 * DAYS * MISTAKES, chooser)
    found = {"seed": seed, "rows": len(scored), "before": scorer.scores(scored)}
    if rival:
        KNOWN.clear()
    days = by_warp(classifier, scorer, remain, stream, holdout, options, chooser)
    given = [row for rows, *_ in days for row in rows]
    found |= {"given": len(given), "mistyped": sum(bool(row.attack) for row in given)}
    found["imkern"] = scorer.scores(scored) | {
        "held": len(given) - len(scorer.wrong(given)),
        "statuses": [report["status"] for _, report, _ in days],
        "relaxed": sum(report["relaxed"] for _, report, _ in days),
        "seconds": days[0][2] if rival else None,
    }
    classifier.model.load_state_dict(first)
    vars(classifier.model).pop("imkern_repairs", None)
    if rival:
        tuned, seconds = by_fine_tuning(classifier, days, remain)
        held = len(given) - len((theirs := Scorer(tuned)).wrong(given))
        found["fine-tuning"] = theirs.scores(scored) | {
            "held": held,
            "seconds": sum(seconds) / DAYS,
        }
    return found


def trained(task, data, work):
    if not (folder := work / task).exists():
        work.mkdir(exist_ok=True)
        path = written(parts(task, data, 0)[0], work / f"{task}.jsonl")
        how = "--stock", "--set-aside", 0, "--epochs", TASKS[task][2]
        with redirect_stdout(sys.stderr):
            command("train", MODEL, path, "--out", folder, *how)
    return LiveClassifier(*load_classifier(str(folder), DEVICE))


if __name__ == "__main__":
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("task", choices=TASKS)
    add("data", type=Path)
    add("work", type=Path)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--rivals", type=int, default=1, help="seeds on which to fine-tune too")
    add("--shares", type=float, nargs="+", help="only compare these kept shares, at any cost")
    add("--unseen", action="store_true", help="the stream's right rows are remain rows too")
    args = parser.parse_args()
    classifier = trained(args.task, args.data, args.work)
    given, runs = (classifier, Scorer(classifier), args.task, args.data), []
    for share in args.shares or [groups.KEPT_SHARE]:
        with patch.object(groups, "KEPT_SHARE", share):
            for number, seed in enumerate(args.seeds):
                rival, options = (
                    (False, {"max_cost": 100}) if args.shares else (number < args.rivals, {})
                )
                runs.append({"share": share} | measure(*given, seed, rival, options, args.unseen))
                print(runs[-1], file=sys.stderr)
    show(task=args.task, runs=runs)
