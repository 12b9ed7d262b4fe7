"""A folder with a subfolder for each class, and a file for each text."""

from collections.abc import Iterator
from pathlib import Path

from imkern.errors import ImkernError
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.records import Record
from imkern.runtime.data.text_files import TextFile, tell_of_guess

_SPLITS = {"train", "training", "dev", "val", "valid", "validation", "test", "testing"}
_SYSTEMS_OWN = ("thumbs.db", "desktop.ini", "__macosx", "lost+found")
_NAMES = "text", "label", "file"


def records(folder: Path, columns: Columns, name: str) -> Iterator[Record]:
    """Without subfolders, its files are texts that have no label."""
    entries = _entries(folder)
    classes = [entry.name for entry in entries if entry.is_dir()]
    if classes and _SPLITS.issuperset(map(str.lower, classes)):
        raise ImkernError(f"{name} has the splits {classes}. Pass the folder of one.")
    for entry in entries:
        if entry.is_dir():
            yield from (_record(file, folder, columns, name) for file in _entries(entry))
        elif classes:
            yield Record(str(entry), left_out="files outside the classes' subfolders")
        else:
            yield _record(entry, folder, columns, name)


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEMS_OWN
    )


def _record(file: Path, folder: Path, columns: Columns, name: str) -> Record:
    place = file.relative_to(folder)
    where = str(Path(name, place))
    if file.is_dir():
        raise ImkernError(
            f"{where} is a folder, where a text is expected. Pass the folder whose subfolders are "
            f"the classes, such as {Path(where).parent}."
        )
    suffix = file.suffix[1:].lower()  # a name such as 0042.1999 has no real one
    if not file.is_file() or (suffix[:1].isalpha() and suffix not in ("txt", "text", "md", "eml")):
        fault = f"{where} is not a .txt file. In a folder, each file is read as one text."
        return Record(where, fault=fault)
    tell_of_guess(opened := TextFile(file, columns.encoding), columns, where)
    text = "".join(opened.unchecked_lines()).strip()
    return Record(where, _NAMES, (text, place.parent.name, place.as_posix()), True)
