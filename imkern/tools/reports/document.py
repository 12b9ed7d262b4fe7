"""A report as data. No text in it is markup, since any of it may be a user's.

A page shows all of a document. A terminal leaves out what is marked as detail, and the figures.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    detail: Container[int] = ()  # indices of rows


@dataclass(frozen=True)
class Items:
    texts: Sequence[str]
    brief: int = 10  # those after this many are detail


@dataclass(frozen=True)
class Figure:
    description: str
    draw: Callable[[Path], object]  # into that file, only if a renderer shows it


Block = str | Table | Items | Figure  # a str is a paragraph


def _is_empty(block: Block) -> bool:
    match block:
        case Table():
            return not block.rows
        case Items():
            return not block.texts
    return not block


@dataclass(frozen=True)
class Section:
    heading: str  # it may be empty
    blocks: Sequence[Block]
    detail: bool = False


@dataclass(frozen=True)
class Document:
    title: str
    sections: Sequence[Section]
    good: bool | None = None  # whether the title is good news, if it is a verdict

    def filled_sections(self) -> list[Section]:
        """Without empty blocks, and without the sections that have no others."""
        return [
            Section(section.heading, blocks, section.detail)
            for section in self.sections
            if (blocks := [block for block in section.blocks if not _is_empty(block)])
        ]


QUOTES_ROWS = Section(
    "", ["This page holds the text of some rows. Share it only as you would them."], detail=True
)
