"""A run's folder: its record, its checkpoint while it lasts, and then the model."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from imkern import checksums, text
from imkern.files import check_free, staged, write_json
from imkern.formats import read_record
from imkern.models.loading import load_classifier
from imkern.tasks.training.run import Run

FORMAT = 2  # format 1 has no checksums, of the base model or of the files
RECORD, CHECKPOINT, _LOCK = "training.json", "checkpoint.safetensors", ".lock"


def train_into(folder: Path, run: Run) -> dict[str, Any]:
    """Start the run, resume it, or find it finished. Returns its results."""
    leader = run.processes.rank == 0
    with ExitStack() as stack:
        results = _earlier_results(folder, run)
        if torch.distributed.is_initialized():  # all look before the first one writes
            torch.distributed.barrier()
        if results:
            return results
        record = {"format": FORMAT, "run": run.identity, "base": run.base, "results": None}
        if leader:
            if not (folder / RECORD).exists():
                with staged(folder) as draft:
                    write_json(draft / RECORD, record)
            try:
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
            except Timeout as error:
                raise ValueError(f"Another run is training into {folder} now.") from error
        results = run.train(folder / CHECKPOINT)
        if leader:
            files = _save_model(folder, run)
            write_json(folder / RECORD, record | {"results": results, "files": files})
            for leftover in [folder / CHECKPOINT, folder / _LOCK, *folder.glob(".*.partial")]:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
    return results


def _earlier_results(folder: Path, run: Run) -> dict[str, Any] | None:
    if not (folder / RECORD).exists():
        check_free(folder)
        return None
    record = read_record(folder / RECORD, FORMAT)
    needed = {"run", "results"} | ({"base"} if record["format"] > 1 else set())
    if not (record.keys() >= needed and isinstance(record["run"], dict)):
        raise ValueError(f"{folder / RECORD} is damaged: a field is missing. Choose a new --out.")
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
    if files is None:  # format 1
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


def _save_model(folder: Path, run: Run) -> dict[str, str]:
    """Returns the files' checksums. config.json comes last: nothing loads a folder without it."""
    with staged(saved := folder / ".model.partial") as draft:
        shutil.rmtree(saved, ignore_errors=True)
        run.classifier.model.save_pretrained(draft)
        run.classifier.tokenizer.save_pretrained(draft)
    files = {file.name: checksums.of_file(file) for file in saved.iterdir() if file.is_file()}
    for file in sorted(saved.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(folder / file.name)
    return files
