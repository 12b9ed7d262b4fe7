"""Under torchrun, the commands split their passes and give one process's result."""

import json
import os
import subprocess
import sys

from imkern.runtime.predict import text_model
from tests.support import command, save, tiny_classifier, tiny_model, write_rows
from tests.warp.cases import INNER, problem

SCRIPT = """
import os, sys, torch
from imkern import cli
from imkern.runtime.predict import text_model
text_model._CPU_BATCH_TOKENS, request_of, rows = 64, text_model.request_of, []
text_model.request_of = lambda tokens, *rest: rows.extend(tokens) or request_of(tokens, *rest)
torch.distributed.init_process_group("gloo")  # once for all the commands
for line in sys.argv[1:]:
    rows.clear()
    assert cli.main(line.split()) == 0
    torch.distributed.barrier()
torch.distributed.destroy_process_group()  # or gloo's threads can abort the exit
with open(f"rows{os.environ['RANK']}", "w") as file:
    file.write(str(len(rows)))
"""
LINES = [
    "repair m --repair a.jsonl --remain b.jsonl --out {0}/head --cover typos --precision int8",
    f"repair m --repair a.jsonl --remain b.jsonl --out {{0}}/inner --layer {INNER} --no-estimate",
    "repair m --repair a.jsonl --remain b.jsonl --out {0}/auto --layer auto --max-cost 100",
    "verify {0}/head --precision int8",
    "eval m b.jsonl --attack 2 --predictions {0}/eval.jsonl",
    "harden m b.jsonl --out {0}/hard --attack 2 --certify 1 --epochs 2 --max-cost 100 --json",
    "predict embedder b.jsonl --out {0}/vectors.npy",
    "predict tagger b.jsonl --out {0}/tags.jsonl",
    "predict {0}/inner b.jsonl --out {0}/predict.jsonl",
]


def test_two_processes_give_what_one_does(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repair, remain = problem(model := tiny_classifier(), 1, 30)
    save(model, tmp_path / "m"), save(model.bert, tmp_path / "embedder")
    save(tiny_model("bert", "AutoModelForTokenClassification").float(), tmp_path / "tagger")
    write_rows(tmp_path / "a.jsonl", repair), write_rows(tmp_path / "b.jsonl", remain)
    (tmp_path / "script.py").write_text(SCRIPT)
    lines = [f"{line} --device cpu" for line in LINES]
    launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    words = *launch, "script.py", *(line.format("two") for line in lines)
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    two = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=300)
    assert two.returncode == 0, two.stderr
    counts = [int((tmp_path / f"rows{rank}").read_text()) for rank in (0, 1)]
    assert (sum(counts), min(counts) > 5) == (30, True)

    monkeypatch.setattr(text_model, "_CPU_BATCH_TOKENS", 64)
    one = [command(capsys, *line.format("one").split())[1] for line in lines]
    printed = "".join(one[:4]).replace("one/head", "two/head")  # it names the report's path
    assert two.stdout.startswith(printed)
    stages = [
        json.loads((tmp_path / n / "hard.evidence/hardening.json").read_text())
        for n in ("one", "two")
    ]
    scores = [[stage["accuracy"] for stage in one["results"]["stages"]] for one in stages]
    assert (len(scores[0]), scores[0]) == (3, scores[1])
    assert two.stdout.count("Wilson's 95% interval") == 1
    for name in (
        "head.evidence/certificate.json",
        "inner.evidence/certificate.json",
        "auto.evidence/certificate.json",
        "eval.jsonl",
        "predict.jsonl",
        "vectors.npy",
        "tags.jsonl",
    ):
        assert (tmp_path / "two" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()
