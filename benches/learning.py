"""Which settings learn? Fine-tunes each on a few SST-2 rows, beside the stock model.

    python benches/learning.py train.tsv dev.tsv advglue_dev.json > benches/results/learning.json

The files are GLUE's SST-2 and AdvGLUE's dev set, as published.
"""

import argparse
import csv
import json
import random
import statistics
import sys
from pathlib import Path

import torch
import transformers

import imkern

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PROTOCOL = {"rows": 512, "epochs": 3, "batch": 16, "learning_rate": 1e-4, "seeds": [0, 1, 2]}
SETTINGS = {
    "stock": None,
    "polyak, lr=0.1": imkern.IMConfig(solver="polyak", lr=0.1),
    "gradient, lr=0.005": imkern.IMConfig(solver="gradient", lr=0.005),
    "polyak, lr=0.005": imkern.IMConfig(solver="polyak", lr=0.005),
    "anderson": imkern.IMConfig(solver="anderson"),
}


def read_glue(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def batches(tokenizer, rows, size):
    for first in range(0, len(rows), size):
        part = rows[first : first + size]
        batch = tokenizer([row["sentence"] for row in part], padding=True, return_tensors="pt")
        yield {**batch, "labels": torch.tensor([int(row["label"]) for row in part])}


def fine_tune(tokenizer, config, train, seed):
    torch.manual_seed(seed)
    shuffler = random.Random(seed)
    rows = shuffler.sample(train, PROTOCOL["rows"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    if config is not None:
        imkern.apply(model, config, recompute=False)
    total = PROTOCOL["epochs"] * len(rows) // PROTOCOL["batch"]
    optimizer = torch.optim.AdamW(model.parameters(), PROTOCOL["learning_rate"])
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, total // 10, total)
    norms = []
    for _ in range(PROTOCOL["epochs"]):
        losses = []
        for batch in batches(tokenizer, shuffler.sample(rows, len(rows)), PROTOCOL["batch"]):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            losses.append(loss.item())
            norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
            optimizer.step()
            schedule.step()
    return model.eval(), {
        "last_epoch_loss": statistics.mean(losses),
        "median_gradient_norm": statistics.median(norms),
        "largest_gradient_norm": max(norms),
    }


@torch.no_grad()
def accuracy(tokenizer, model, rows):
    right = (model(**b).logits.argmax(1) == b["labels"] for b in batches(tokenizer, rows, 16))
    return sum(int(part.sum()) for part in right) / len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "dev", "advglue"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", choices=SETTINGS, help="run one setting")
    args = parser.parse_args()
    train = read_glue(args.train)
    tests = {"dev": read_glue(args.dev), "advglue": json.loads(args.advglue.read_bytes())["sst2"]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    runs = []
    for seed in PROTOCOL["seeds"]:
        for setting in [args.only] if args.only else SETTINGS:
            model, log = fine_tune(tokenizer, SETTINGS[setting], train, seed)
            scores = {name: accuracy(tokenizer, model, rows) for name, rows in tests.items()}
            runs.append({"setting": setting, "seed": seed, **scores, **log})
            print(runs[-1], file=sys.stderr)
    print(json.dumps({"format": 1, "model": MODEL, **PROTOCOL, "runs": runs}, indent=1))


if __name__ == "__main__":
    main()
