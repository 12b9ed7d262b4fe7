"""Everything that needs a GPU, with no network: python benches/gpu.py [PART ...]

Each part is stopped short of ten minutes. Results go to benches/results/<the card's name>/, and
status.json there says how each part ended. imkern need not be installed, but its dependencies
must be, and pytest, pytest-benchmark and hypothesis. --list prints the commands and runs none.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570
PYTHON = shlex.quote(sys.executable)
PYTEST, SERVING = f"{PYTHON} -m pytest -q", f"{PYTHON} -m benches.serving"
MODELS = f"{PYTEST} benches/test_models.py --full"
CONTRACT = f"{PYTEST} tests/kernels/test_contract.py"
NO_COMPILER_REPORTS = "-k 'not (cpu or compiles or tf32 or 70000)'"
SANITIZE = "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --tool"
# Each is keyed by the file that gets its standard output.
PARTS = {
    "doctor.json": f"{PYTHON} -m imkern doctor --json",
    "contract.log": f"{CONTRACT} tests/kernels/test_triton.py {NO_COMPILER_REPORTS}",
    "connection.log": f"{PYTEST} tests/solvers -k 'not cpu'",
    "models.log": f"{PYTEST} tests/models/test_masks.py tests/runtime -k 'not cpu'",
    "properties.log": f"{PYTEST} tests/reliability/test_properties.py -k 'not cpu'",
    "repair.log": f"{PYTEST} tests/warp/test_jacobians.py -k 'not cpu'",
    "memcheck.log": f"{SANITIZE} memcheck {CONTRACT} -k 'bfloat16 and (cuda or triton)'",
    "racecheck.log": f"{SANITIZE} racecheck {CONTRACT} -k 'bfloat16 and cuda and not attention'",
    "kernels.log": f"{PYTEST} benches/test_kernels.py --benchmark-json={{out}}/kernels.json",
    **{
        f"batch{size}.log": f"{MODELS} -k [{size}x --benchmark-json={{out}}/models-{size}.json"
        for size in (1, 8, 32, 256)
    },
    "threads.json": f"{SERVING} threads",
    "grid.json": f"{SERVING} grid 1x16 1x128 8x128 32x128 4x512 --rounds 20",
}


def main():
    commands = {Path(file).stem: (file, command) for file, command in PARTS.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(commands))
    parser.add_argument("--out", type=Path, help="another folder for the results")
    parser.add_argument("--list", action="store_true")
    args = parser.parse_args()
    if unknown := sorted(set(args.parts) - commands.keys()):
        parser.error(f"there is no part {unknown}; choose from {list(commands)}")
    chosen = {name: commands[name] for name in args.parts or commands}
    if args.list:
        print(*(f"{name}: {command}" for name, (_, command) in chosen.items()), sep="\n")
        return 0
    return run(chosen, (args.out or ROOT / "benches" / "results" / card()).resolve())


def card():
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU.")
    return re.sub(r"\W+", "-", torch.cuda.get_device_name()).lower()


def run(parts, out):
    out.mkdir(parents=True, exist_ok=True)
    record = out / "status.json"
    status = json.loads(record.read_text()) if record.exists() else {"format": 1}
    variables = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    for name, (file, command) in parts.items():
        words = ["timeout", str(SECONDS), *(w.format(out=out) for w in shlex.split(command))]
        done = subprocess.run(words, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)
        (out / file).write_text(done.stdout.replace(str(ROOT), "."))
        endings = {0: "passed", 124: "timed out", 127: "a program is missing"}
        status[name] = endings.get(done.returncode, "failed")
        record.write_text(json.dumps(status, indent=1))
        print(f"{name}: {status[name]}")
    return int(any(status[name] != "passed" for name in parts))


if __name__ == "__main__":
    sys.exit(main())
