"""`imkern harden` on some rows of a file, which the seed draws.

python -m benches.hardening MODEL DATA [--seed 0] [--take 6400] [harden's options] > harden.json

The record leaves out the successful attacks, which quote the data.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from benches.machine import show
from imkern.cli import main as imkern
from imkern.data.other_heads import SINGLE_LABEL, fields_of
from imkern.data.rows import read_rows

if __name__ == "__main__":
    add = (parser := argparse.ArgumentParser(description=__doc__, allow_abbrev=False)).add_argument
    add("model")
    add("data", type=Path)
    add("--seed", default="0")
    add("--take", type=int, default=6400)
    add("--out", type=Path, help="keep the hardened model")
    args, options = parser.parse_known_args()
    rows = [*{row.text: row for row in read_rows(args.data, most=10**6)}.values()]
    rows = random.Random(args.seed).sample(rows, min(args.take, len(rows)))
    lines = (fields_of(SINGLE_LABEL, row.text) | {"label": row.label.name} for row in rows)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        (path := Path(folder, "rows.jsonl")).write_text("\n".join(map(json.dumps, lines)))
        out, start = args.out or Path(folder, "out"), time.monotonic()
        words = "harden", args.model, path, "--out", out, "--seed", args.seed, *options
        if status := imkern([*map(str, words)]):
            raise SystemExit(status)
        seconds = time.monotonic() - start
        report = json.loads((out / "hardening.json").read_text())["results"]
    for stage in report["stages"]:
        del stage["examples"]
    show(**report | {"model": Path(args.model).name, "seconds": seconds})
