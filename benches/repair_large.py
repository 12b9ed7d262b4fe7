"""Whole repairs at scale, each timed beside one forward pass of the stock model over its texts.

python -m benches.repair_large DATA WORK CASE... > repair-large.json

WORK keeps the narrow model and the rows that were chosen, which take minutes to make.
"""

import argparse
import json
import random
import statistics
from pathlib import Path

import numpy

import imkern
from benches import repair_cases as cases
from benches.machine import DEVICE, show
from benches.repair_rows import INNER, MODEL
from imkern.on_transformers.live import LiveClassifier
from imkern.on_transformers.loading import load_classifier
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.rows import read_rows
from imkern.runtime.text.edits import Rule, changed
from imkern.tools.bench.meters import watch_memory
from imkern.tools.bench.timing import timed
from imkern.tools.warp.options import MAX_REPAIR_ROWS, MAX_ROWS

ATTACKED = "advglue/dev_ann.json", "formats/textattack_mr.csv"


def typos(rows):
    changes = ((row, c) for row in rows for c in Rule(("typos",)).changes((row["text"],)))
    return [row | {"text": changed((row["text"],), change)[0]} for row, change in changes]


def kept(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


class Cases:
    """Each gives a classifier, rows to repair and to keep, rows to measure on, and options."""

    def __init__(self, data, work):
        self._data, self._work = data, work
        self._train, self._dev = cases.different(cases.sst2(data, "train")), cases.sst2(data, "dev")
        self._distilbert = LiveClassifier(*load_classifier(MODEL, DEVICE))

    def _mistakes(self):
        """On attacked texts, then on dev rows, then on typos of those."""

        def find():
            index, sst2 = self._distilbert.classes.index, Columns(tasks=("sst2",))
            rows = [r for name in ATTACKED for r in read_rows(self._data / name, sst2, most=10**5)]
            pool = cases.different({"text": r.text[0], "label": index(r.label, "")} for r in rows)
            pool += self._dev + cases.different(typos(cases.short_rows(self._dev)[0]))
            return cases.mistakes_and_remain(self._distilbert.frozen("int8"), pool, 500, 0)[0]

        return kept(self._work / "mistakes.json", find)

    def _narrow(self):
        if not (folder := self._work / "narrow").exists():
            made = cases.narrow_model(self._distilbert.tokenizer, self._train[:5000])
            made.model.save_pretrained(folder), made.tokenizer.save_pretrained(folder)
        return LiveClassifier(*load_classifier(str(folder), DEVICE))

    def small(self):
        return self._distilbert, self._mistakes()[:50], self._train[:800], [], {}

    def inner(self):
        return *self.small()[:-1], {"layer": INNER}

    def large(self):
        return self._distilbert, self._mistakes(), self._train[:8000], [], {}

    def cover(self):
        short, others = cases.short_rows(self._dev)
        return self._distilbert, short, self._train[:1500], others, {"cover": "typos"}

    def narrow(self):
        model, pool = self._narrow(), self._train[5000:17000]
        path = self._work / "narrow.json"
        rows = kept(path, lambda: cases.mistakes_and_remain(model.frozen(), pool, 500, 8000))
        return model, *rows, self._dev, {}

    def limits(self):
        """Fifty of the narrow case's mistakes among the most rows to repair, and the most to keep.

        With all 500 it stalls: the layer is too small to tell them from so many neighbours.
        """
        model, mistakes, right, dev, _ = self.narrow()
        phrases = [row["text"] for row in self._train[17000:] if len(row["text"].split()) <= 3]
        chooser = random.Random(0)
        joined = ({"text": " , ".join(chooser.sample(phrases, 2))} for _ in range(2 * MAX_ROWS))
        pool, frozen = cases.different(joined)[: 3 * MAX_ROWS // 2], model.frozen()
        gaps = abs(numpy.diff(frozen.text_logits([(row["text"],) for row in pool])))
        sure = [row for row, gap in zip(pool, gaps[:, 0].tolist(), strict=True) if gap >= 1]
        repair = (mistakes[:50] + right)[:MAX_REPAIR_ROWS]
        return model, repair, sure[:MAX_ROWS], dev, {"holdout": False}

    def variants(self):
        """As near the limit on variants as whole rows come."""
        model, rows = self._narrow(), []
        for row in self._dev:
            if len(typos([*rows, row])) > 50_000:
                break
            rows.append(row)
        return model, rows, self._train[:8000], self._dev[len(rows) :], {"cover": "typos"}


def measure(classifier, repair, remain, unseen, options):
    def accuracy():
        return float(cases.right(classifier.frozen(), unseen).double().mean()) if unseen else None

    options = {"remain_margin": 0.3, "max_cost": 100} | options
    rows = repair + remain + (typos(repair) if "cover" in options else [])
    tokens = list(dict.fromkeys(classifier.encoder.tokens([(row["text"],) for row in rows])))
    model, before = (classifier.model, classifier.tokenizer), accuracy()
    classifier.frozen().logits(tokens[:8])  # it may build the kernels
    forward = timed(lambda: classifier.logits(tokens), DEVICE)[1]
    peak = watch_memory(DEVICE)
    result, seconds = timed(lambda: imkern.repair(*model, repair, remain, **options), DEVICE)
    after, report = accuracy(), result.report
    if result.patch:
        result.patch.revert(classifier.model)
    covers = [cover for row in result.rows for cover in row["covers"]]
    others = [row for row in result.rows if row["role"] == "remain"]
    return {
        "repair": len(repair),
        "remain": len(remain),
        "variants": sum(cover["variants"] for cover in covers),
        "wrong_variants": sum(cover["wrong_before"] for cover in covers),
        "texts": len(tokens),
        "forward_s": forward,
        "repair_s": seconds,
        "peak_bytes": peak(),
        "accuracy": [before, after],
        "remain_radius": [
            statistics.median(row[f"radius_{when}"] for row in others)
            for when in ("before", "after")
        ],
        **{
            name: report[name] for name in ("status", "rounds", "descent_steps", "rerun", "seconds")
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="+", choices=[n for n in vars(Cases) if n[0] != "_"])
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    made = Cases(args.data, args.work)
    show(cases=[{"name": name} | measure(*getattr(made, name)()) for name in args.cases])
