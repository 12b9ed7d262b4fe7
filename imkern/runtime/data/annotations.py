"""The exports of Prodigy and Label Studio, in which not every label counts."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from imkern.runtime.data.columns import Columns, column_name
from imkern.runtime.data.other_heads import MULTI_LABEL, TAGGER, TAGS, listed
from imkern.runtime.data.records import BadRowError, LeftOutError
from imkern.runtime.data.spans import spans_in

Fields = dict[str, Any]
_UNANSWERED = "tasks that were skipped or have no answer yet"


def from_prodigy(fields: Fields, columns: Columns) -> Fields:
    """Leaves out a rejected row, since its label is one that the text does not have."""
    answer = str(fields["answer"]).strip().lower()
    if answer in ("reject", "ignore"):
        raise LeftOutError(f"rows whose answer is {answer!r}")
    if answer == "accept" and columns.head == TAGGER:
        return {"spans": []} | fields
    if answer == "accept" and isinstance(fields.get("accept"), list):  # a choice among options
        return fields | {"label": fields["accept"]}
    return fields


def is_label_studio(fields: Fields) -> bool:
    """A task keeps what was imported under "data"."""
    return isinstance(fields.get("data"), Mapping)


def label_studio_data(fields: Fields) -> Fields:
    data = {column_name(name): value for name, value in fields["data"].items()}
    only = {"text": next(iter(data.values()))} if len(data) == 1 else {}
    return {"id": fields.get("id")} | only | data


def _answers(annotation: Fields, tagger: bool) -> dict[str, list[Any]]:
    """By the question's name: the spans for a tagger, and the choices for any other model."""
    answers = defaultdict[str, list[Any]](list)
    for result in annotation["result"]:
        value = result.get("value") or {}
        if tagger:
            given = [value] * ("start" in value and "labels" in value)
        elif "start" in value:  # a choice for a span
            continue
        else:
            chosen = value.get("choices") or [path[-1] for path in value.get("taxonomy") or ()]
            given = [*map(str, chosen or [value.get("rating")] * ("rating" in value))]
        if given:
            answers[column_name(result["from_name"])] += given
    return answers


def _spelt(answer: list[Any]) -> str:
    """The same for two answers that agree."""
    if (spans := spans_in(answer)) is None:
        return ", ".join(sorted(map(str, answer)))
    return ", ".join(f"{span.label} at {span.start}-{span.end}" for span in spans) or "nothing"


def label_studio_answers(fields: Fields, where: str, columns: Columns) -> Fields:
    """A column for each question that was answered, and the label's under its usual name too."""
    if "annotations" not in fields and "completions" not in fields:
        return {}
    given, tagger = fields.get("annotations") or fields.get("completions"), columns.head == TAGGER
    try:
        done = [annotation for annotation in given or () if not annotation.get("was_cancelled")]
        truths = [annotation for annotation in done if annotation.get("ground_truth")]
        answered = [_answers(annotation, tagger) for annotation in truths or done]
        spanned = any(_answers(annotation, tagger=True) for annotation in done)
    except (AttributeError, LookupError, TypeError) as error:
        raise BadRowError(f"{where} has annotations that are not Label Studio's.") from error
    if tagger and not columns.label:  # each set of labels is a question, and all count
        answered = [{TAGS[0]: [*chain(*answers.values())]} for answers in answered]
    first = {name: answer for answers in answered[::-1] for name, answer in answers.items()}
    may_be_empty = columns.head in (TAGGER, MULTI_LABEL)  # then marking nothing is an answer
    if spanned and not (first or tagger):
        raise LeftOutError("tasks that have only spans, which are a tagger's labels")
    if not (answered if may_be_empty else first):
        raise LeftOutError(_UNANSWERED)
    named = [*map(column_name, columns.label)]
    usual = [name for name in (*named, *columns.usual_labels) if name in first]
    if not usual and len(first) > 1:
        advice = columns.advice("label_column", "Choose with --label-column", "Keep one")
        raise BadRowError(f"{where} has the answers {list(first)}. {advice}.")
    label = (*usual, *first, *named, columns.usual_labels[0])[0]
    opinions = {
        _spelt(answers.get(label, [])) for answers in answered if may_be_empty or label in answers
    }
    if len(opinions) > 1:
        disputed = " and ".join(sorted(opinions))
        raise BadRowError(f"{where} has annotations that disagree: {disputed:.200}. Keep one.")
    first.setdefault(label, [])
    cells = {name: cell if tagger or len(cell) != 1 else cell[0] for name, cell in first.items()}
    return cells | {columns.usual_labels[0]: cells[label]}


def from_flat_label_studio(fields: Fields, columns: Columns) -> Fields:
    """Its CSV and JSON-MIN have an annotator. Where nothing was marked, they hold no answer."""
    fields = {name: _choices(cell) for name, cell in fields.items()}
    names = [*map(column_name, columns.label)] or columns.usual_labels
    if any(fields.get(name) not in (None, "") for name in names):
        return fields
    if fields["annotator"] in (None, ""):
        if fields.keys().isdisjoint(names):
            return fields
        raise LeftOutError(_UNANSWERED)
    # Spans under an unusual name must not pass for a text that has none.
    if columns.head == TAGGER and not any(spans_in(listed(cell)) for cell in fields.values()):
        return fields | {name: [] for name in names}
    return fields


def _choices(cell: object) -> object:
    """Several choices come as an object, which a CSV spells as JSON."""
    if isinstance(cell, str) and cell.startswith('{"choices"'):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return cell.get("choices", cell) if isinstance(cell, Mapping) else cell
