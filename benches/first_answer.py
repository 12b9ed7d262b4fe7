"""From a new process to its first vector in int8, beside a script on onnxruntime.

python -m benches.first_answer > first_answer.json

Each runs in a fresh environment of its own, which also has the server's packages.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
from functools import partial
from pathlib import Path
from statistics import median

import numpy
import torch
from transformers import AutoModel, AutoTokenizer

from benches.machine import show
from imkern.tools.bench.timing import take_turns, timed

ROOT = Path(__file__).resolve().parents[1]
SLIM = ROOT / "requirements" / "slim.txt"
MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT-base": "google-bert/bert-base-uncased",
}
TEXT, INPUTS = "A fine film, with a plot that keeps its promises.", ["input_ids", "attention_mask"]
IMKERN = """
import imkern
vector = imkern.load(path, precision="int8", device="cpu").embed([text])[0]
"""
ONNXRUNTIME = """
import numpy, onnxruntime, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(path.rpartition("/")[0] + "/tokenizer.json")
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
ids = numpy.array([tokenizer.encode(text).ids])
vector = session.run(None, dict(input_ids=ids, attention_mask=numpy.ones_like(ids)))[0][0].mean(0)
"""
SCRIPT = """
import sys
path, text, threads = sys.argv[1:]
{}
print(vector.tolist(), flush=True)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def pip(python, *words):
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *words], check=True, stdout=2)


def environment(folder, *requirements):
    """Returns its Python. It has no pip, which is no part of either side."""
    venv.create(folder, symlinks=True)
    pip(python := folder / "bin" / "python", "install", "--quiet", *requirements)
    return python


def megabytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


def prepared(name, folder):
    """Saves the model and its int8 graphs. Returns the graphs, and the text's vector in fp32."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    from imkern.tools.bench import onnx_rival

    model = AutoModel.from_pretrained(name, attn_implementation="eager")  # which its fusions know
    tokenizer = AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        exact = model(torch.tensor([tokenizer(TEXT).input_ids]))[0][0].mean(0).numpy()
    tokenizer.backend_tokenizer.no_padding()
    for part in model, tokenizer:
        part.save_pretrained(folder)
    onnx_rival.export(model, INPUTS, plain := folder / "plain.onnx")
    quantize_dynamic(plain, small := folder / "small.onnx")
    sizes = model.config.num_attention_heads, model.config.hidden_size
    optimize_model(str(plain), "bert", *sizes, opt_level=0).save_model_to_file(str(plain))
    onnx_rival.quantize(plain, fused := folder / "fused.onnx")
    return {"onnxruntime, fused": fused, "onnxruntime, with int8 embeddings too": small}, exact


def measured(python, code, path, exact):
    words = python, "-I", "-c", SCRIPT.format(code), path, TEXT, str(torch.get_num_threads())
    process, starting = timed(partial(subprocess.Popen, words, stdout=subprocess.PIPE))
    with process:
        line, answering = timed(process.stdout.readline)
        vector, peak = numpy.array(json.loads(line)), int(process.stdout.readline())
    cosine = vector @ exact / numpy.linalg.norm(vector) / numpy.linalg.norm(exact)
    return {"seconds": starting + answering, "peak_mib": peak / 1024, "cosine": float(cosine)}


def compared(name, folder, ours, theirs, rounds):
    graphs, exact = prepared(name, folder)
    ways = {"imkern": (ours, IMKERN, folder)}
    ways |= {way: (theirs, ONNXRUNTIME, graph) for way, graph in graphs.items()}
    turns = {way: partial(measured, *given, exact) for way, given in ways.items()}
    take_turns(turns)  # which fills the system's cache of files
    return {
        way: {key: median(run[key] for run in runs) for key in runs[0]}
        for way, runs in take_turns(turns, rounds).items()
    }


def main(argv=None):
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("--wheel", type=Path, default=ROOT, help="of imkern (default: build this checkout)")
    add("--models", nargs="+", choices=MODELS, default=[*MODELS])
    add("--rounds", type=int, default=9)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "server.txt").write_text(SLIM.read_text().split("# The server")[1])
        ours = environment(root / "imkern", "-r", SLIM)
        pip(ours, "install", "--quiet", "--no-deps", args.wheel.resolve())
        rival = "onnxruntime", "tokenizers", "-r", root / "server.txt", "--constraint", SLIM
        theirs = environment(root / "onnxruntime", *rival)
        sizes = {name: megabytes(root / name) for name in ("imkern", "onnxruntime")}
        models = {
            name: compared(MODELS[name], root / name, ours, theirs, args.rounds)
            for name in args.models
        }
    show(environments_mb=sizes, models=models)


if __name__ == "__main__":
    main()
