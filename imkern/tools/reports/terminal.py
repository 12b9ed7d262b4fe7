"""A document for a terminal: what is not detail, with control characters spelt out."""

from collections.abc import Iterable, Iterator, Sequence

from imkern.runtime.display import printable, some
from imkern.tools.reports.document import Block, Document, Items, Table


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _lines(block: Block) -> Iterator[str]:
    match block:
        case str():
            yield printable(block)
        case Items():
            yield "  " + some([*map(printable, block.texts)], block.brief, "\n  ")
        case Table():
            rows = [row for index, row in enumerate(block.rows) if index not in block.detail]
            yield table(block.header, rows)
            if len(rows) < len(block.rows):
                yield f"and {len(block.rows) - len(rows):,} more"


def render(document: Document) -> str:
    """A first section with no heading follows the title directly."""
    parts = [[printable(document.title)]]
    for index, section in enumerate(document.filled_sections()):
        if section.detail:
            continue
        if section.heading or index:
            parts.append([f"{printable(section.heading)}:"] if section.heading else [])
        parts[-1] += (line for block in section.blocks for line in _lines(block))
    return "\n\n".join("\n".join(lines) for lines in parts if lines)
