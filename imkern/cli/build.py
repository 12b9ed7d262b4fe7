"""Compile the kernels ahead of time; no GPU is needed."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from imkern.cli import options
from imkern.errors import ImkernError
from imkern.runtime.arrays import DType, as_dtype
from imkern.runtime.compiled import extensions
from imkern.runtime.compiled.native import OLDEST_GPU
from imkern.runtime.compiled.processor import own_target
from imkern.runtime.folders.families import UnfusableError
from imkern.runtime.folders.kinds import has_no_head
from imkern.runtime.folders.sentences import read_sentence_folder

_NO_LAUNCHERS = (
    "Triton's first launch will still need a C compiler and a writable cache. To avoid that, set "
    "TRITON_LIBCUDA_PATH to any one folder, both now and when serving."
)
_PRECISIONS = (*options.DTYPES, "int8")


def _precisions(given: str) -> list[str]:
    names = [name.strip() for name in given.split(",")]
    if not {*names} <= {*_PRECISIONS}:
        raise argparse.ArgumentTypeError(f"{given!r} must list some of {', '.join(_PRECISIONS)}")
    return names


def _served_in(stored: DType) -> list[str]:
    own = [name for name, dtype in options.DTYPES.items() if dtype is stored]
    return own if stored in (DType.FLOAT16, DType.BFLOAT16) else ["fp16", "fp32"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Triton's kernels are built for the sizes of MODEL, and for --dtype."
    options.add_model_argument(parser, options.DEFAULT_MODEL)
    add = parser.add_argument
    add(
        "--arch",
        metavar="A,A",
        help="avx512, avx2, baseline, sm_80, sm_90, ... (default: this machine's)",
    )
    add("--backend", choices=("cuda", "triton"), default="cuda", help="triton alone needs no nvcc")
    add(
        "--dtype",
        type=_precisions,
        metavar="D,D",
        help=f"{', '.join(_PRECISIONS)} (default: MODEL's own, and fp16 too if that is fp32)",
    )
    options.add_connection_options(parser)


def _targets(given: str | None) -> list[str]:
    import torch

    if given is None:
        gpus = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        return [own_target(), *sorted({f"sm_{major}{minor}" for major, minor in gpus})]
    targets = [target.strip().lower() for target in given.split(",")]
    for target in targets:
        number = re.fullmatch(r"sm_(\d{2,3})", target)
        if target not in extensions.TARGETS and not (number and int(number[1]) >= OLDEST_GPU):
            raise ImkernError(
                f"--arch {target!r} must be one of {list(extensions.TARGETS)}, or "
                f"sm_{OLDEST_GPU} or later."
            )
    return targets


def _build_triton(architecture: int, args: argparse.Namespace) -> str:
    import torch
    import triton

    from imkern.on_torch.autograd import first_use
    from imkern.on_torch.engine.frozen import beside_int8
    from imkern.on_torch.kernels.triton.ahead import build_launchers, compiling_for
    from imkern.on_transformers import dry_run
    from imkern.on_transformers.folders import read_config

    model_config, saved = read_config(folder := options.folder(args))
    settings = None, options.connection_config(args, saved)
    heads = []
    if has_no_head(folder):
        with suppress(UnfusableError):  # sentence-transformers then pools, in torch
            heads.append(read_sentence_folder(folder)[1])
    stored = as_dtype(model_config.dtype or "float32")

    def trace_inference(dtype: torch.dtype, in_int8: bool) -> None:
        every_candidate = architecture >= 80 and dtype.itemsize == 2
        # Hidden states keep the dtype of a model's files, unless the model itself is cast.
        for setting, hidden in product(settings, {dtype, stored.in_torch}):
            spec = dry_run.meta_spec(model_config, setting, hidden)
            for whole in spec, *map(spec.with_head, heads):
                dry_run.trace_inference(whole, dtype, every_candidate, in_int8)

    with compiling_for(architecture) as compiled:
        for name in args.dtype or _served_in(stored):
            if name == "int8":  # which nothing trains in
                trace_inference(beside_int8(divmod(architecture, 10)), in_int8=True)
                continue
            trace_inference(dtype := options.DTYPES[name].in_torch, in_int8=False)
            with suppress(UnfusableError):  # a family whose kernels are for inference alone
                for setting, use in product(settings, (first_use.forward, first_use.backward)):
                    dry_run.trace_layers(model_config, setting, dtype, use)
        dry_run.trace_repair(model_config)
        if triton.knobs.nvidia.libcuda_path:
            build_launchers(compiled)
        else:
            print(_NO_LAUNCHERS, file=sys.stderr)
    return str(triton.knobs.cache.dir)


def _build(target: str, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Builds each back end for `target`, and yields its name and its path."""
    if not target.startswith("sm_"):
        yield "cpu", str(extensions.kernels(target).build())
        return
    from imkern.on_torch.kernels.cuda import compiled as cuda

    architecture = int(target.removeprefix("sm_"))
    if args.backend == "cuda":
        yield "cuda", str(cuda.extension(architecture).build())
    yield "triton", _build_triton(architecture, args)  # `cuda` needs its attention


def run(args: argparse.Namespace) -> int:
    built = []
    for target in _targets(args.arch):
        print(f"Building for {target}", file=sys.stderr)
        built += [
            {"arch": target, "backend": name, "path": path} for name, path in _build(target, args)
        ]
    built.append({"arch": "any", "backend": "text", "path": str(extensions.decoder().build())})
    lines = (f"{row['arch']:<10}{row['backend']:<8}{row['path']}" for row in built)
    options.show(args, {"format": 1, "built": built}, "\n".join(lines))
    return 0
