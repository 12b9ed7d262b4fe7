"""Writing a model's folder together with the private one that has its evidence."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from imkern.errors import ImkernError
from imkern.runtime.storage.evidence import evidence_of
from imkern.runtime.storage.files import check_free, entries, remove, set_mode, staged

_PENDING = ".imkern-pending"  # marks evidence whose model's folder is not yet in place


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    set_mode(folder, 0o700)


def _holds_a_model(folder: Path) -> bool:
    return os.path.isfile(folder / "config.json") and any(folder.glob("model*.safetensors"))


def check_apart(folder: Path, evidence: Path) -> None:
    public, private = folder.resolve(), evidence.resolve()
    holder = next(filter(_holds_a_model, (private, *private.parents)), None)
    if public.is_relative_to(private) or private.is_relative_to(public) or holder:
        raise ImkernError(
            f"The evidence holds your rows, so {evidence} must lie apart from the model's folder "
            f"{holder or folder}. Name another place with --evidence."
        )
    if os.path.ismount(public) and private == evidence_of(public):
        raise ImkernError(
            f"{folder} is a volume of its own, so the evidence beside it would not be on that "
            "volume. Write to a folder within it, or name a place with --evidence."
        )


def check_both_free(folder: Path, evidence: Path) -> None:
    """Fail before long work. Evidence that a killed process left without its model is removed."""
    check_free(folder)
    check_apart(folder, evidence)
    if os.path.isfile(evidence / _PENDING):
        with suppress(OSError), FileLock(evidence / _PENDING, timeout=0):
            _empty(evidence)
    try:
        check_free(evidence)
    except OSError as error:
        raise type(error)(f"{error} It is for the evidence, which --evidence can move.") from error


def _empty(folder: Path) -> None:
    for entry in entries(folder):
        remove(entry)


@contextmanager
def staged_with_evidence(folder: Path, evidence: Path) -> Iterator[tuple[Path, Path]]:
    """Yields a draft of each folder. Both are moved into place on success, or else neither is."""
    check_both_free(folder, evidence)
    if existed := evidence.exists():
        make_private(evidence)
    with ExitStack() as lock, ExitStack() as undo:
        with staged(folder) as public:
            with staged(evidence) as private:
                public.mkdir()
                make_private(private)
                yield public, private
                lock.enter_context(FileLock(private / _PENDING))
            undo.callback(_empty if existed else remove, evidence)
        undo.pop_all()
        (evidence / _PENDING).unlink()
