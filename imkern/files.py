"""Writing files so that a failure or a kill leaves the old state."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A hidden name beside `path`. The file or folder made there takes its place on success."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for file in [draft] if draft.is_file() else filter(Path.is_file, draft.rglob("*")):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        draft.replace(path)
    except Exception as error:
        # safetensors and tokenizers report a full disk as errors of their own.
        if isinstance(error, OSError) or "os error" in str(error):
            raise OSError(f"{path} could not be written, and is as it was: {error}") from error
        raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


def check_free(folder: Path) -> None:
    """Fail before long work if `folder` cannot take new results."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not empty. Choose a new folder.")
    parent = next(parent for parent in folder.resolve().parents if parent.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise PermissionError(f"{folder} cannot be made: {parent} is not a folder open to writing.")


def write_json(path: Path, record: Any) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
