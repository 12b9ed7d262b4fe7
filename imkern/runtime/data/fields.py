"""What a record's fields mean: its texts, its label, and the attack that made it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, TypeVar

from imkern.errors import ImkernError
from imkern.runtime.data import annotations, attack_logs, other_heads, results, spans
from imkern.runtime.data.annotations import Fields
from imkern.runtime.data.columns import ColumnError, Columns, column_name
from imkern.runtime.data.labels import Label, label_of
from imkern.runtime.data.other_heads import TAGGER, Bounds, listed
from imkern.runtime.data.records import BadRowError, LeftOutError, Record, undecodable
from imkern.runtime.data.row import Labels, Row
from imkern.runtime.text.edits import Text

Found = TypeVar("Found")


class Reader:
    """Turns one source's records into rows. `labels` is "needed", "optional" or "ignored"."""

    def __init__(self, columns: Columns, labels: str) -> None:
        self._columns, self._labels = columns, labels
        self._keep = [column_name(name) for name in columns.keep]
        # A column "answer" is Prodigy's verdict, unless the user named it as a text or the label.
        self._judged = not _any_in((*columns.text, *columns.pair, *columns.label), ["answer"])
        self.never_seen = set(self._keep)
        self.columns_seen: list[str] = []
        # Most records have the same columns, so the look-ups are cached.
        self._names = lru_cache(64)(self._plain_names)
        self._text_names = lru_cache(64)(columns.find_texts)
        self._label_name = lru_cache(64)(columns.find_label)
        self._meaning = {
            other_heads.MULTI_LABEL: self._multi_label,
            other_heads.RERANKER: self._ranked,
            TAGGER: self._tagged,
        }.get(columns.head, self._ordinary)

    def rows(self, record: Record) -> list[Row]:
        if record.fault:
            raise BadRowError(record.fault)
        if record.left_out:
            raise LeftOutError(record.left_out)
        names = self._find(self._names, record.names, record)
        fields = dict(zip(names, record.values, strict=False))
        if self._columns.head == other_heads.SINGLE_LABEL:
            if "predictions" in fields and results.is_result(fields):
                return self._results(fields, record.where)
            if attack_logs.TEXTATTACK in fields and not _any_in(self._columns.text, fields):
                return [self._attacked(fields, record.where)]
        return self._meaning(self._annotated(fields, record.where), record)

    def _plain_names(self, given: tuple[Any, ...]) -> tuple[str, ...]:
        names = tuple(map(column_name, given))
        for name in *self._columns.wanted, *self._keep:
            if names.count(name) > 1:
                raise ColumnError(f": two columns are named {name!r}. Rename one.")
        return names

    def _find(self, find: Callable[[Any], Found], names: tuple[Any, ...], record: Record) -> Found:
        """Calls `find` on a record's column names, and names the record in any error."""
        try:
            return find(names)
        except ColumnError as error:
            raise _fault(record, f"{record.where}{error}") from None

    def _annotated(self, fields: Fields, where: str) -> Fields:
        """The fields of an annotation tool's export as those of any other row."""
        columns = self._columns
        # Beside the wanted columns, "data" is only one more.
        task = annotations.is_label_studio(fields) and not _any_in(columns.wanted, fields)
        data = annotations.label_studio_data(fields) if task else fields
        try:
            if task:
                return data | annotations.label_studio_answers(fields, where, columns)
            if self._labels == "ignored":
                return fields
            if "annotator" in fields and "answer" not in fields:
                return annotations.from_flat_label_studio(fields, columns)
        except LeftOutError:
            if self._labels == "needed":
                raise
        except BadRowError:
            if self._labels != "ignored":
                raise
        else:
            judged = "answer" in fields and self._judged
            return annotations.from_prodigy(fields, columns) if judged else fields
        return data | {columns.usual_labels[0]: None}

    def _texts(self, fields: Fields, record: Record) -> tuple[str, ...]:
        """The names of the columns that hold the record's texts."""
        names = self._find(self._text_names, tuple(fields), record)
        single = names[-1] == "text_pair" and fields["text_pair"] in (None, "")
        return names[:1] if single else names

    def _label_cell(self, fields: Fields, record: Record) -> Any:
        if self._labels == "ignored":
            return None
        if column := self._find(self._label_name, tuple(fields), record):
            cell = fields[column]
            if self._columns.head != TAGGER and spans.spans_in(listed(cell)):
                raise BadRowError(f"{record.where} has spans, which are a tagger's labels.")
            return cell
        if self._labels == "needed":
            advice = "Call its column 'label'."
            advice = self._columns.advice("label_column", "Name it with --label-column.", advice)
            if fields.keys() <= {*self._texts(fields, record), "id"}:
                advice = "Add a column 'label'."
            raise _fault(record, f"{record.where} has no label among {list(fields)}. {advice}")
        return None

    def _multi_label(self, fields: Fields, record: Record) -> list[Row]:
        names, outputs = self._texts(fields, record), self._columns.outputs
        text = _text([fields[name] for name in names], names, record.where)
        spread = self._labels != "ignored" and not self._columns.label
        if spread and all(column_name(name) in fields for name in outputs):
            cell = {name: fields[column_name(name)] for name in outputs}
        else:
            cell = self._label_cell(fields, record)
        return [self._row(text, other_heads.label_set(cell, record.where, outputs), fields, record)]

    def _tagged(self, fields: Fields, record: Record) -> list[Row]:
        where, cell = record.where, listed(self._label_cell(fields, record))
        marked = spans.spans_in(cell)
        name = self._texts(fields, record)[0]
        given = listed(fields[name]) if name in other_heads.TOKENS else fields[name]
        # Offsets count in the running text, and Prodigy's tokens are objects.
        objects = isinstance(given, list) and any(isinstance(word, Mapping) for word in given)
        if name in other_heads.TOKENS and "text" in fields and (marked or objects):
            name, given = "text", fields["text"]
        if name in other_heads.TOKENS or not isinstance(given, str):
            written, bounds = _joined(listed(given), name, where)
        else:
            (written,) = _text([given], [name], where)
            bounds = other_heads.word_bounds(written, 0, len(written))
        if marked is not None:
            known = *self._columns.outputs, *(self._columns.classes or ())
            bounds, cell = spans.tagged_words(written, marked, known, where)
        words = " ".join(written[start:end] for start, end in bounds)
        text = (written if self._labels == "ignored" else words,)
        row = self._row(text, other_heads.tags_of(cell, where, len(bounds)), fields, record)
        return [row._replace(written=written, bounds=bounds)]

    def _row(self, text: Text, labels: Labels | None, fields: Fields, record: Record) -> Row:
        if labels is None and self._labels == "needed":
            raise BadRowError(f"{record.where} has no label.")
        return Row(text, None, record.where, kept=self._kept(fields, record.where), labels=labels)

    def _ranked(self, fields: Fields, record: Record) -> list[Row]:
        """A row for each positive with each negative. Without labels, a row for each passage."""
        where, kept = record.where, self._kept(fields, record.where)
        given, fields = list(fields), fields | other_heads.gathered_passages(fields)
        triple = self._labels != "ignored"
        names = self._texts(fields, record) if not triple or "negative" in fields else ()
        if triple and len(names) == 1 and "positive" in fields:  # only the query was named
            names = *names, "positive"
        if triple and len(names) < 2:
            raise _fault(
                record,
                f"{where} has the columns {given}. A model with one output, as for regression, "
                f"is taken as a reranker, and needs {list(other_heads.TRIPLE)}.",
            )
        names = (*names, "negative") if triple else names
        passages = [other_heads.passages(fields[name]) or [None] for name in names[1:]]
        if not triple and names[1:] == ("positive",):
            passages[0] += other_heads.passages(fields.get("negative", []))
        texts = product([fields[names[0]]], *passages)
        return [Row(_text(text, names, where), None, where, kept=kept) for text in texts]

    def _ordinary(self, fields: Fields, record: Record) -> list[Row]:
        ranked = "query" in fields and len(other_heads.gathered_passages(fields)) == 2
        needed = self._labels == "needed"
        if ranked and needed and not self._find(self._label_name, (*fields,), record):
            raise ImkernError(f"{record.where} ranks passages, which only a reranker does.")
        where, names = record.where, self._texts(fields, record)
        text = _text([fields[name] for name in names], names, where)
        label = self._label(self._label_cell(fields, record), where)
        kept = self._kept(fields, where)
        if record.task is None or (attack := attack_logs.advglue_attack(fields)) is None:
            return [Row(text, label, where, record.task, None, None, kept)]
        # It is set only for the part that was attacked.
        before = [fields.get(f"original_{name}") for name in names]
        whole = _text([a or b for a, b in zip(before, text, strict=True)], names, where)
        return [Row(text, label, where, record.task, attack, whole if any(before) else None, kept)]

    def _attacked(self, fields: Fields, where: str) -> Row:
        def text_of(name: str) -> Text:
            (cell,) = _text([fields[name]], [name], where)
            return _text(attack_logs.textattack_texts(cell), [name] * 2, where)

        text = text_of(attack_logs.TEXTATTACK)
        original = text_of("original_text") if fields.get("original_text") else None
        label = self._label(fields.get("ground_truth_output"), where)
        return Row(text, label, where, None, "TextAttack", original, self._kept(fields, where))

    def _results(self, fields: Fields, where: str) -> list[Row]:
        texts, cell = results.read_result(fields, where, self._columns.classes)
        label, kept = self._label(cell, where), self._kept(fields, where)
        attack = None if fields["kind"] == "clean" else str(fields["kind"])
        return [
            Row(_text(text, results.TEXTS, where), label, where, None, attack, None, kept)
            for text in texts
        ]

    def _label(self, cell: object, where: str) -> Label | None:
        if self._labels == "ignored":
            return None
        label = label_of(cell, where, self._columns.classes)
        if label is None and self._labels == "needed":
            if not (isinstance(cell, str) and cell.strip()):
                raise BadRowError(f"{where} has no label.")
            advice = f" If it is a class, say so with --label-map '{cell}=CLASS'."
            raise BadRowError(
                f"{where} has no label: {cell!r} stands for a missing value."
                + self._columns.advice("label_map", advice)
            )
        if label and (fault := undecodable(label.name, where)):
            raise BadRowError(fault)
        return label

    def _kept(self, fields: Fields, where: str) -> tuple[Any, ...]:
        if not self._keep:
            return ()
        if self.never_seen:
            self.never_seen -= fields.keys()
            self.columns_seen = list(fields)
        cells = tuple(results.plain(fields.get(name)) for name in self._keep)
        if fault := undecodable("".join(cell for cell in cells if isinstance(cell, str)), where):
            raise BadRowError(fault)
        return cells


def _any_in(names: Sequence[str], present: Collection[str]) -> bool:
    return any(column_name(name) in present for name in names)


def _fault(record: Record, message: str) -> ImkernError:
    """In a table all rows have the same columns, so a missing one is not just a bad row."""
    return BadRowError(message) if record.ragged else ImkernError(message)


def _joined(cell: object, name: str, where: str) -> tuple[str, Bounds]:
    """The text of a row that is given as words, and where each stands in it."""
    words = cell if isinstance(cell, list) and cell else _text([cell], [name], where)[0].split()
    # A space within a word would make two of it.
    text = " ".join(word.replace(" ", "\xa0") for word in _text(words, [name] * len(words), where))
    return text, tuple(word.span() for word in re.finditer("[^ ]+", text))


def _text(parts: Sequence[Any], names: Sequence[str], where: str) -> Text:
    for part, name in zip(parts, names, strict=False):
        if not isinstance(part, str) or not part or part.isspace():
            raise BadRowError(f"{where}: {name!r} is {part!r:.60}, not text.")
        if fault := undecodable(part, where):
            raise BadRowError(fault)
    return tuple(parts)
