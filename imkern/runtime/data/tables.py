"""Where a table's header is, and the records under it. Text files and workbooks share this."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from imkern.errors import ImkernError
from imkern.runtime.data.attack_logs import TEXTATTACK
from imkern.runtime.data.columns import USUAL_LABELS, Columns, column_name
from imkern.runtime.data.records import Record

HEADER_WITHIN = 20  # rows from the top
Cells = Sequence[str]
_RULE = re.compile(r"(:?-{2,}:?)?")  # a cell of the line under a Markdown table's header


class Header(NamedTuple):
    """A row that may be the header. Of two, the likelier one compares as greater."""

    names: int  # how many known column names it has, up to two
    height: int  # 0 for the first row, -1 for the second
    width: int


def width(cells: Cells) -> int:
    return max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)


def find_header(top: Sequence[Cells], columns: Columns) -> Header | None:
    """The row that names the columns. What is above it must look like a title, not like data."""
    wanted = {*columns.wanted, TEXTATTACK}
    # With --header the first row may be data, so fewer names count as signs of a header.
    known = wanted if columns.header else {*wanted, *USUAL_LABELS, "id", "original_text"}
    names, widths = [set(map(column_name, cells)) for cells in top], [*map(width, top), 0]
    found = []
    for i in (i for i in range(len(top)) if names[i] & wanted):
        count = min(len(names[i] & known), 2)
        rivals = [above for above in range(i) if widths[above] >= widths[i]]
        apart = not widths[i - 1] and widths[i + 1] > 0  # an empty row above, and none below
        if columns.header:
            fits = count == 2 and (not rivals or apart)
        elif any(names[above] & wanted and widths[above] > 1 for above in rivals):
            fits = False
        else:  # a title may have a comma, and so be as wide as the table
            fits = len(rivals) <= (count == 2 or apart) or (count == 2 and apart)
        if count == 1 and any(widths[:i]) and 0 < len(top[min(i + 1, len(top) - 1)]) < widths[i]:
            fits = False  # a cell of data, cut at the wrong separator
        if fits:
            found.append(Header(count, -i, len(top[i])))
    return max(found, default=None)


def no_header(name: str, first: str, columns: Columns) -> ImkernError:
    problem = f"{name} starts with {first[:100]!r}, which"
    if columns.header:
        return ImkernError(f"{problem} is not a cell for each of the names {[*columns.header]}.")
    cures = [
        "Remove what is above the header",
        columns.advice("text_column", "name the text's column with --text-column"),
        columns.advice("header", "name all columns, as in --header label,text", "add a header"),
    ]
    return ImkernError(
        f"{problem} names none of the columns {', '.join(columns.wanted)}. "
        f"{', or '.join(filter(None, cures))}."
    )


def records(
    rows: Iterable[tuple[int, Cells]], header: Cells, place: str, advice: str, verbatim: bool
) -> Iterator[Record]:
    """Without a `header`, the first row is one. `advice` is for a row that has too many cells.

    With `verbatim`, cells keep the spaces around them, which offsets into a text count.
    """
    names, header_at, blank = tuple(header), None, False
    for number, cells in rows:
        values, where = [cell.strip() for cell in cells], f"{place} {number}"
        if not names:
            names, header_at = tuple(values), number
        elif any(values[len(names) :]):
            fault = f"{where}, has {width(values)} cells under a header of {len(names)}. {advice}"
            yield Record(where, fault=fault)
        elif number - 1 == header_at and len(names) > 1 and all(map(_RULE.fullmatch, values)):
            continue
        elif not any(values):
            blank |= len(names) == 1 or len(values) > 1  # else it is only a line break
        elif not _repeats(names, values):
            values = ([*cells] if verbatim else values) + [""] * (len(names) - len(values))
            yield Record(where, names, values, after_blank=blank)


def _repeats(names: tuple[str, ...], values: list[str]) -> bool:
    """Whether a row repeats the header, as in joined files. With one column, it may be a text."""
    if values[1:] != list(names[1:]) or len(names) < 2:
        return False
    return values[0].removeprefix("\ufeff").strip('"') == names[0]
