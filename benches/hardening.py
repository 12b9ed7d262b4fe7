"""`imkern harden` on some rows of a file, which the seed draws.

python -m benches.hardening MODEL DATA [--seed 0] [--take 6400] [harden's options] > harden.json

Without --holdout, the rows that are not taken are held out. With --fit, MODEL is first trained as a
stock classifier on those that are. The record leaves out what quotes rows.

The command runs as it is installed, without WordNet. If NLTK has that, both models are then
attacked with its synonyms too, of which only the reserved ones are tried. Both are also scored
with each word of a row deleted in turn, and with only the typos that no decoder could notice.
The hardened model meets every single edit on more rows than the command tries. So does the one
that --also-cost gives, which takes the same training, since that does not depend on the cost.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch

from benches.machine import show
from imkern.cli import main as imkern
from imkern.runtime.data import synonyms
from imkern.runtime.data.other_heads import SINGLE_LABEL, fields_of
from imkern.runtime.data.row import in_groups
from imkern.runtime.data.rows import read_rows
from imkern.runtime.reading import read_classifier
from imkern.runtime.storage.evidence import evidence_of
from imkern.runtime.text import english
from imkern.runtime.text.candidates import RESERVED, Candidates, runs_of
from imkern.runtime.text.edits import changed
from imkern.tools.evaluation.attack import Threat
from imkern.tools.evaluation.characters import SINGLE, worst_single_edit
from imkern.tools.evaluation.limits import ROWS
from imkern.tools.evaluation.scoring import Evaluation
from imkern.tools.hardening import stages
from imkern.tools.hardening.split import split

IN_ANY_WORD = 50  # rows, each of which may take thousands of queries


def written(rows, path):
    lines = (fields_of(SINGLE_LABEL, row.text) | {"label": row.label.name} for row in rows)
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def command(*words):
    if status := imkern([*map(str, words)]):
        raise SystemExit(status)


def accuracy(pair, rows, threat):
    evaluation = Evaluation(pair, len(rows))
    evaluation.score(rows)
    evaluation.attack(threat)
    return {"rows": len(rows), "values": evaluation.record(["", ""])["groups"][-1]["accuracy"]}


def under_wordnet(pair, rows):
    if "WordNet" not in (thesaurus := synonyms.Thesaurus()).name:
        return {}
    return {"unseen synonyms, with WordNet's": accuracy(pair, rows, Threat(thesaurus, [RESERVED]))}


def without_any_word(pair, rows):
    """One edit can spoil a word, so a row that hangs on one word is at its mercy."""

    def holds(model, row):
        texts = [row.text, *(changed(row.text, (place, "")) for place in runs_of(row.text))]
        return {*model.text_logits(texts).argmax(1).tolist()} == {*model.head.truth(row)}

    values = [fmean(holds(model, row) for row in rows) for model in pair]
    return {"worst word deleted": {"rows": len(rows), "values": values}}


def under_real_typos(pair, rows):
    """The attack by typos, as if every typo that makes no word of English were undone."""
    draw, words = Candidates.__call__, english.chances()

    def noticed(self, kind, word):
        return [typo if typo.lower() in words else word for typo in draw(self, kind, word)]

    with patch.object(Candidates, "__call__", noticed):
        values = accuracy(pair, rows[:ROWS], Threat(synonyms.Thesaurus(), ["typos"]))
    return {"typos, with a perfect decoder": values}


def single_edits(model, rows):
    """Only a row that survives the edits in its two main words is tried in the others."""

    def survivors(some, *words):
        texts, labels = [row.text for row in some], [*map(model.head.truth, some)]
        found = worst_single_edit(model, texts, labels, *words)[SINGLE]
        return [row for row, worst in zip(some, found, strict=True) if worst.gap > 0]

    main = [row for some in in_groups(rows[:ROWS], 10) for row in survivors(some)]
    every = [row for row in rows[:IN_ANY_WORD] if row in main and survivors([row], None)]
    shares = {SINGLE: (main, rows[:ROWS]), "in any word": (every, rows[:IN_ANY_WORD])}
    return {
        line: {"rows": len(tried), "values": [len(right) / len(tried)]}
        for line, (right, tried) in shares.items()
    }


def in_int8(folder):
    return read_classifier(str(folder), torch.device("cpu")).frozen("int8")


def hardened(out, *words):
    """The report, without what quotes rows."""
    with patch.object(synonyms, "_installed_wordnet", lambda: None):
        command("harden", *words, "--out", out)
    report = json.loads((evidence_of(out) / "hardening.json").read_text())["results"]
    del report["examples"], report["candidates"]
    del (report["spelling"] or {"commonest": None})["commonest"]
    return report


if __name__ == "__main__":
    add = (parser := argparse.ArgumentParser(description=__doc__, allow_abbrev=False)).add_argument
    add("model")
    add("data", type=Path)
    add("--seed", default="0")
    add("--take", type=int, default=6400)
    add("--holdout", type=Path)
    add("--fit", type=int, metavar="EPOCHS")
    add("--also-cost", type=float, metavar="POINTS", help="a second --max-cost, for no filter")
    add("--out", type=Path, help="keep the hardened model")
    args, options = parser.parse_known_args()
    rows = [*{row.text: row for row in read_rows(args.data, most=10**6)}.values()]
    taken = random.Random(args.seed).sample(rows, min(args.take, len(rows)))
    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):
        folder, model, seed = Path(name), args.model, ("--seed", args.seed)
        path, texts = written(taken, folder / "rows.jsonl"), {row.text for row in taken}
        left = (row for row in rows if row.text not in texts)
        holdout = args.holdout or written(left, folder / "holdout.jsonl")
        if args.fit:
            model, how = folder / "fitted", ("--stock", "--epochs", args.fit)
            command("train", args.model, path, "--out", model, *how, *seed)
        out, start = args.out or folder / "out", time.process_time()
        words = model, path, "--holdout", holdout, *seed, *options
        train, trained = stages.train, []
        with patch.object(stages, "train", lambda *a: trained.append(train(*a)) or trained[-1]):
            report = hardened(out, *words)
        report["processor_seconds"] = time.process_time() - start
        if not report["flag"]:
            pair, files = [*map(in_int8, (model, out))], (path, holdout)
            parts = (read_rows(one, most=10**6) for one in files)
            scored = split(pair[0], *parts, (), int(args.seed)).scoring
            for further in without_any_word, under_real_typos, under_wordnet:
                report["scores"] |= further(pair, scored)
            report["edits"] = single_edits(pair[1], scored)
        if args.also_cost:
            brief = "--max-cost", args.also_cost, "--attack", 30, "--certify", 0
            with patch.object(stages, "train", lambda *_: trained[0]):
                other = hardened(folder / "costlier", *words, *brief)
            model = in_int8(folder / "costlier")
            other["scores"] = {"clean": other["scores"]["clean"]} | without_any_word(
                [model], scored
            )
            report["costlier"] = {key: other[key] for key in ("max_cost", "scores", "notices")}
            report["costlier"]["edits"] = single_edits(model, scored)
    show(**report | {"model": Path(args.model).name, "fit": args.fit, "options": options})
