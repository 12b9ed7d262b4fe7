"""Write a model as ONNX, and check it in onnxruntime."""

import argparse
from pathlib import Path

from imkern import text
from imkern.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add(
        "--text", type=Path, metavar="FILE", help="rows to check with (default: built-in sentences)"
    )


def run(args: argparse.Namespace) -> int:
    options.check_new_folder(args.out, Path(args.model))
    with options.needing("onnx"):
        from imkern.tasks.export.export import GRAPH, export

    options.quieten_transformers()
    found = export(args.model, args.out, args.text, options.notify)
    lines = [
        f"Wrote {args.out / GRAPH}, from {', '.join(found['inputs'])} to {found['output']}.",
        f"On {text.counted(found['texts'], 'texts')}, onnxruntime differs from imkern by "
        f"{found['difference']:.1e}.",
    ]
    if held := found["certificate"]:
        rows, variants = (text.counted(held[kind], kind) for kind in ("rows", "variants"))
        lines.append(f"The certificate holds there too, for {rows} and {variants}.")
    lines += [f"Not in the graph: {one}" for one in found["not_carried"]]
    options.show(args, found, "\n".join(map(text.printable, lines)))
    return 0
