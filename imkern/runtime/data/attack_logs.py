"""AdvGLUE's JSON and TextAttack's logs, whose rows are attacked texts beside their originals."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.data.columns import USUAL_TEXTS, Columns
from imkern.runtime.data.labels import Classes, Label
from imkern.runtime.data.records import Record, record_of

_THREE_WAY = ("entailment", "neutral", "contradiction")
ADVGLUE = {
    "sst2": ("negative", "positive"),
    "qqp": ("not_duplicate", "duplicate"),
    "mnli": _THREE_WAY,
    "mnli-mm": _THREE_WAY,
    "qnli": ("entailment", "not_entailment"),
    "rte": ("entailment", "not_entailment"),
}
"""Each task's classes, in the order of AdvGLUE's numbers."""

TEXTATTACK = "perturbed_text"  # the column by which a log is known
_SPLIT = re.compile(r"<SPLIT>|>>>>|\n")  # how TextAttack's versions write a line break
_MARKS = (  # around a changed word: in a file, in HTML and in a terminal
    re.compile(r"\[\[([^\[\]]*)\]\]"),
    re.compile(r"<font color = \w+>((?:(?!<font ).)*?)</font>"),
    re.compile(r"\x1b\[\d+m([^\x1b]*)\x1b\[0m"),
)
_KEY = re.compile(r"((?:\[\[|<font color = \w+>|\x1b\[\d+m)*)(\w+)(?:]]|</font>|\x1b\[0m)*: ")
_KEY_STYLE = re.compile(r"\[{4}|bold|underline|\x1b\[[14]m")  # of a part's name, never of a word


def is_advglue(document: object) -> bool:
    return isinstance(document, dict) and bool(document) and document.keys() <= ADVGLUE.keys()


def tasks_for(classes: Classes) -> tuple[str, ...]:
    """The tasks whose classes have the names of a model's."""
    return tuple(
        task
        for task, names in ADVGLUE.items()
        if len(names) == len(classes.names)
        and all(classes.find(Label(name)) is not None for name in names)
    )


def advglue_records(document: Mapping[str, Any], columns: Columns, source: str) -> Iterator[Record]:
    tasks = columns.tasks
    chosen = [task for task in document if task in tasks or "all" in tasks or len(document) == 1]
    if not chosen:
        choice = f"Choose with --task, as in --task {next(iter(document))}"
        advice = columns.advice("task", choice, "Keep only one of them in the file")
        raise ImkernError(f"{source} holds AdvGLUE's tasks {', '.join(document)}. {advice}.")
    for task in chosen:
        if not isinstance(document[task], list):
            raise ImkernError(f"{source}: {task!r} must be a list of rows.")
        for number, record in enumerate(document[task], 1):
            if isinstance(record, dict):
                label, names = record.get("label", -1), ADVGLUE[task]
                if label in range(-1, len(names)):  # -1 in a test set without its answers
                    named = Label(names[int(label)], int(label)) if label >= 0 else None
                    record = record | {"label": named}
            yield record_of(record, f"{source}, {task} row {number}")._replace(task=task)


def advglue_attack(fields: Mapping[str, Any]) -> str | None:
    """The name of the attack that made a row. None for a row that is unchanged from GLUE."""
    method = str(fields.get("method") or "AdvGLUE")
    return None if "glue" in (method.lower(), fields.get("data_construction")) else method


def textattack_texts(cell: str) -> tuple[str, ...]:
    """The text or the pair in a log's cell, without the marks on changed words."""
    if first := _KEY.match(cell):
        for split in _SPLIT.finditer(cell):
            if (second := _KEY.match(cell, split.end())) and _are_keys(first, second):
                return _unmarked(cell[first.end() : split.start()]), _unmarked(cell[second.end() :])
    return (_unmarked(cell),)


def _are_keys(*keys: re.Match[str]) -> bool:
    """Whether these name the parts of a pair. A single text's lines may begin with "Word: " too."""
    styled = all(_KEY_STYLE.search(key[1]) for key in keys)
    return styled or tuple(key[2].lower() for key in keys) in USUAL_TEXTS


def _unmarked(text: str) -> str:
    for mark in _MARKS:
        text = mark.sub(r"\1", text)
    return text.replace("<SPLIT>" if "<SPLIT>" in text else ">>>>", "\n")
