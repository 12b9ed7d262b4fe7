"""`imkern harden` on some rows of a file, which the seed draws.

python -m benches.hardening MODEL DATA [--seed 0] [--take 6400] [harden's options] > harden.json

Without --holdout, the rows that are not taken are held out. With --fit, MODEL is first trained as a
stock classifier on those that are. The record leaves out what quotes rows.

The command runs as it is installed, without WordNet. If NLTK has that, both models are then
attacked with its synonyms too, of which only the reserved ones are tried. Both are also scored
with each word of a row deleted in turn.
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
from imkern.runtime.data.rows import read_rows
from imkern.runtime.reading import read_classifier
from imkern.runtime.storage.evidence import evidence_of
from imkern.runtime.text.candidates import RESERVED, runs_of
from imkern.runtime.text.edits import changed
from imkern.tools.evaluation.attack import Threat
from imkern.tools.evaluation.scoring import Evaluation
from imkern.tools.hardening.split import split


def written(rows, path):
    lines = (fields_of(SINGLE_LABEL, row.text) | {"label": row.label.name} for row in rows)
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def command(*words):
    if status := imkern([*map(str, words)]):
        raise SystemExit(status)


def under_wordnet(pair, rows):
    if "WordNet" not in (thesaurus := synonyms.Thesaurus()).name:
        return {}
    evaluation = Evaluation(pair, len(rows))
    evaluation.score(rows)
    evaluation.attack(Threat(thesaurus, [RESERVED]))
    group = evaluation.record(["", ""])["groups"][-1]
    return {"unseen synonyms, with WordNet's": {"rows": len(rows), "values": group["accuracy"]}}


def without_any_word(pair, rows):
    """One edit can spoil a word, so a row that hangs on one word is at its mercy."""

    def holds(model, row):
        texts = [row.text, *(changed(row.text, (place, "")) for place in runs_of(row.text))]
        return {*model.text_logits(texts).argmax(1).tolist()} == {*model.head.truth(row)}

    values = [fmean(holds(model, row) for row in rows) for model in pair]
    return {"worst word deleted": {"rows": len(rows), "values": values}}


def further_scores(models, rows, holdout, seed):
    """On the rows that the report scored."""
    pair = [read_classifier(str(one), torch.device("cpu")).frozen("int8") for one in models]
    scored = split(pair[0], *(read_rows(one, most=10**6) for one in (rows, holdout)), (), seed)
    return without_any_word(pair, scored.scoring) | under_wordnet(pair, scored.scoring)


if __name__ == "__main__":
    add = (parser := argparse.ArgumentParser(description=__doc__, allow_abbrev=False)).add_argument
    add("model")
    add("data", type=Path)
    add("--seed", default="0")
    add("--take", type=int, default=6400)
    add("--holdout", type=Path)
    add("--fit", type=int, metavar="EPOCHS")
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
        out, start = args.out or folder / "out", time.monotonic()
        with patch.object(synonyms, "_installed_wordnet", lambda: None):
            command("harden", model, path, "--holdout", holdout, "--out", out, *seed, *options)
        seconds = time.monotonic() - start
        report = json.loads((evidence_of(out) / "hardening.json").read_text())["results"]
        if not report["flag"]:
            report["scores"] |= further_scores((model, out), path, holdout, int(args.seed))
    del report["examples"], report["candidates"]
    del (report["spelling"] or {"commonest": None})["commonest"]
    given = {"model": Path(args.model).name, "fit": args.fit, "options": options}
    show(**report | given | {"seconds": seconds})
