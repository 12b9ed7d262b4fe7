"""Hidden folders for unfinished work. What a killed process leaves, the next one removes."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX, _SUFFIX = ".imkern-", ".partial"
# The system frees a lock when its process dies, which also holds between containers. The work's
# folder is made once the lock is taken, so a free lock beside it shows that the owner is dead.
_LOCK, _WORK = "lock", "work"
_ABANDONED_SECONDS = 24 * 3600  # for a draft with no lock to ask


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """An empty folder below `parent`, which no other user can reach, for the length of a block."""
    sweep(parent)
    holder = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, parent))
    try:
        with FileLock(holder / _LOCK):
            (holder / _WORK).mkdir()
            yield holder / _WORK
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def is_draft(path: Path) -> bool:
    return path.name.startswith(_PREFIX) and path.name.endswith(_SUFFIX) and not path.is_symlink()


def sweep(folder: Path) -> None:
    """Remove the drafts in `folder` whose process has ended."""
    for holder in filter(is_draft, folder.glob(f"{_PREFIX}*")):
        with suppress(OSError):  # its owner is alive, or is another user
            if (holder / _WORK).exists():
                with FileLock(holder / _LOCK, timeout=0):
                    shutil.rmtree(holder / _WORK)
                shutil.rmtree(holder)
            elif time.time() - holder.lstat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(holder)
