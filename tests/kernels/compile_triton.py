"""Compile every Triton kernel for a GPU that is not there, and report its resources as JSON.

python -m tests.kernels.compile_triton 90 --dtype bfloat16 --hidden 768 --heads 12

Several sets of options, with + between them, give a report each. So does the word `launches`.
"""

import argparse
import json
import re
import sys
from functools import partial

import torch
import triton
from transformers import AutoConfig, BertConfig, ModernBertConfig

from benches.targets import DEBERTA_V3
from imkern import IMConfig
from imkern.on_torch.autograd.first_use import backward
from imkern.on_torch.engine.checks import inference, inference_in_int8
from imkern.on_torch.engine.choices import nth_candidate
from imkern.on_torch.kernels.triton import attention_kernels, fused_product, norm, self_attention
from imkern.on_torch.kernels.triton.ahead import compiling_for, resources
from imkern.on_transformers.dry_run import meta_spec, trace_inference, trace_layers, trace_repair
from imkern.runtime import backends
from imkern.runtime.contract import (
    ACTIVATIONS,
    POOLINGS,
    Attended,
    DeferredNorm,
    Dropout,
    Field,
    Heads,
    Norm,
    Relative,
    Residual,
    Sequences,
    TableGradients,
)
from imkern.runtime.engine.spec import HeadSpec, Normalize
from tests.kernels import launch_triton

