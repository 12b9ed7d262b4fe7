"""A frozen classifier in this checkout, beside the same in an earlier commit.

python -m benches.revision DATA COMMIT --precision int8 > revision-int8.json

Each runs in a process of its own, and the two take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from transformers import AutoTokenizer

from benches.frozen import SHAPES, batch_of
from benches.machine import show
from imkern.runtime.engine import PRECISIONS
from imkern.tools.bench.meters import summary

ROOT = Path(__file__).parents[1]
# It answers each batch with the seconds of each of its calls, in the steady state.
WORKER = """
import json, sys, time, torch, transformers, imkern
name, precision = sys.argv[1:]
model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
fast = imkern.optimize(model, frozen=True, precision=precision)
for line in sys.stdin:
    batch, seconds = {key: torch.tensor(rows) for key, rows in json.loads(line).items()}, []
    while len(seconds) < 2 or sum(seconds) < 0.1:
        start = time.perf_counter()
        fast(**batch)
        seconds.append(time.perf_counter() - start)
    time.sleep(0.05)  # until its threads have stopped spinning
    print(json.dumps(seconds[1:]), flush=True)
"""


def checked_out(commit, folder):
    files = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "x"], input=files, cwd=folder, check=True)
    return folder


def turn(worker, batch):
    print(
        json.dumps({key: rows.tolist() for key, rows in batch.items()}),
        file=worker.stdin,
        flush=True,
    )
    return json.loads(worker.stdout.readline())


def main(argv=None):
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("data", type=Path, help="with sst2/dev.tsv and rte/dev.tsv")
    add("commit")
    add("--model", default="google-bert/bert-base-uncased")
    add("--precision", choices=PRECISIONS, default="fp32")
    add("--shapes", nargs="+", default=SHAPES)
    add("--rounds", type=int, default=10)
    add("--seconds", type=float, default=20, help="for each shape, at least")
    args, cases = parser.parse_args(argv), []
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with ExitStack() as stack:
        earlier = checked_out(args.commit, stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", WORKER, args.model, args.precision],
                    **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True},
                    **{"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}},
                )
            )
            for name, folder in (("imkern", ROOT), ("earlier", earlier))
        }
        for shape in args.shapes:
            batch, samples = batch_of(shape, tokenizer, args.data), {name: [] for name in workers}
            for worker in workers.values():
                turn(worker, batch)
            rounds, end = 0, time.monotonic() + args.seconds
            while rounds < args.rounds or time.monotonic() < end:
                rounds += 1
                for name, worker in workers.items():
                    samples[name] += turn(worker, batch)
            times = {name: summary(seconds) for name, seconds in samples.items()}
            cases.append({"name": shape, "contenders": times})
    show(model=Path(args.model).name, precision=args.precision, commit=args.commit, cases=cases)


if __name__ == "__main__":
    main()
