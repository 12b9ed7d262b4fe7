"""Writing files so that a failure or a kill leaves the old state, and refusing damaged ones."""

import os
import shutil
import stat
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from imkern.errors import ImkernError
from imkern.runtime import display
from imkern.runtime.storage import drafts

_VOLUME_OWN = "lost+found"  # a folder with only this in it counts as empty


@contextmanager
def reading(name: object, kind: str) -> Iterator[None]:
    """Reports a library's failure to read a user's input as an `ImkernError`.

    Parsers raise errors of almost any class on a damaged file. So that this hides no bug of ours,
    the block should hold nothing but calls of the library.
    """
    try:
        yield
    except (ImkernError, OSError, MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:
        why = textwrap.shorten(repr(error) if isinstance(error, LookupError) else str(error), 300)
        raise ImkernError(f"{name} cannot be read as {kind}: {why}") from error


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden path. The file or folder that is made there becomes `path` on success.

    A file that is replaced keeps its mode. An empty folder is filled, and never replaced.
    """
    if path.is_fifo() or path.is_char_device():  # a pipe or a device is written to directly
        yield path
        return
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # An empty folder is filled from within: it may be a mount, or its parent read-only.
        in_place = path.is_dir() and all(map(drafts.is_draft, entries(path)))
        with drafts.scratch(path if in_place else path.parent) as work:
            usual_mode = work.stat().st_mode & 0o666  # what the umask allows
            yield (draft := work / (path.name or "root"))
            for file in filter(Path.is_file, work.rglob("*")):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                set_mode(file, usual_mode)  # safetensors gives its files to their owner alone
            if in_place and draft.is_dir():
                _fill(path, draft)
            else:
                _inherit(draft, path)
                draft.replace(path)
    except Exception as error:
        # safetensors and tokenizers report a full disk as errors of their own.
        if isinstance(error, OSError) or "os error" in str(error):
            raise OSError(f"{path} could not be written, and is as it was: {error}") from error
        raise


def entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if entry.name != _VOLUME_OWN]


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def set_mode(file: Path, mode: int) -> None:
    with suppress(PermissionError):  # a file system that has no modes
        file.chmod(mode)


def _inherit(draft: Path, old: Path) -> None:
    if not old.is_file():
        return
    status = old.stat()
    for owner in (-1, status.st_gid), (status.st_uid, -1):
        with suppress(OSError, AttributeError):  # not permitted, or the system has no owners
            os.chown(draft, *owner)
    set_mode(draft, stat.S_IMODE(status.st_mode))


def _fill(folder: Path, draft: Path) -> None:
    """config.json comes last, since nothing loads a folder that lacks it."""
    if others := [entry.name for entry in entries(folder) if entry not in draft.parents]:
        raise FileExistsError(f"something else has put {others[0]} there")
    with ExitStack() as undo:
        for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == "config.json"):
            undo.callback(entry.replace(folder / entry.name).replace, entry)
        undo.pop_all()


def check_free(folder: Path) -> None:
    """Fail before long work if `folder` cannot take new results."""
    if folder.is_dir():
        drafts.sweep(folder)
    if folder.exists() and (not folder.is_dir() or entries(folder)):
        raise FileExistsError(f"{folder} exists and is not empty. Choose a new folder.")
    nearest = next(filter(Path.exists, (folder.resolve(), *folder.resolve().parents)))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise PermissionError(
            f"{folder} cannot be written: {nearest} is not a folder open to writing."
        )


@contextmanager
def staged_text(path: Path) -> Iterator[TextIO]:
    """`staged`, as a file that is open for text."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    with staged(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        yield file


def write_json(path: Path, record: object) -> None:
    with staged_text(path) as file:
        file.write(display.as_json(record, indent=1) + "\n")
