"""Rows of texts and labels, from any source."""

import os
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.data import sources
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.fields import Reader, Row, Text
from imkern.runtime.data.records import BadRowError, LeftOutError, Record

_SKIPPING = " --skip-bad-rows leaves such rows out."
_LOOK_AHEAD = 1000  # records, for one that skipping would leave


def _has_good_row(records: Iterator[Record], reader: Reader) -> bool:
    with suppress(ImkernError):  # a fault of the whole file, which skipping would meet as well
        for record in islice(records, _LOOK_AHEAD):
            with suppress(BadRowError, LeftOutError):
                if reader.rows(record):
                    return True
    return False


def stream_rows(
    source: Any,
    columns: Columns | None = None,
    *,
    name: str = "rows",
    alias: str | None = None,
    labels: str = "needed",
    empty: bool = False,
    left_out: Counter[str] | None = None,
) -> Generator[Row, None, None]:
    """Every row of `source`, or an error that names the first one at fault.

    Args:
        source: A path, a data set's name, a Dataset, a DataFrame or dicts.
        columns: By default, they are found by their usual names.
        name: What messages call a source that is in memory.
        alias: What they call a file, in place of its path.
        labels: "needed", "optional" or "ignored".
        empty: Whether the source may have no rows.
        left_out: An empty counter, for the rows that are left out, by their kind.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else name
    columns, name = columns or Columns(), alias or name
    reader, count = Reader(columns, labels), 0
    left_out = Counter() if left_out is None else left_out
    try:
        for record in (records := sources.records(source, columns, name)):
            try:
                rows = reader.rows(record)
            except LeftOutError as kind:
                left_out[str(kind)] += 1
            except BadRowError as error:
                if not columns.skip_bad_rows:
                    advice = columns.advice("skip_bad_rows", _SKIPPING)
                    helps = advice and (count or _has_good_row(records, reader))
                    raise ImkernError(f"{error}{advice if helps else ''}") from error
                left_out["bad rows"] += 1
                columns.notify(f"Skipped: {error}")
            else:
                if columns.by_position and (record.after_blank or left_out):
                    raise ImkernError(
                        f"{record.where} follows a row that is blank or left out, so its result "
                        "would stand in that row's place. Remove that row, or write a .parquet or "
                        "a .jsonl, which keep each text with its result."
                    )
                count += len(rows)
                yield from rows
    finally:
        for what, number in left_out.items():
            columns.notify(f"Left out of {name}, {what}: {number:,}.")
    if not (count or empty):
        raise ImkernError(f"{name} holds no text{' that can be used' if left_out else ''}.")
    if count and columns.must_keep and reader.never_seen:
        raise ImkernError(
            f"{name} has the columns {reader.columns_seen}, so --keep-columns cannot keep "
            f"{', '.join(map(repr, sorted(reader.never_seen)))}."
        )


def read_rows(source: Any, columns: Columns | None = None, *, most: int, **how: Any) -> list[Row]:
    """`stream_rows` as a list. More than `most` rows are refused."""
    with closing(stream_rows(source, columns, **how)) as stream:
        rows = list(islice(stream, most + 1))
    if len(rows) > most:
        raise ImkernError(f"{rows[-1].where} is past the limit of {most:,} rows. Pass fewer.")
    return rows


def first_texts(source: Any, columns: Columns | None, count: int) -> list[Text]:
    with closing(stream_rows(source, columns, labels="ignored")) as stream:
        return [row.text for row in islice(stream, count)]


def built_in_rows() -> list[dict[str, str]]:
    """Ordinary English sentences, for a command that is given no data."""
    lines = Path(__file__).with_name("sentences.txt").read_text("utf-8").splitlines()
    return [{"text": line} for line in lines]
