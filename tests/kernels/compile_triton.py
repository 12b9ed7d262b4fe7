"""Compile every Triton kernel for a GPU that is not there, and report its resources as JSON.

python -m tests.kernels.compile_triton 90 --dtype bfloat16 --hidden 768 --heads 12

Several sets of options, with + between them, give a report each.
"""

import argparse
import json
import re
import sys

import torch
from transformers import BertConfig, ModernBertConfig

from imkern import IMConfig
from imkern.kernels.triton.ahead import compiling_for, resources
from imkern.models.dry_run import trace_layers, trace_repair

WIDE_OFFSET = r"tt\.addptr.*!tt\.ptr<\w*f\d+>>?, (tensor<[\dx]+)?i64"


def report(options):
    parser = argparse.ArgumentParser()
    parser.add_argument("architecture", type=int)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--precision", default="highest")
    parser.add_argument("--both-blocks", action="store_true")
    args = parser.parse_args(options)
    torch.set_float32_matmul_precision(args.precision)

    def every_solver(shape):
        for solver, p in (("polyak", 0.1), ("gradient", 0.0), ("anderson", 0.0)):
            model = BertConfig(
                hidden_size=args.hidden,
                intermediate_size=4 * args.hidden,
                num_attention_heads=args.heads,
                num_hidden_layers=1,
                hidden_dropout_prob=p,
                attention_probs_dropout_prob=p,
            )
            config, dtype = IMConfig(solver=solver, steps=2), getattr(torch, args.dtype)
            trace_layers(model, config, dtype, training=True, shape=shape)
        sizes = {"hidden_size": args.hidden, "num_attention_heads": args.heads}
        rates = {"attention_dropout": 0.1, "mlp_dropout": 0.1}
        modern = ModernBertConfig(num_hidden_layers=2, **sizes, **rates)
        modern.layer_types[0] = "sliding_attention"  # BERT has compiled the global kind
        if args.both_blocks:
            trace_layers(modern, IMConfig(steps=1), dtype, training=True, shape=shape)
        trace_repair(model, shape)

    with compiling_for(args.architecture) as compiled:
        every_solver((32, 128))
        first = len(compiled.kernels)
        for shape in [(1, 1), (3, 7), (16, 16), (70_000, 512)]:
            every_solver(shape)
    kernels = [
        resources(kernel)
        | {
            "name": kernel.name,
            "tf32": ".tf32" in kernel.asm["ptx"],
            "wide_offsets": bool(re.search(WIDE_OFFSET, kernel.asm["ttir"])),
        }
        for kernel in compiled.kernels.values()
    ]
    largest = [max((*grid, 1)[axis] for grid in compiled.launches) for axis in (0, 1)]
    return {"kernels": kernels, "recompiled": len(kernels) - first, "largest_grid": largest}


if __name__ == "__main__":
    for options in " ".join(sys.argv[1:]).split("+"):
        print(json.dumps(report(options.split())))
