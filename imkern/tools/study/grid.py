"""A grid file, as the runs that it asks for."""

import tomllib
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from imkern.errors import ImkernError
from imkern.runtime.data.text_files import TextFile
from imkern.runtime.solvers.config import PRESETS, IMConfig
from imkern.runtime.storage import checksums
from imkern.runtime.storage.formats import added, check_format, stored
from imkern.tools.training.settings import Training

FORMAT = 2  # format 1 calls Polyak's setting "default", and may give `lr` to any solver
_SETTINGS = ("stock", *PRESETS)
SUPPLIED = ("small", "bert", "full")
_CONNECTION = {field.name for field in fields(IMConfig)}
_TRAINING = {field.name for field in fields(Training)} - {"connection"}
_DEFAULTS = {
    "setting": "anderson",
    "placement": "all",
    "spelling": False,
    "dev_rows": None,
    "attack_rows": 100,
}


@dataclass(frozen=True)
class Cell:
    """One run."""

    model: str
    task: str
    setting: str  # "stock" or a preset
    dev_rows: int | None
    attack_rows: int
    training: Training
    spelling: bool = added(False, before=False)  # as `imkern harden` adds it, after training

    def as_json(self) -> dict[str, Any]:
        """It keeps the name that format 1 gave a setting, so that runs keep their names."""
        return stored(self) | {"setting": {"polyak": "default"}.get(self.setting, self.setting)}

    @property
    def name(self) -> str:
        """The name of the run's file. It depends only on the cell, so a grid may grow or change."""
        record = self.as_json()
        digest = checksums.of_json(record)
        return f"{self.task}-{record['setting']}-{self.training.seed}-{digest[:10]}"


def read_grid(name: str) -> dict[str, list[Cell]]:
    """Each table's cells, by its title. `name` is a file, or one of `SUPPLIED`."""
    path = Path(__file__).with_name(f"{name}.toml") if name in SUPPLIED else Path(name)
    text = "".join(TextFile(path, "utf-8").lines())
    try:
        grid = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ImkernError(f"{path} is not TOML: {error}") from error
    version = check_format(grid.pop("format", None), FORMAT, path)
    shared, tables = grid.pop("defaults", {}), grid.pop("table", None)
    listed = isinstance(tables, list) and tables
    if grid or not (listed and all(isinstance(table, dict) for table in (shared, *tables))):
        raise ImkernError(f"{path} must hold `format`, [defaults] and one or more [[table]].")
    cells: dict[str, list[Cell]] = {}
    for number, table in enumerate(tables, 1):
        title, table = str(table.pop("title", f"Table {number}")), _DEFAULTS | shared | table
        axes = [_axis(name, value) for name, value in table.items()]
        if not all(axes):
            raise ImkernError(f"{path}, table {title!r}: a list is empty, so it has no runs.")
        try:
            found = [_cell(dict(zip(table, at, strict=True)), version) for at in product(*axes)]
        except (ImkernError, TypeError) as error:  # a value may be of any of TOML's types
            raise ImkernError(f"{path}, table {title!r}: {error}") from error
        cells[title] = list(dict.fromkeys([*cells.get(title, []), *found]))
    return cells


def _axis(name: str, value: Any) -> list[Any]:
    """`layers = [3, 4]` is one value, and `layers = [[3, 4], [5]]` two."""
    single = name == "layers" and isinstance(value, list) and all(type(v) is int for v in value)
    return value if isinstance(value, list) and not single else [value]


def _cell(point: dict[str, Any], version: int) -> Cell:
    known = {"model", "task", *_DEFAULTS, *_CONNECTION, *_TRAINING}
    if odd := sorted(point.keys() - known) + sorted({"model", "task"} - point.keys()):
        raise ImkernError(f"{odd} are unknown or missing. The keys are {sorted(known)}.")
    # TOML has no null.
    point = {k: None if v in ("none", "all") and k != "placement" else v for k, v in point.items()}
    setting, task = point["setting"], point["task"]
    if version == 1 and setting == "default":
        setting = "polyak"
    if setting not in _SETTINGS:
        raise ImkernError(f"setting={setting!r} must be one of {_SETTINGS}.")
    if not str(task).replace("-", "_").isidentifier():
        raise ImkernError(f"task={task!r} must be the plain name of a folder.")
    dev_rows, attack_rows = point["dev_rows"], point["attack_rows"]
    if not all(isinstance(size, int) and size >= 0 for size in (dev_rows or 0, attack_rows)):
        raise ImkernError("dev_rows and attack_rows must be whole numbers.")
    if dev_rows == 0:
        raise ImkernError('dev_rows=0 leaves nothing to score. Give 1 or more, or "all".')
    if not isinstance(point["spelling"], bool):
        raise ImkernError(f"spelling={point['spelling']!r} must be true or false.")
    connection = None
    if setting == "stock":
        point |= {"placement": "all", "warm_start": 0.0}
    elif point.get("layers") and point["placement"] != "all":
        raise ImkernError("placement and layers both choose the layers. Give one.")
    else:
        changes = {name: point[name] for name in point.keys() & _CONNECTION}
        if version == 1:
            connection = IMConfig.restored(vars(PRESETS[setting]) | changes, "The table")
        else:
            connection = replace(PRESETS[setting], **changes)
    training = Training(connection, **{k: point[k] for k in point.keys() & _TRAINING})
    return Cell(
        str(point["model"]), task, setting, dev_rows, attack_rows, training, point["spelling"]
    )
