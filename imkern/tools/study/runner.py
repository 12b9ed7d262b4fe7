"""Running a grid's cells. Several processes may share a folder, and each takes what is left."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout

from imkern.errors import ImkernError
from imkern.runtime.data.attack_logs import ADVGLUE
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.labels import Label
from imkern.runtime.data.rows import Row, read_rows
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.display import as_json
from imkern.runtime.folders.folder import Folder
from imkern.runtime.storage import checksums
from imkern.runtime.storage.files import staged
from imkern.runtime.storage.formats import read_record
from imkern.runtime.text.candidates import SEEN
from imkern.tools.diagnosis.residuals import residual_ratio
from imkern.tools.evaluation.attack import Threat
from imkern.tools.evaluation.scoring import Evaluation
from imkern.tools.evaluation.tally import Outcome
from imkern.tools.hardening.stages import spell
from imkern.tools.study.flops import flops_per_token
from imkern.tools.study.grid import Cell
from imkern.tools.training.loop import DivergedError
from imkern.tools.training.machine import Machine, hardware, versions
from imkern.tools.training.run import TrainingRun, base_checksum
from imkern.tools.training.schedule import subset
from imkern.tools.training.settings import MAX_ROWS

FORMAT = 1
_PROBES = 16  # dev rows on which the residual is measured


class Task(NamedTuple):
    train: list[Row]
    dev: list[Row]
    adversarial: list[Row]
    digest: str


def read_task(data: Path, task: str, columns: Columns) -> Task:
    """Reads TASK/train.tsv, TASK/dev.tsv and, for AdvGLUE's tasks, advglue/dev_ann.json."""
    parts = [read_rows(data / task / f"{p}.tsv", columns, most=MAX_ROWS) for p in ("train", "dev")]
    attacked = []
    if task in ADVGLUE:
        columns = replace(columns, tasks=(task, f"{task}-mm"))
        attacked = read_rows(data / "advglue" / "dev_ann.json", columns, most=MAX_ROWS)
        names = {str(i): Label(name, i) for i, name in enumerate(ADVGLUE[task])}
        parts = [
            [row._replace(label=names.get(row.label.name, row.label)) for row in part if row.label]
            for part in parts
        ]
    parts.append([row._replace(original=None) for row in attacked])  # the originals are dev rows
    digest = checksums.of_json([[(row.text, row.label) for row in part] for part in parts])
    return Task(parts[0], parts[1], parts[2], digest)


def result_of(folder: Path, cell: Cell) -> dict[str, Any] | None:
    path = folder / "runs" / f"{cell.name}.json"
    return read_record(path, FORMAT) if path.exists() else None


def run_cells(
    cells: Iterable[Cell], data: Path, folder: Path, machine: Machine, columns: Columns
) -> None:
    cells = list(dict.fromkeys(cells))
    names = dict.fromkeys(cell.task for cell in cells)
    tasks = {name: read_task(data, name, columns) for name in names}
    folder_of, checksum_of = cache(Folder.open), cache(base_checksum)
    for cell in cells:
        if (done := result_of(folder, cell)) is None:
            continue
        if done["data"] != tasks[cell.task].digest:
            raise ImkernError(
                f"{folder} holds runs of {cell.task} on other data. Choose a new --out."
            )
        # Early releases stored no checksum.
        if "base" in done and done["base"] != checksum_of(folder_of(cell.model)):
            raise ImkernError(
                f"{folder} holds runs from {cell.model}, whose files have changed since. Choose a "
                "new --out, or tabulate those runs with --report-only."
            )
    for number, cell in enumerate(cells, 1):
        work = folder / "unfinished" / f"{cell.name}-{tasks[cell.task].digest[:10]}"
        work.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(f"{work}.lock", timeout=0):
                if result_of(folder, cell) is None:
                    print(f"Run {number} of {len(cells)}: {cell.name}", file=sys.stderr)
                    record = _run(cell, folder_of(cell.model), tasks[cell.task], machine, work)
                    with staged(folder / "runs" / f"{cell.name}.json") as draft:
                        draft.write_text(as_json(record) + "\n", encoding="utf-8")
                work.unlink(missing_ok=True)
        except Timeout:
            continue


def _run(
    cell: Cell, base: Folder, task: Task, machine: Machine, checkpoint: Path
) -> dict[str, Any]:
    run = TrainingRun(base, task.train, cell.training, machine)
    record = {
        "format": FORMAT,
        "cell": cell.as_json(),
        "data": task.digest,
        "base": run.base,
        "hardware": hardware(run.processes.device),
        "threads": torch.get_num_threads(),
        "versions": versions(),
        "learning_rate": run.settings.learning_rate,
    }
    try:
        record["training"] = run.train(checkpoint)
    except DivergedError as error:
        return record | {"diverged": str(error)}

    rows: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    dev = [task.dev[i] for i in subset(len(task.dev), cell.dev_rows, 0)]
    numbers = {row.where: i for part in (task.dev, task.adversarial) for i, row in enumerate(part)}

    def keep(outcome: Outcome) -> None:
        source, kind = outcome.group
        name = {"data": "dev", "sample": f"attack/{kind}"}.get(source, "advglue")
        rows[name]["row"].append(numbers[outcome.row.where])
        rows[name]["label"] += outcome.labels[0]
        rows[name]["prediction"] += outcome.predictions[0]
        if name == "advglue":
            rows[name]["method"].append(kind)

    frozen = run.classifier.frozen(None, machine.backend)
    if cell.spelling:
        frozen = spell(frozen, [row.text for row in task.train])
    evaluation = Evaluation([frozen], cell.attack_rows, cell.training.seed, keep)
    evaluation.score(dev)
    evaluation.score(task.adversarial)
    evaluation.attack(threat := Threat(Thesaurus(), SEEN, seed=cell.training.seed))
    tokens = run.classifier.encoder.tokens([row.text for row in dev[:_PROBES]])
    with run.classifier.padded(tokens) as probes:
        residual = residual_ratio(run.classifier.model, probes)
    return record | {
        "diverged": None,
        "attack": threat.record(),
        "flops": flops_per_token(run.classifier.model),
        "residual": residual,
        "predictions": rows,
    }
