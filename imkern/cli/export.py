"""Write a model as ONNX, and check it in onnxruntime."""

import argparse
from pathlib import Path

from imkern.cli import certificates, options, outputs
from imkern.runtime import display
from imkern.runtime.certificates.served import WITHOUT_EVIDENCE
from imkern.runtime.data.rows import built_in_rows, first_texts

_WAIVABLE = "spelling", "windows", "prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add(
        "--text", type=Path, metavar="FILE", help="rows to check with (default: built-in sentences)"
    )
    for setting in _WAIVABLE:
        add(f"--no-{setting}", action="store_true", help=f"export a model without its {setting}")
    options.add_column_options(parser)
    certificates.add_verify_options(parser)


def run(args: argparse.Namespace) -> int:
    outputs.check_new_folder(args.out, Path(args.model))

    from imkern.tools.export.export import GRAPH, TEXTS, export

    folder = options.folder(args)
    certificate = certificates.certificate_to_check(args, folder)
    columns = options.columns(args) if args.text else None
    texts = first_texts(args.text or built_in_rows(), columns, TEXTS)
    waived = [setting for setting in _WAIVABLE if getattr(args, f"no_{setting}")]
    found = export(folder, args.out, texts, options.notify, certificate, waived)
    lines = [
        f"Wrote {args.out / GRAPH}, from {', '.join(found['inputs'])} to {found['output']}.",
        f"On {display.counted(found['texts'], 'texts')}, onnxruntime differs from imkern by "
        f"{found['difference']:.1e}.",
    ]
    if found["subtracted"]:
        lines.append("The model's thresholds are already taken off the logits.")
    if (held := found["certificate"]) and held["least_slack"] is None:
        lines.append(WITHOUT_EVIDENCE)
    elif held:
        rows, variants = (display.counted(held[kind], kind) for kind in ("rows", "variants"))
        lines.append(f"The certificate holds there too, for {rows} and {variants}.")
    lines += [f"Not in the graph: {note}" for note in found["not_carried"]]
    options.show(args, found, "\n".join(map(display.printable, lines)))
    return 0
