"""Everything that needs a GPU, with no network. Each run ends within thirty minutes.

python benches/gpu.py [check | tiles | more] [--out FOLDER]    writes one archive
python benches/gpu.py --rehearse                               runs `check` on the CPU, tiny
python benches/gpu.py report ARCHIVE ...                       needs no GPU

`check` measures every target, the most important first, and prints the tables as they come. It also
runs the most telling tests. `tiles` searches tile sizes, and `more` has the slower tests. `report`
turns archives into results, the table of tiles and docs/gpu.md. It needs torch, triton,
transformers and pytest. imkern need not be installed, and a part that needs another package is
skipped without it.
"""

import argparse
import io
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benches import gpu_report  # noqa: E402

SECONDS = 1770
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -q -p no:cacheprovider"
CONTRACT, TARGETS = f"{PYTEST} tests/kernels/test_contract.py", f"{PYTHON} -m benches.targets"
SHARED = " -n 2" if find_spec("xdist") else ""  # for tests whose time is the compiler's
SANITIZE = "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --tool"
BUILDING = ("ninja", "pybind11")  # the `cpu` and `cuda` back ends
TINY = "--backend triton --compiler aot_eager --layers 1 --heads 1 --batch 2 --length 4 --rounds 1"
BUILD_CUDA = f"{PYTHON} -c \"from imkern.runtime import backends; backends.check('cuda', 'cuda')\""
TINY_SERVER = "--layers 1 --texts 8 --callers 2 --rounds 1"
REPAIRING = "osqp", "symspellpy", "confusable_homoglyphs"
SERVING = "starlette", "uvicorn", "prometheus_client", "psutil", *REPAIRING[1:]


class Part(NamedTuple):
    command: str
    seconds: int = SECONDS  # from the start of its stage
    alone: bool = False  # a timing. Other parts that follow one another are one stage
    needs: tuple[str, ...] = ()  # modules or programs, without which it is skipped


def _needs(backend):
    return (*BUILDING, "nvcc") if backend == "cuda" else ()


