"""Check a repaired model's certificate again, from its files alone."""

import argparse
from collections.abc import Iterator
from typing import Any

from imkern.cli import certificates, options, processes
from imkern.runtime import display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, meaning="the --out of a repair, or its hub name")
    options.add_device_option(parser)
    options.add_precision_option(parser, "the model's own alone")
    certificates.add_evidence_option(parser)


def _precisions(found: dict[str, Any]) -> Iterator[str]:
    certified, checked = found["certified_precisions"], found["checked_precisions"]
    for name, used in checked.items():
        theirs = f"was made with {certified[name]}" if name in certified else "does not cover it"
        yield f"{name} was checked with {used}, and the certificate {theirs}."
    for name in certified.keys() - checked.keys():
        yield f"It also covers {name}, which was not checked. Add --precision {name} for that."


def run(args: argparse.Namespace) -> int:
    from imkern.runtime.certificates.served import WITHOUT_EVIDENCE, failure
    from imkern.tools.warp.certify.verify import verify

    with processes.joined(args) as shard:
        found = verify(options.folder(args), args.device, args.precision, shard, args.evidence)
    if shard.rank:
        return 0
    if problems := found["problems"]:
        words = failure(problems)
    elif found["checked"] != "rows":
        words = WITHOUT_EVIDENCE
    else:
        rows, variants = (display.counted(found[kind], kind) for kind in ("rows", "variants"))
        every, their = ("its", "its") if found["rows"] == 1 else ("all", "their")
        covered = f" and {their} {variants}" if found["variants"] else ""
        words = (
            f"The certificate holds for {every} {rows}{covered}. "
            f"The closest is {found['least_slack']:.3g} above its margin."
        )
    precisions = _precisions(found) if found["checked"] == "rows" else ()
    notes = map(display.printable, filter(None, [found["unrecorded"], *precisions]))
    options.show(args, found | {"holds": not problems}, "\n".join([words, *notes]))
    return 1 if problems else 0
