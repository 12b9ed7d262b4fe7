"""The texts, or pairs of texts, in a file."""

from pathlib import Path

from imkern.data import tables

Text = tuple[str, ...]  # one text, or a pair

# The first entry whose columns are all present is used.
_USUAL_COLUMNS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text",),
    ("sentence",),
)


def read_texts(path: Path, column: str | None = None) -> list[Text]:
    """From CSV, TSV or JSON Lines, or from a .txt file with one text on each line."""
    choices = _USUAL_COLUMNS if column is None else ((tables.column_name(column),),)
    wanted = dict.fromkeys(name for choice in choices for name in choice)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        rows = tables.json_rows(path, wanted)
    elif suffix in (".csv", ".tsv", ".txt"):
        text = tables.read_text(path)
        if suffix == ".txt" and column is None and not _starts_with_header(text):
            rows = [{"text": line} for line in text.split("\n") if line.strip()]
        else:
            rows = tables.delimited_rows(path, text, wanted) if text.strip() else []
    else:
        raise ValueError(f"{path} must be a .txt, .csv, .tsv or .jsonl file.")
    if not rows:
        raise ValueError(f"{path} holds no text.")

    names = next((choice for choice in choices if rows[0].keys() >= set(choice)), None)
    if names is None:
        raise ValueError(f"{path} has the columns {list(rows[0])}. Name the text's with --column.")
    for number, row in enumerate(rows, 1):
        for name in names:
            if not isinstance(row.get(name), str) or not row[name].strip():
                raise ValueError(f"{path}, row {number}: {name!r} is {row.get(name)!r}, not text.")
    return [tuple(row[name].strip() for name in names) for row in rows]


def _starts_with_header(text: str) -> bool:
    """Spreadsheets save tab-separated tables as .txt."""
    cells = set(map(tables.column_name, text.lstrip().partition("\n")[0].split("\t")))
    return any(cells >= set(choice) for choice in _USUAL_COLUMNS)
