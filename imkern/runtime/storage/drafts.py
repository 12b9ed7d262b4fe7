"""Hidden folders for unfinished work. If a process is killed, the next one removes its folder."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _SUFFIX = ".imkern-", ".partial"
# The system frees a lock when its process dies, also across containers. The work folder is made
# only once the lock is held, so a work folder beside a free lock has a dead owner.
_LOCK, _WORK = "lock", "work"
_ABANDONED_SECONDS = 24 * 3600  # the age at which a draft with no work folder is removed


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Yields an empty folder below `parent`, closed to other users, and then removes it."""
    from filelock import FileLock  # slow to import, and a process that only reads needs none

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
    from filelock import FileLock

    for holder in filter(is_draft, folder.glob(f"{_PREFIX}*")):
        with suppress(OSError):  # its owner is alive, or is another user
            if (holder / _WORK).exists():
                with FileLock(holder / _LOCK, timeout=0):
                    shutil.rmtree(holder / _WORK)
                shutil.rmtree(holder)
            elif time.time() - holder.lstat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(holder)
