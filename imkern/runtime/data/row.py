"""A row as models take it. Importing this brings in no reader of files."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from imkern.runtime.data.labels import Label
from imkern.runtime.data.other_heads import Bounds
from imkern.runtime.text.edits import Text

Item = TypeVar("Item")
Labels = tuple[Label | None, ...]


class Row(NamedTuple):
    text: Text
    label: Label | None
    where: str  # for messages, such as "reviews.csv, line 7"
    # For a row that an attack made:
    task: str | None = None  # of AdvGLUE
    attack: str | None = None
    original: Text | None = None
    kept: tuple[Any, ...] = ()  # its cells under `Columns.keep`
    labels: Labels | None = None  # a multi-label row's, or each word's tag
    # For a tagger, whose `text` is words with one space between them:
    written: str | None = None  # the text as the source has it
    bounds: Bounds = ()  # each word's start and end in `written`


def in_groups(items: Iterable[Item], size: int = 1024) -> Iterator[list[Item]]:
    """By default, as many rows as are worth sorting into batches together."""
    stream = iter(items)
    while group := list(islice(stream, size)):
        yield group
