"""A document's tables as Markdown, for pages that go into a repository."""

from collections.abc import Iterable, Sequence

from imkern.runtime.display import printable
from imkern.tools.reports.document import Section, Table

_ESCAPES = {ord(character): f"\\{character}" for character in "\\|<>[]*`&"}


def _escaped(text: object) -> str:
    return printable(text).translate(_ESCAPES)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(_escaped, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def render(sections: Iterable[Section]) -> str:
    """Their headings and tables. The headings are of the third level, to go into another page."""
    parts = []
    for section in sections:
        parts.append(f"### {_escaped(section.heading)}")
        parts += (
            table(block.header, block.rows) for block in section.blocks if isinstance(block, Table)
        )
    return "\n\n".join(parts)
