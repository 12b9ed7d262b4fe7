"""Compare models on clean and attacked texts, with intervals and a paired test."""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imkern.cli import options
from imkern.data.rows import stream_rows
from imkern.files import staged

if TYPE_CHECKING:
    from imkern.tasks.evaluation.scoring import Outcome

_MAX_ATTACKED = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="hub names or folders")
    add("data", metavar="DATA", help="labelled rows, AdvGLUE's JSON or a TextAttack log")
    add("--adversarial", metavar="FILE", help="AdvGLUE's JSON or a TextAttack log, beside DATA")
    add("--attack", type=int, default=50, metavar="N", help="clean rows to attack (default: 50)")
    add("--synonyms", type=Path, metavar="FILE", help="your own, a group on each line")
    add("--seed", type=int, default=0, help="for choosing the rows to attack")
    add("--predictions", type=Path, metavar="FILE", help="write each row's as JSON Lines")
    options.add_data_options(parser)
    options.add_execution_options(parser)


def _line(outcome: "Outcome", names: list[list[str]]) -> str:
    fields: dict[str, Any] = {"format": 1, **outcome.group._asdict(), "where": outcome.row.where}
    for key, values in (("labels", outcome.labels), ("predictions", outcome.predictions)):
        fields[key] = [of[value] for of, value in zip(names, values, strict=True)]
    return json.dumps(fields | {"texts": outcome.texts}) + "\n"


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.attack <= _MAX_ATTACKED:
        raise ValueError(f"--attack {args.attack} must be from 0 to {_MAX_ATTACKED:,}.")
    options.check_not_input(args.predictions, args.data, args.adversarial, args.synonyms)

    from imkern.tasks.evaluation import attack, report
    from imkern.tasks.evaluation.scoring import Evaluation

    synonyms = attack.read_synonyms(args.synonyms or attack.SYNONYMS)
    classifiers = [options.classifier(name, args) for name in args.models]
    names = [one.classes.names for one in classifiers]
    rows = partial(stream_rows, columns=options.columns(args, classifiers[0].classes))
    with ExitStack() as stack:
        file = None
        if args.predictions:
            draft = stack.enter_context(staged(args.predictions))
            file = stack.enter_context(draft.open("w", encoding="utf-8"))
        evaluation = Evaluation(
            classifiers, args.attack, args.seed, lambda one: file and file.write(_line(one, names))
        )
        sources = [args.data, *filter(None, [args.adversarial])]
        totals = [evaluation.check(rows(source)) for source in sources]
        evaluation.score(rows(args.data), totals[0])
        if args.adversarial:
            attacked = (r._replace(attack=r.attack or "given") for r in rows(args.adversarial))
            evaluation.score(attacked, totals[1], sample=False)
        evaluation.attack(synonyms)
    record = evaluation.record(args.models)
    options.show(args, record, report.table(record))
    return 0