FEATURES = {
    "tf32": ("ptx", r"\.tf32"),
    "mma": ("ptx", r"mma\.sync"),
    "integer_product": ("ptx", r"mma\S*\.s8\.s8|tcgen05\.mma\S*kind::i8"),
    "loop": ("ttgir", r"scf\.for"),
    "wgmma": ("ptx", r"wgmma\.mma_async"),
    "tcgen05": ("ptx", r"tcgen05\.mma"),
    "wide_loads": ("ptx", r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.(cg\S* .*0x10|bulk)"),
    "wide_offsets": ("ttir", r"tt\.addptr.*!tt\.ptr<\w*f\d+>>?, (tensor<[\dx]+)?i64|descriptor_"),
    "approximate": ("ttir", r"(math\.exp2?|math\.r?sqrt|arith\.divf) .*f32"),
}


def takes_its_turn(ptx):
    """Whether it waits for the kernel before it, ahead of its first access to the card's memory."""
    first = re.search(r"griddepcontrol\.wait|\b(ld|st)\.global|cp\.async", ptx)
    return first[0].startswith("grid")


def lacks_a_buffer(kernel):
    """Whether tensor cores read a streamed tile that has fewer buffers than there are stages."""
    short = set()
    for line in kernel.asm["ttgir"].splitlines():
        result, *given = re.findall(r"%\w+", line) or [None]
        if "warp_group_dot " in line and short & {*given}:
            return True
        made = re.search(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", line)
        viewed = "ttg.memdesc_" in line and given[0] in short
        if viewed or (made and int(made[1]) < kernel.metadata.num_stages):
            short.add(result)
        elif line.lstrip().startswith("%"):  # the two halves of the VJP share their names
            short.discard(result)
    return False


def only_products():
    """Until `compiling_for` ends, and puts its own `run` back."""
    run, modules = triton.JITFunction.run, (attention_kernels.__name__, fused_product.__name__)

    def chosen(self, *args, **options):
        return run(self, *args, **options) if self.fn.__module__ in modules else None

    triton.JITFunction.run = chosen


def options_of_a_layer(dtype, hidden, count):
    """What BERT's first tiles do not reach: other tiles, activations and relative positions."""
    kernels = backends.module("triton")
    with torch.device("meta"):
        qkv, x = (torch.empty(2048, n * hidden, dtype=dtype) for n in (3, 1))
        offsets, places, buckets, seed = (torch.empty(n).long() for n in (65, 2048, 513, 1))
        vectors, biases = torch.empty(hidden, 512), torch.empty(32, count)
        out, gain = Attended(x, torch.empty(2048, count)), torch.empty(hidden)
    heads = Heads(Sequences(offsets, 2048, 128), count, Dropout(0.1, seed, 2))  # which are ragged
    kernels.attention_vjp(qkv, out, x, heads, self_attention.tiles_for("vjp", qkv, heads)[-1])

    deberta = Relative(0.1, buckets, None, vectors, vectors, places)
    heads = heads._replace(relative=deberta)
    kernels.attention_jvp(qkv, out, qkv, heads)
    kernels.attention_vjp_tangent(qkv, out, x, qkv, out, x, heads)
    mpnet = Relative(0.1, buckets, biases, places=places, into=TableGradients(biases))
    kernels.attention_vjp(qkv, out, x, heads._replace(relative=mpnet))

    for name in ACTIVATIONS[1:]:
        kernels.activate_vjp_tangent(x, x, x, x, name, gated=name == "silu")
    settings = Norm(gain, gain, 1e-5)
    y = DeferredNorm(DeferredNorm(x, x, settings), x, settings)  # which takes the most registers
    for tile in norm.tiles_for(x)[1:]:
        norm.residual_into(y, x.float(), x, Field(1.0, 1.0), Residual(x, out.lse), x, tile=tile)


def report(options):
    parser = argparse.ArgumentParser()
    parser.add_argument("architecture", type=int)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--precision", default="highest")
    parser.add_argument("--both-blocks", action="store_true")
    parser.add_argument("--frozen", choices=("stock", "all"), help="inference too")
    parser.add_argument("--reshape", action="store_true", help="then try other batches")
    parser.add_argument("--products", action="store_true", help="leave out the row kernels")
    parser.add_argument("--families", nargs="+", help="whole models, and nothing else")
    parser.add_argument("--options", action="store_true", help="a layer's, and nothing else")
    parser.add_argument("--int8", action="store_true", help="a stock layer in int8, alone")
    parser.add_argument("--every-candidate", action="store_true")
    args = parser.parse_args(options)
    torch.set_float32_matmul_precision(args.precision)
    sizes = {"hidden_size": args.hidden, "num_attention_heads": args.heads}
    dtype = getattr(torch, args.dtype)

    def fused(job):
        return nth_candidate(job.candidates[0] == "cublas")(job)

    def split(job):
        tiles = (way for way in job.candidates[1:] if job.candidates[0] == "cublas")
        return next(
            (way for way in tiles if fused_product.Tile(*way).splits > 1), job.candidates[0]
        )

    def whole_models():
        for family in args.families:
            fields = {"num_hidden_layers": 2, "architectures": ["ForSequenceClassification"]}
            fields |= sizes | {
                "intermediate_size": 4 * args.hidden,
                "pooler_hidden_size": args.hidden,
            }
            fields |= DEBERTA_V3 if family.startswith("deberta") else {}
            config = IMConfig(solver="polyak", layers=[0]) if family == "bert" else None
            spec = meta_spec(AutoConfig.for_model(family, **fields), config, dtype)
            for one in spec, spec.with_head(HeadSpec(POOLINGS, (Normalize(),), skips_prompt=True)):
                trace_inference(one, dtype, args.every_candidate)
        if args.architecture >= 80:  # a split sum
            model = BertConfig(num_hidden_layers=1, intermediate_size=args.hidden, **sizes)
            trace_layers(model, None, dtype, partial(inference, choose=split), [(1, 128)])

    def every_solver(*shapes):
        solvers = ("polyak", 0.1), ("gradient", 0.0), ("anderson", 0.0)
        for solver, p in solvers[:1] if args.products else solvers:  # which has all four forms
            model = BertConfig(
                intermediate_size=4 * args.hidden,
                num_hidden_layers=1,
                hidden_dropout_prob=p,
                attention_probs_dropout_prob=p,
                **sizes,
            )
            trace_layers(model, IMConfig(solver=solver, steps=2), dtype, backward, shapes)
            if args.frozen == "all":
                trace_layers(
                    model,
                    IMConfig(solver=solver, steps=2),
                    dtype,
                    partial(inference, choose=fused),
                    shapes,
                )
        if args.frozen == "stock":
            trace_layers(model, None, dtype, partial(inference, choose=fused), shapes)
        if args.both_blocks:
            rates = {"attention_dropout": 0.1, "mlp_dropout": 0.1}
            modern = ModernBertConfig(num_hidden_layers=2, **sizes, **rates)
            modern.layer_types[0] = "sliding_attention"  # BERT has compiled the global kind
            trace_layers(modern, IMConfig(solver="polyak", steps=1), dtype, backward, shapes)
        for shape in shapes:
            trace_repair(model, shape)

    with compiling_for(args.architecture) as compiled:
        if args.products:
            only_products()
        if args.families:
            whole_models()
        elif args.int8:
            model = BertConfig(num_hidden_layers=1, intermediate_size=4 * args.hidden, **sizes)
            choose = fused if args.architecture >= 80 else None  # as `has_choices` decides
            trace_layers(model, None, dtype, partial(inference_in_int8, choose=choose), [(32, 128)])
        elif args.options:
            options_of_a_layer(dtype, args.hidden, args.heads)
        else:  # for small and large tiles, and for short and long texts
            every_solver((32, 128), (8, 512), *[(1, 128)] * (args.frozen == "all"))
        first = len(compiled.kernels)
        if args.reshape:
            every_solver((1, 1), (3, 7), (8, 16), (70_000, 512))
    kernels = [
        resources(kernel)
        | {"name": kernel.name, "lacks_a_buffer": lacks_a_buffer(kernel)}
        | {"takes_its_turn": takes_its_turn(kernel.asm["ptx"])}
        | {name: bool(re.search(text, kernel.asm[code])) for name, (code, text) in FEATURES.items()}
        for kernel in compiled.kernels.values()
    ]
    largest = [max((*grid, 1)[axis] for grid in compiled.launches) for axis in (0, 1)]
    return {"kernels": kernels, "recompiled": len(kernels) - first, "largest_grid": largest}


if __name__ == "__main__":
    for options in map(str.split, " ".join(sys.argv[1:]).split("+")):
        print(json.dumps(launch_triton.report() if options == ["launches"] else report(options)))
