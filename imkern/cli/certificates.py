"""The options about a model's certificate and its evidence."""

import argparse
from pathlib import Path

from imkern.cli.options import Group
from imkern.errors import ImkernError
from imkern.runtime.certificates.certificate import Certificate
from imkern.runtime.certificates.stored import certificate_of, published, read_evidence
from imkern.runtime.folders.folder import Folder
from imkern.runtime.storage.evidence import evidence_of


def add_evidence_option(parser: Group) -> None:
    where = "the folder with the certificate's rows (default: MODEL.evidence)"
    parser.add_argument("--evidence", type=Path, metavar="DIR", help=where)


def add_verify_options(parser: argparse.ArgumentParser) -> None:
    add_evidence_option(group := parser.add_argument_group("certificate"))
    group.add_argument(
        "--verify",
        action=argparse.BooleanOptionalAction,
        help="refuse a setting in which it does not hold (default: if the model has one)",
    )


def add_guard_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("evidence", "All that quotes a row is kept apart.").add_argument
    add(
        "--evidence",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a new folder for it (default: OUT.evidence), or the input model's; may be repeated",
    )
    add("--drop-guards", action="store_true", help="go on even if earlier guarantees are lost")


def evidence_places(args: argparse.Namespace, model: Folder) -> tuple[Path | None, Path]:
    """The input model's, if it is named, and the one for --out. What is in each tells which."""
    certificate = published(model) if args.evidence else None
    holding = (path for path in args.evidence if certificate and read_evidence(path, certificate))
    given = next(holding, None)
    if len(new := [path for path in args.evidence if path is not given]) > 1:
        raise ImkernError(f"Neither {new[0]} nor {new[1]} is the evidence of {model}.")
    return given, evidence_of(args.out or ".", *new)


def certificate_to_check(args: argparse.Namespace, folder: Folder) -> Certificate | None:
    if args.verify is False:
        return None
    if (certificate := certificate_of(folder, args.evidence)) is None and args.verify:
        raise ImkernError(f"{folder} has no certificate.json: it is not the output of a repair.")
    return certificate
