"""What the decoder does to honest texts and disguised ones: python -m benches.spelling DATA

DATA holds sms, sst2 and rte, each with a train.tsv to learn from and a dev.tsv to measure on.
"""

import argparse
import random
import re
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import imkern
from benches.machine import show
from imkern.runtime.data.rows import read_rows
from imkern.runtime.text.disguises import DISGUISES, disguised
from imkern.runtime.text.learning import learn

MODEL, ROWS, DISGUISED, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 6400, 150, 3


def time_ratio(decoder, model, texts):
    """The decoder's time over that of the stock model, on the same texts."""

    def seconds(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    parts = [part for text in texts for part in text]
    ways = (lambda: [*map(decoder.correct, parts)], lambda: model.embed(parts))
    ours, theirs = zip(*([*map(seconds, ways)] for _ in range(ROUNDS)), strict=True)
    return min(ours) / min(theirs)


def restored(decoder, texts, changed):
    """The share of the long words that are read as they are in the clean text."""

    def words(some):
        read = (" ".join(map(decoder.correct, text)).lower() for text in some)
        return Counter((n, w) for n, one in enumerate(read) for w in re.findall("[a-z]{4,}", one))

    return ((clean := words(texts)) & words(changed)).total() / clean.total()


def measure(folder, model):
    train, dev = (read_rows(folder / f"{part}.tsv", most=10**6) for part in ("train", "dev"))
    train = random.Random(0).sample(train, min(ROWS, len(train)))
    learnt, honest = ([r.text for r in rows if r.label.name != "spam"] for rows in (train, dev))
    decoder = learn(
        [row.text for row in train], model._model.encoder.tokenizer.whole_words(), (), learnt
    )
    texts, kinds = honest[:DISGUISED], {}
    for kind in DISGUISES if folder.name == "sst2" else ():
        changed = [disguised(text, kind, 0) for text in texts]
        kinds[kind] = {
            "restored": restored(decoder, texts, changed),
            "time": time_ratio(decoder, model, changed),
        }
    return {
        "rows": len(honest),
        "caution": decoder.caution,
        "rows_changed": fmean(tuple(map(decoder.correct, text)) != text for text in honest),
        "words_changed": decoder.changed_share(honest),
        "time": time_ratio(decoder, model, honest),
        "disguises": kinds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, model = parser.parse_args().data, imkern.load(MODEL, "int8")
    show(tasks={task: measure(data / task, model) for task in ("sms", "sst2", "rte")})
