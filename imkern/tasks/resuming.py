"""Long work in a folder: its record, what it needs to resume while it lasts, and then the model."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout

from imkern import checksums, text
from imkern.files import check_free, staged, write_json
from imkern.formats import read_record
from imkern.models.loading import load_classifier

CHECKPOINT, UNFINISHED, _LOCK = "checkpoint.safetensors", "unfinished", ".lock"


class Work(NamedTuple):
    record: str  # the file's name
    format: int
    identity: dict[str, Any]  # all that decides the result
    base: str  # the checksum of the model that it starts from
    leader: bool  # whether this process writes


def finish(
    folder: Path, work: Work, do: Callable[[], dict[str, Any]], save: Callable[[Path], None]
) -> dict[str, Any]:
    """Start it, resume it, or find it finished. Returns what `do` gave."""
    path = folder / work.record
    with ExitStack() as stack:
        results = _earlier_results(folder, work)
        if torch.distributed.is_initialized():  # all look before the first one writes
            torch.distributed.barrier()
        if results:
            return results
        record = {"format": work.format, "run": work.identity, "base": work.base, "results": None}
        if work.leader:
            if not path.exists():
                with staged(folder) as draft:
                    write_json(draft / work.record, record)
            try:
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
            except Timeout as error:
                raise ValueError(f"Another run is training into {folder} now.") from error
        results = do()
        if work.leader:
            write_json(path, record | {"results": results, "files": _save_model(folder, save)})
            leftovers = [folder / name for name in (CHECKPOINT, UNFINISHED, _LOCK)]
            for leftover in [*leftovers, *folder.glob(".*.partial")]:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
    return results


def _earlier_results(folder: Path, run: Work) -> dict[str, Any] | None:
    if not (path := folder / run.record).exists():
        check_free(folder)
        return None
    record = read_record(path, run.format)
    needed = {"run", "results"} | ({"base"} if record["format"] == run.format else set())
    if not (record.keys() >= needed and isinstance(record["run"], dict)):
        raise ValueError(f"{path} is damaged: a field is missing. Choose a new --out.")
    then, now = record["run"], run.identity
    changes = [
        "the data differs"
        if name == "data"
        else f"{name} was {_shown(then, name)} and is {_shown(now, name)}"
        for name in now | then
        if (name in then, then.get(name)) != (name in now, now.get(name))
    ]
    if then.get("model") == now["model"] and record.get("base", run.base) != run.base:
        changes.append(f"the files of the base model {now['model']} have changed")
    if changes:
        raise ValueError(
            f"{folder} holds another run, so this one cannot resume there: {'; '.join(changes)}. "
            "Repeat the earlier command, or choose a new --out."
        )
    results: dict[str, Any] | None = record["results"]
    if results and (problem := _model_problem(folder, record.get("files"))):
        raise ValueError(
            f"{folder} holds a finished run, but not its model any more: {problem}\n"
            "Delete the folder or choose a new --out, to train again."
        )
    return results


def _shown(identity: dict[str, Any], name: str) -> str:
    return repr(identity[name]) if name in identity else "unset"


def _model_problem(folder: Path, files: dict[str, str] | None) -> str | None:
    if files is None:  # a training run of format 1
        try:
            load_classifier(str(folder), torch.device("cpu"))
        except (OSError, RuntimeError, ValueError) as error:
            return str(error)
        return None
    problems = [
        f"{name} has changed" if (folder / name).is_file() else f"{name} is missing"
        for name, checksum in files.items()
        if not (folder / name).is_file() or checksums.of_file(folder / name) != checksum
    ]
    return f"{text.some(problems)}." if problems else None


def _save_model(folder: Path, save: Callable[[Path], None]) -> dict[str, str]:
    """Returns the files' checksums. config.json comes last: nothing loads a folder without it."""
    with staged(saved := folder / ".model.partial") as draft:
        shutil.rmtree(saved, ignore_errors=True)
        save(draft)
    files = {file.name: checksums.of_file(file) for file in saved.iterdir() if file.is_file()}
    for file in sorted(saved.iterdir(), key=lambda file: file.name == "config.json"):
        shutil.rmtree(folder / file.name, ignore_errors=True)  # a folder that a kill left
        file.replace(folder / file.name)
    return files
