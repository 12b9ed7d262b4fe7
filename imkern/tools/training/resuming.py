"""Work that can be killed and resumed. Its folder has a record, checkpoints and then the model."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout

from imkern.errors import ImkernError
from imkern.on_transformers.loading import load_classifier
from imkern.runtime import display
from imkern.runtime.storage import checksums, drafts
from imkern.runtime.storage.files import check_free, entries, remove, staged, write_json
from imkern.runtime.storage.formats import read_record
from imkern.tools.private_folders import check_apart, check_both_free, make_private

CHECKPOINT, UNFINISHED, _LOCK = "checkpoint.safetensors", "unfinished", ".lock"
_EARLIER_LENGTH = 2048
Results = dict[str, Any]


class Resumable(NamedTuple):
    record: str  # the file's name
    format: int
    identity: dict[str, Any]  # all that decides the result
    base: str  # the checksum of the model that it starts from
    leader: bool  # whether this process writes


def recorded_identity(record: Path, newest: int) -> dict[str, Any]:
    """The identity in a run's record, or an empty one if there is no record."""
    identity = read_record(record, newest).get("run") if record.is_file() else None
    return identity if isinstance(identity, dict) else {}


def resumed_length(begun: Mapping[str, Any]) -> int | None:
    """A run that was begun with the default length of earlier releases resumes with it."""
    return _EARLIER_LENGTH if begun.get("max_length") == _EARLIER_LENGTH else None


def finish(
    folder: Path, work: Resumable, do: Callable[[], Results], save: Callable[[Path], None]
) -> Results:
    """Starts the work, resumes it, or finds it finished, in `folder`. Returns `do`'s results."""
    if not (folder / work.record).exists():
        check_free(folder)
    earlier = _earlier_results(folder, folder, work)

    def publish(record: Results) -> None:
        write_json(folder / work.record, record | {"files": _save_model(folder, save)})

    return _run(folder, work, earlier, do, publish, private=False)


def finish_with_evidence(
    folder: Path,
    evidence: Path,
    work: Resumable,
    do: Callable[[], Results],
    save: Callable[[Path, Path], None],
) -> Results:
    """`finish`, for work that quotes rows. It is done in `evidence`, and `folder` appears last."""
    if (folder / work.record).exists():  # where earlier releases kept the record
        if results := _earlier_results(folder, folder, work):
            return results
        _move_out(folder, evidence, work)
    earlier = _earlier_results(evidence, folder, work)
    if not (evidence / work.record).exists():
        check_both_free(folder, evidence)
    elif not earlier:
        check_free(folder)
        check_apart(folder, evidence)

    def publish(record: Results) -> None:
        with staged(folder) as public, drafts.scratch(evidence) as private:
            public.mkdir()
            save(public, private)
            _move_into(evidence, private)
            write_json(evidence / work.record, record | {"files": _checksums(public)})

    return _run(evidence, work, earlier, do, publish, private=True)


def _barrier() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def _locked(home: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(home / _LOCK, timeout=0).acquire()
    except Timeout as error:
        raise ImkernError(f"Another run is training into {home} now.") from error


def _run(
    home: Path,
    work: Resumable,
    earlier: Results | None,
    do: Callable[[], Results],
    publish: Callable[[Results], None],
    *,
    private: bool,
) -> Results:
    _barrier()  # every process must read the folder before the leader writes to it
    if earlier:
        return earlier
    if not work.leader:
        return do()
    record = {"format": work.format, "run": work.identity, "base": work.base, "results": None}
    if not (home / work.record).exists():
        if private and home.is_dir():
            make_private(home)
        with staged(home) as draft:
            (make_private if private else Path.mkdir)(draft)
            write_json(draft / work.record, record)
    with _locked(home):
        results = do()
        publish(record | {"results": results})
        leftovers = [home / name for name in (CHECKPOINT, UNFINISHED, _LOCK)]
        for leftover in [*leftovers, *home.glob(".*.partial")]:
            remove(leftover)
    return results


def _move_out(folder: Path, evidence: Path, work: Resumable) -> None:
    """Moves an earlier release's unfinished work from the model's folder to the evidence.

    The record goes last, so that a move that was killed is taken up again.
    """
    check_apart(folder, evidence)
    if (evidence / work.record).exists():
        check_free(evidence)
    _barrier()
    if work.leader:
        with _locked(folder):
            make_private(evidence)
            for entry in sorted(entries(folder), key=lambda entry: entry.name == work.record):
                shutil.move(entry, evidence / entry.name)
    _barrier()


def _earlier_results(home: Path, folder: Path, work: Resumable) -> Results | None:
    """The results of the same work, if it has finished. The record is in `home`."""
    if not (path := home / work.record).exists():
        return None
    record = read_record(path, work.format)
    needed = {"run", "results"} | ({"base"} if record["format"] == work.format else set())
    if not (record.keys() >= needed and isinstance(record["run"], dict)):
        raise ImkernError(f"{path} is damaged: a field is missing. Choose a new --out.")
    then, now = record["run"], work.identity
    changes = [
        "the data differs"
        if name == "data"
        else f"{name} was {_shown(then, name)} and is {_shown(now, name)}"
        for name in now | then
        if (name in then, then.get(name)) != (name in now, now.get(name))
    ]
    if then.get("model") == now["model"] and record.get("base", work.base) != work.base:
        changes.append(f"the files of the base model {now['model']} have changed")
    if changes:
        raise ImkernError(
            f"{home} holds another run, so this one cannot resume there: {'; '.join(changes)}. "
            "Repeat the earlier command, or choose a new --out."
        )
    results: Results | None = record["results"]
    if (home / UNFINISHED).exists() and not (folder / "config.json").exists():
        return None  # it was killed before its model appeared
    if results and (problem := _model_problem(folder, record.get("files"))):
        raise ImkernError(
            f"{home} holds a finished run, but not its model any more: {problem}\n"
            "Delete the folder or choose a new --out, to train again."
        )
    return results


def _shown(identity: dict[str, Any], name: str) -> str:
    return repr(identity[name]) if name in identity else "unset"


def _model_problem(folder: Path, files: dict[str, str] | None) -> str | None:
    if files is None:  # a training run of format 1
        try:
            load_classifier(folder, "cpu")
        except (OSError, RuntimeError, ValueError) as error:
            return str(error)
        return None
    problems = [
        f"{name} has changed" if (folder / name).is_file() else f"{name} is missing"
        for name, checksum in files.items()
        if not (folder / name).is_file() or checksums.of_file(folder / name) != checksum
    ]
    return f"{display.some(problems)}." if problems else None


def _checksums(folder: Path) -> dict[str, str]:
    return {file.name: checksums.of_file(file) for file in folder.iterdir() if file.is_file()}


def _move_into(folder: Path, source: Path) -> None:
    """config.json comes last: nothing loads a folder without it."""
    for file in sorted(source.iterdir(), key=lambda file: file.name == "config.json"):
        shutil.rmtree(folder / file.name, ignore_errors=True)  # a folder that a kill left
        file.replace(folder / file.name)


def _save_model(folder: Path, save: Callable[[Path], None]) -> dict[str, str]:
    """Saves the model into `folder`, and returns its files' checksums."""
    with staged(saved := folder / ".model.partial") as draft:
        shutil.rmtree(saved, ignore_errors=True)
        save(draft)
    files = _checksums(saved)
    _move_into(folder, saved)
    return files
