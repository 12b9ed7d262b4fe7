"""Compile every Triton kernel for a GPU that is not there, and report its resources as JSON.

    python -m tests.kernels.compile_triton 90 --dtype bfloat16 --hidden 768 --heads 12

The real schedules run on meta tensors and Triton's own launcher specialises each call, so what
is compiled here is what a GPU would be given.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from imkern.connection.layer import Layer
from imkern.connection.plan import Plan
from imkern.connection.solver import Solver
from imkern.connection.weights import Parameter
from imkern.kernels import backends
from imkern.kernels.contract import Sequences, state_dtype


def compile_instead_of_launching(architecture):
    """Returns a dict that fills with the compiled kernels, and a list that fills with grids."""
    compiled, grids, run = {}, [], triton.JITFunction.run

    def warm_up(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel
        grids.append((*grid, 1)[:2])

    triton.JITFunction.run = warm_up
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    return compiled, grids


def training_step(dtype, hidden, heads, solver, p, count, length):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    state, tokens, inner = state_dtype(dtype), count * length, 4 * hidden
    linears = [(hidden, hidden)] * 4 + [(inner, hidden), (hidden, inner)]
    shapes = [shape for out, into in linears for shape in ((out, into), (out,))] + [(hidden,)] * 4
    parameters = [Parameter(empty(*shape), empty(*shape, dtype=state)) for shape in shapes]
    settings = (2, solver, 0.1, 1.0, "increment", "unrolled", 0.0, heads, 1e-12, 1e-12, p, p, p)
    plan = Plan(*settings, "triton", dtype, "everything")
    sequences = Sequences(empty(count + 1, dtype=torch.int64), tokens, length)
    layer = Layer(
        backends.module("triton"), parameters, sequences, empty(1, dtype=torch.int64), plan
    )
    solver = Solver(layer, empty(tokens, hidden, dtype=state), plan)
    solver.backward(*solver.solve())


def resources(kernel):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "name": kernel.name,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": kernel.metadata.shared,
        "tf32": ".tf32" in kernel.asm["ptx"],
        "wide_offsets": bool(
            re.search(r"tt\.addptr.*ptr<\w*f\d+>>, tensor<[\dx]+i64>", kernel.asm["ttir"])
        ),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("architecture", type=int)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--precision", default="highest")
    args = parser.parse_args()
    torch.set_float32_matmul_precision(args.precision)
    compiled, grids = compile_instead_of_launching(args.architecture)

    def both_solvers(count, length):
        for solver, p in (("polyak", 0.1), ("gradient", 0.0), ("anderson", 0.0)):
            sizes = (getattr(torch, args.dtype), args.hidden, args.heads)
            training_step(*sizes, solver, p, count, length)

    both_solvers(32, 128)
    first = len(compiled)
    for shape in [(1, 1), (3, 7), (16, 16), (70_000, 512)]:
        both_solvers(*shape)
    report = [resources(kernel) for kernel in compiled.values()]
    largest = [max(axis) for axis in zip(*grids, strict=True)]
    print(
        json.dumps(
            {"kernels": report, "recompiled": len(compiled) - first, "largest_grid": largest}
        )
    )


if __name__ == "__main__":
    main()
