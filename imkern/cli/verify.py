"""Check a repaired model's certificate again, from its files alone."""

import argparse

from imkern.cli import certificates, options, processes
from imkern.runtime import display
from imkern.runtime.certificates import served


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_argument(parser, meaning="the --out of a repair, or its hub name")
    options.add_device_option(parser)
    options.add_precision_option(parser, "the model's own alone")
    certificates.add_evidence_option(parser)


def run(args: argparse.Namespace) -> int:
    from imkern.tools.warp.certify.verify import verify

    with processes.joined(args) as shard:
        found = verify(options.folder(args), args.device, args.precision, shard, args.evidence)
    if shard.rank:
        return 0
    if problems := found["problems"]:
        words = served.failure(problems)
    elif found["checked"] != "rows":
        words = served.WITHOUT_EVIDENCE
    else:
        rows, variants = (display.counted(found[kind], kind) for kind in ("rows", "variants"))
        every, their = ("its", "its") if found["rows"] == 1 else ("all", "their")
        covered = f" and {their} {variants}" if found["variants"] else ""
        words = (
            f"The certificate holds for {every} {rows}{covered}. "
            f"The closest is {found['least_slack']:.3g} above its margin."
        )
    certified, checked = found["certified_precisions"], found["checked_precisions"]
    notes = [found["unrecorded"]] if found["unrecorded"] else []
    for name, used in checked.items():
        theirs = f"was made with {certified[name]}" if name in certified else "does not cover it"
        notes.append(f"{name} was checked with {used}, and the certificate {theirs}.")
        if problems and used != certified.get(name):
            notes.append(served.renewal(args.model, name))
    for name in certified.keys() - checked.keys() if found["checked"] == "rows" else ():
        notes.append(
            f"It also covers {name}, which was not checked. Add --precision {name} for that."
        )
    options.show(
        args, found | {"holds": not problems}, "\n".join([words, *map(display.printable, notes)])
    )
    return 1 if problems else 0
