"""What the commands that answer a file's texts share: their options, the model and the file."""

import argparse
import shutil
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from imkern.cli import certificates, options
from imkern.runtime.data.columns import Columns
from imkern.runtime.folders.folder import Folder
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.shards import Shard
from imkern.runtime.predict.text_model import TextModel
from imkern.runtime.predict.zero_shot import with_candidates
from imkern.runtime.reading import read_model
from imkern.runtime.storage import drafts

STANDARD_INPUT = "-"


def add_options(parser: argparse.ArgumentParser) -> None:
    saved = "one that the model is saved with (default: its own)"
    parser.add_argument("--prompt-name", metavar="NAME", help=saved)
    add = parser.add_argument_group("zero-shot", "For an NLI model.").add_argument
    add("--candidate-labels", metavar="A,B", help="choose among these")
    add("--hypothesis-template", metavar="TEXT", help="(default: 'This example is {}.')")
    add("--multi-label", action="store_true", help="score each label by itself")
    certificates.add_verify_options(parser)
    options.add_data_options(parser)


def prompted_model(folder: Folder, args: argparse.Namespace, shard: Shard) -> TextModel:
    model = options.model(read_model, folder, args, shard)
    if not args.prompt_name:
        return model
    return model.changed(encoder=replace(model.encoder, prompt_name=args.prompt_name))


def zero_shot(model: TextModel, args: argparse.Namespace) -> TextModel:
    """The model as it is, unless there are candidate labels."""
    return with_candidates(model, args.candidate_labels, args.hypothesis_template, args.multi_label)


def columns(model: TextModel, args: argparse.Namespace) -> Columns:
    classes = model.classes if isinstance(model, Classifier) else None
    return model.head.reading(options.columns(args, classes))


def as_file(source: str, files: ExitStack) -> str | Path:
    """Rows are read twice, so standard input is copied to a file, which lasts as `files` does."""
    if source != STANDARD_INPUT:
        return source
    path = files.enter_context(drafts.scratch(Path(tempfile.gettempdir()))) / "stdin.txt"
    with path.open("wb") as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
    return path


def alias(source: str | None) -> str | None:
    """What messages call the source, in place of its path."""
    return "standard input" if source == STANDARD_INPUT else None
