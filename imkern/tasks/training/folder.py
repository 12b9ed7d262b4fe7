"""A run's folder: its record, its checkpoint while it lasts, and then the model."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from imkern.files import check_free, staged, write_json
from imkern.formats import read_record
from imkern.tasks.training.run import Run

FORMAT = 1
RECORD, CHECKPOINT, _LOCK = "training.json", "checkpoint.safetensors", ".lock"


def train_into(folder: Path, run: Run) -> dict[str, Any]:
    """Start the run, resume it, or find it finished. Returns its results."""
    leader = run.args.should_save
    with ExitStack() as stack:
        results = _earlier_results(folder, run)
        if torch.distributed.is_initialized():  # all look before the first one writes
            torch.distributed.barrier()
        if results:
            return results
        record = {"format": FORMAT, "run": run.identity, "results": None}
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
            _save_model(folder, run)
            write_json(folder / RECORD, record | {"results": results})
            for leftover in [folder / CHECKPOINT, folder / _LOCK, *folder.glob(".*.partial")]:
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
    return results


def _earlier_results(folder: Path, run: Run) -> dict[str, Any] | None:
    if not (folder / RECORD).exists():
        check_free(folder)
        return None
    record = read_record(folder / RECORD, FORMAT)
    changes = [
        "the data differs" if name == "data" else f"{name} was {then!r} and is {now!r}"
        for name, now in run.identity.items()
        if (then := record["run"].get(name)) != now
    ]
    if changes:
        raise ValueError(
            f"{folder} holds another run, so this one cannot resume there: {'; '.join(changes)}. "
            "Repeat the earlier command, or choose a new --out."
        )
    results: dict[str, Any] | None = record["results"]
    return results


def _save_model(folder: Path, run: Run) -> None:
    """config.json comes last, since nothing loads a folder that lacks it."""
    with staged(saved := folder / ".model.partial") as draft:
        shutil.rmtree(saved, ignore_errors=True)
        run.classifier.model.save_pretrained(draft)
        run.classifier.tokenizer.save_pretrained(draft)
    for file in sorted(saved.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(folder / file.name)