def _check(rehearse):
    """The timings come in the order of their targets, after the compilers have had all cores."""
    timing = f"env TRITON_INTERPRET=1 {TARGETS} {TINY} --rows 1 3" if rehearse else TARGETS
    serving, shares = f"{PYTHON} -m benches.serving", max(CORES // 4, 1)

    def table(name, seconds):
        return {f"table-{name}.json": Part(f"{timing} table --models {name}", seconds, alone=True)}

    def tests(words, seconds, needs=()):
        return Part(f"{PYTEST} {words}", seconds, needs=needs)

    first = {
        f"kernels-{i}.log": f"{TARGETS} {TINY * rehearse} kernels --share {i} {shares}"
        for i in range(shares)
    }
    for name, size in product(gpu_report.MODELS, ("one", "batch", "real")):
        first[f"compile-{name}-{size}.log"] = f"{timing} compile --models {name} --sizes {size}"
    first["compile-training.log"] = f"{timing} training --layers 1 --rounds 1"
    inference = "tests/kernels/test_inference.py -k"
    dtypes = ("bfloat16", "float32", "float16 and not bfloat16", "float64")
    return {
        **{file: Part(command, 420) for file, command in first.items()},
        **({} if rehearse else {"compile-cuda.log": Part(BUILD_CUDA, 420, needs=_needs("cuda"))}),
        "graphs.log": tests("tests/engine/test_graphs.py", 420),
        "training-graphs.log": tests("tests/engine/test_training_graphs.py", 420),
        **table("polyak", 360),
        **table("stock", 180),
        "training.json": Part(f"{timing} training", 150, alone=True),
        "repair.json": Part(f"{timing} repair", 90, alone=True, needs=REPAIRING),
        "server-card.json": Part(f"{serving} card {TINY_SERVER * rehearse}", 180, True, SERVING),
        "server-cost.json": Part(f"{serving} cost {'--rounds 1' * rehearse}", 90, True, SERVING),
        "sixteen-bits.log": tests("tests/predict/test_on_a_gpu.py", 180, SERVING + REPAIRING),
        "certificates.log": tests("tests/warp/test_on_a_gpu.py", 180, BUILDING + REPAIRING),
        "int8.log": tests("tests/kernels/test_int8.py", 180),
        "candidates.log": tests(
            "tests/kernels/test_stored_slopes.py tests/kernels/test_candidates.py", 180
        ),
        "triton-tiles.log": tests("tests/kernels/test_triton_tiles.py", 180),
        "optimize.log": tests("tests/engine/test_optimize.py -k 'not lora'", 180),
        "families.log": tests("tests/engine/test_families.py -k 'each_back_end and triton'", 180),
        "inference.log": tests(f"{inference} 'not cuda and not budget'", 180),
        "devices.log": tests("tests/kernels/test_triton.py -k 'gpu or elements or bias'", 180),
        **{
            f"{backend}-{dtype.split()[0]}.log": tests(
                f"tests/kernels/test_contract.py -k '{backend} and {dtype}'", 180, _needs(backend)
            )
            for backend in ("triton", "cuda")[: 2 - rehearse]
            for dtype in dtypes
        },
        **(
            {}
            if rehearse
            else {"inference-cuda.log": tests(f"{inference} cuda", 180, _needs("cuda"))}
        ),
        "doctor.json": Part(f"{PYTHON} -m imkern doctor --json", 180, needs=BUILDING),
        **table("recipe", 180),
        **table("deberta", 180),
        **({} if rehearse else {"profile.json": Part(f"{timing} profile", alone=True)}),
    }


def runs(rehearse=False):
    """Each part is keyed by the file that gets its output."""
    search = f"{PYTHON} -m benches.tiles"
    tiles = {f"compile-{i}.log": Part(f"{search} --prepare {i} {CORES}", 280) for i in range(CORES)}
    tiles["tiles.json"] = Part(search, alone=True)
    memcheck = f"{SANITIZE} memcheck {CONTRACT} -k 'bfloat16 and"
    racecheck = f"{SANITIZE} racecheck {CONTRACT} -k 'bfloat16 and cuda and not attention'"
    timings = f"{PYTEST} --record={{out}}/kernels.json benches/test_kernels.py"
    more = {
        **{
            f"memcheck-{name}.log": Part(f"{memcheck} {name}'", 280, needs=_needs(name))
            for name in ("triton", "cuda")
        },
        "racecheck.log": Part(racecheck, 280, needs=_needs("cuda")),
        **{
            f"{Path(tests).stem}-{name}.log": Part(
                f"{PYTEST}{SHARED} tests/{tests} -k {name}", 280, needs=needs + _needs(name)
            )
            for tests, needs in (
                ("solvers", ()),
                ("engine/test_ops.py", ()),
                ("hf/test_masks.py", ()),
                ("warp/test_jacobians.py", REPAIRING),
            )
            for name in ("triton", "cuda")
        },
        **{
            f"sizes-{name}.log": Part(f"{PYTEST} tests/engine/test_real_sizes.py -k {name}", 280)
            for name in ("minilm", "modernbert", "mpnet", "nomic", "large")
        },
        "kernels.log": Part(timings, alone=True, needs=_needs("cuda")),
    }
    return {"check": _check(rehearse), "tiles": tiles, "more": more}


def _run_part(name, part, folder, deadline):
    """How it ended. Standard output goes to its file, and so do errors unless that is JSON."""
    if missing := [one for one in part.needs if not (find_spec(one) or shutil.which(one))]:
        return f"skipped: needs {', '.join(missing)}"
    if (seconds := deadline - time.monotonic()) <= 0:
        return "not reached"
    carried = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join([str(ROOT), *map(os.path.abspath, filter(None, carried))])
    variables = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    variables |= {"PYTHONUNBUFFERED": "1"} | ({} if part.alone else {"OMP_NUM_THREADS": "1"})
    words = [word.format(out=folder) for word in shlex.split(part.command)]
    with (folder / name).open("a") as out, (folder / name).with_suffix(".log").open("a") as log:
        try:
            process = subprocess.Popen(
                words, cwd=ROOT, env=variables, stdout=out, stderr=log, start_new_session=True
            )
        except FileNotFoundError:
            return "a program is missing"
        try:
            return "failed" if process.wait(seconds if seconds < math.inf else None) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it started
            process.wait()
            return "timed out"


def _pack(folder, record, archive):
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    files[f"status-{record['run']}.json"] = json.dumps(record, indent=1).encode()
    with tarfile.open(draft := archive.with_name(f".{archive.name}"), "w:gz") as tar:
        for name, data in sorted(files.items()):
            (entry := tarfile.TarInfo(name)).size = len(data := data.replace(bytes(ROOT), b"."))
            tar.addfile(entry, io.BytesIO(data))
    draft.replace(archive)


def run(name, parts, card, out):
    """The tables are printed and the archive is written at each change, so a kill loses nothing."""
    start, lock, shown = time.monotonic(), threading.Lock(), ""
    endings = dict.fromkeys(parts, "not reached")
    record = {"format": 1, "run": name, "card": card, "parts": endings}
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as parent, ThreadPoolExecutor(CORES) as pool:
        (folder := Path(parent, card)).mkdir()

        def save(news):
            with lock:
                _pack(folder, record, out / f"{card}-{name}.tar.gz")
                print(f"{time.monotonic() - start:4.0f} s  {news}", flush=True)

        def one(file, began):
            deadline = min(began + parts[file].seconds, start + SECONDS)
            deadline = math.inf if card == gpu_report.REHEARSAL else deadline
            endings[file] = _run_part(file, parts[file], folder, deadline)
            save(f"{file}: {endings[file]}")

        for _, stage in groupby(parts, lambda file: parts[file].alone and file):
            running = [pool.submit(one, file, time.monotonic()) for file in stage]
            while running:
                done, running = wait(running, timeout=1)
                for future in done:
                    future.result()
                if (tables := gpu_report.so_far(folder)) != shown:
                    save(f"so far:\n\n{(shown := tables)}\n")
    print(shown)
    return int(any(not ending.startswith(("passed", "skipped")) for ending in endings.values()))


def card():
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU.")
    return re.sub(r"\W+", "-", torch.cuda.get_device_name()).lower()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", nargs="?", default="check", choices=[*runs(), "report"])
    parser.add_argument("archives", nargs="*", type=Path, metavar="ARCHIVE")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the archive")
    parser.add_argument("--list", action="store_true", help="print the commands, and run none")
    parser.add_argument("--only", nargs="+", metavar="FILE", help="run these parts of the list")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU and no time limits")
    args = parser.parse_args()
    if args.run == "report":
        return gpu_report.report(args.archives)
    if args.rehearse and args.run != "check":
        parser.error("only `check` can be rehearsed")
    parts = runs(args.rehearse)[args.run]
    if unknown := {*(args.only or ())} - parts.keys():
        parser.error(f"{args.run} has no part {min(unknown)}. --list shows its parts")
    parts = {file: part for file, part in parts.items() if file in (args.only or parts)}
    if args.list:
        print(*(f"{file}: {part.command}" for file, part in parts.items()), sep="\n")
        return 0
    name = gpu_report.REHEARSAL if args.rehearse else card()
    return run(args.run, parts, name, args.out.resolve())


if __name__ == "__main__":
    sys.exit(main())
