"""Excel's workbooks."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import IO, Any

from imkern.errors import ImkernError
from imkern.runtime.data import tables
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.other_heads import TAGGER
from imkern.runtime.data.records import Record
from imkern.runtime.data.text_files import TextFile
from imkern.runtime.storage.files import reading


def records(
    file: TextFile, columns: Columns, name: str, title: str | None = None
) -> Iterator[Record]:
    """The records of the sheet with that title, or else of the only sheet that holds rows."""
    with file.binary() as data, closing(_opened(data, name)) as book:
        sheet, header = _choose(book.worksheets, columns, name, title)
        rows = islice(enumerate(_rows(sheet, name), 1), -header.height if header else 0, None)
        names = () if header else columns.header
        advice = "Give the last column a name, or empty it."
        yield from tables.records(rows, names, f"{name}, row", advice, columns.head == TAGGER)


def _opened(data: IO[bytes], name: str) -> Any:
    import openpyxl

    # Its warnings are about styles and the like, which are not read.
    with reading(name, "a workbook"), warnings.catch_warnings(action="ignore"):
        return openpyxl.load_workbook(data, read_only=True, data_only=True)


def _rows(sheet: Any, name: str) -> Iterator[list[str]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs record too small a size, which would lose rows
    with reading(name, "a workbook"):
        for row in sheet.iter_rows(values_only=True):
            yield ["" if cell is None else unescape(str(cell)) for cell in row]


def _choose(
    sheets: list[Any], columns: Columns, name: str, title: str | None
) -> tuple[Any, tables.Header | None]:
    if title is None:
        chosen = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    elif not (chosen := [s for s in sheets if s.title.casefold() == title.casefold()]):
        raise ImkernError(f"There is no {name}: the sheets are {[s.title for s in sheets]}.")
    tops = {sheet: list(islice(_rows(sheet, name), tables.HEADER_WITHIN)) for sheet in chosen}
    firsts = {sheet: row for sheet, top in tops.items() for row in top[::-1] if any(row)}
    if not firsts:
        raise ImkernError(f"{name} holds no text.")
    headers = {sheet: tables.find_header(top, columns) for sheet, top in tops.items()}
    fitting = [
        sheet
        for sheet, first in firsts.items()
        if headers[sheet] or tables.width(first) == len(columns.header)
    ]
    if not fitting:
        raise tables.no_header(name, ",".join(next(iter(firsts.values()))), columns)
    if len(fitting) > 1:
        raise ImkernError(
            f"{name} has rows in the sheets {[sheet.title for sheet in fitting]}. Choose one, as "
            f"in {name}:{fitting[0].title}."
        )
    return fitting[0], headers[fitting[0]]
