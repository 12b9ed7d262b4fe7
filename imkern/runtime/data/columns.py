"""Which columns hold a row's texts and its label."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass

from imkern.runtime.data.other_heads import (
    PASSAGE,
    QUERIES,
    RERANKER,
    SINGLE_LABEL,
    TAGGER,
    TAGS,
    TOKENS,
    TRIPLE,
)

# The first entry whose columns are all present is used.
USUAL_TEXTS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text",),
    ("sentence",),
)
_OTHER_TEXTS = {
    RERANKER: tuple(
        (query, second) for second in (TRIPLE[1], PASSAGE, "document") for query in QUERIES
    ),
    TAGGER: tuple((name,) for name in TOKENS),
}
USUAL_LABELS = (
    *("label", "gold_label", "is_duplicate", "labels", "category", "class", "intent"),
    *("sentiment", "target", "cats"),
)


class ColumnError(Exception):
    """A record's columns do not fit. The message is to follow the name of the record."""


def column_name(cell: object) -> str:
    return "_".join(str(cell).lower().split())


@dataclass(frozen=True)
class Columns:
    """What the user said about a command's files. Where a field has several names, any will do."""

    text: tuple[str, ...] = ()
    pair: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    header: tuple[str, ...] = ()  # for a file that has none
    tasks: tuple[str, ...] = ()  # of AdvGLUE
    keep: tuple[str, ...] = ()  # columns that each row carries along
    must_keep: bool = True  # whether a source that lacks one of them is refused
    classes: tuple[str, ...] | None = None  # the names in the model and the label map, if known
    head: str = SINGLE_LABEL  # the model's kind, which decides what a row is
    outputs: tuple[str, ...] = ()  # the names of the model's outputs
    encoding: str | None = None  # by default it is found from the bytes
    skip_bad_rows: bool = False
    by_position: bool = False  # whether results are matched to rows by their order alone
    options: Collection[str] = ()  # the command's, as argparse names them; none in Python
    notify: Callable[[str], object] = warnings.warn  # is told about rows that are left out

    @property
    def usual_texts(self) -> tuple[tuple[str, ...], ...]:
        return (*_OTHER_TEXTS.get(self.head, ()), *USUAL_TEXTS)

    @property
    def usual_labels(self) -> tuple[str, ...]:
        return TAGS if self.head == TAGGER else USUAL_LABELS

    @property
    def wanted(self) -> list[str]:
        """The column names by which a header is recognised."""
        texts = self.text or [name for names in self.usual_texts for name in names]
        names = [*texts, *self.pair, *(self.label or USUAL_LABELS[:1])]
        return list(dict.fromkeys(map(column_name, names)))

    def advice(self, option: str, advice: str, otherwise: str = "") -> str:
        """`advice` names the option, so it is given only if the user can pass that."""
        return advice if option in self.options else otherwise

    def find_texts(self, present: Collection[str]) -> tuple[str, ...]:
        if self.text:
            names: tuple[str, ...] | None = (_named(self.text, "--text-column", present),)
        else:
            names = next((names for names in self.usual_texts if set(names) <= set(present)), None)
        if names is None:
            advice = self.advice(
                "text_column", "Name the text's with --text-column", "Call the text's 'text'"
            )
            if self.head == RERANKER:
                advice += self.advice("pair_column", ", and any passage's with --pair-column")
            raise ColumnError(f" has the columns {list(present)}. {advice}.")
        return (names[0], _named(self.pair, "--pair-column", present)) if self.pair else names

    def find_label(self, present: Collection[str]) -> str | None:
        if self.label:
            return _named(self.label, "--label-column", present)
        return next((name for name in self.usual_labels if name in present), None)


def _named(given: tuple[str, ...], flag: str, present: Collection[str]) -> str:
    for name in map(column_name, given):
        if name in present:
            return name
    raise ColumnError(
        f" has the columns {list(present)}, and none is {' or '.join(map(repr, given))}, "
        f"which {flag} names."
    )
