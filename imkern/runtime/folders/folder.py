"""One commit of one model: a local folder, or the hub's copy of one."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from imkern.errors import ImkernError
from imkern.runtime.caching import cached_property
from imkern.runtime.storage.files import reading

if TYPE_CHECKING:
    from imkern.runtime.folders.hub import Snapshot

CONFIG, ADAPTER_CONFIG, MODULES = "config.json", "adapter_config.json", "modules.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CERTIFICATE, PATCH = "certificate.json", "patch.safetensors"
# What a loader may read beside the weights: configs, any tokenizer's files, and the certificate.
_SETTINGS = (
    *("config*.json", "*_config.json", MODULES, CERTIFICATE, "chat_template.jinja"),
    *("tokenizer*.json", "*token*s*.json", "*vocab*.json", "vocab*.txt", "merges.txt", "dict.txt"),
    *("*.model", "*.spm", "*.codes", "*.tokenizer", "emoji.json"),
)


@dataclass(frozen=True)
class Folder:
    """Open it once and pass it on, so that all files come from the same commit."""

    name: str  # as it was given
    _root: Path
    _snapshot: "Snapshot | None" = None
    _subfolder: PurePosixPath = field(default_factory=PurePosixPath)

    @staticmethod
    def open(
        name: "Source",
        revision: str | None = None,
        *,
        subfolder: str = "",
        **hub_options: Any,
    ) -> "Folder":
        """`hub_options` are those of `hub.Snapshot`. A `Folder` comes back as it is."""
        if isinstance(name, Folder):
            return name
        name, inner = os.fspath(name), PurePosixPath(subfolder)
        if os.path.isdir(name):
            if revision not in (None, "main"):
                raise ImkernError(f"{name} is a local folder, which has no revision {revision!r}.")
            # A link that is moved to a new model meanwhile must not mix the files of two.
            return Folder(name, Path(name).resolve(), None, inner)
        if name.startswith((".", os.sep)) or os.path.exists(name):
            raise FileNotFoundError(f"There is no folder {name}.")
        from imkern.runtime.folders.hub import Snapshot  # huggingface_hub is slow to import

        with reading(name, "a model on the hub"):
            snapshot = Snapshot(name, revision, **hub_options)
        return Folder(name, snapshot.root, snapshot, inner)

    def __str__(self) -> str:
        return self.name

    @property
    def commit(self) -> str | None:
        """None for a local folder."""
        return self._snapshot.commit if self._snapshot else None

    def file(self, relative: str) -> Path | None:
        """None only if the model is known to lack it. One that cannot be fetched is an error."""
        inner = self._subfolder / relative
        if inner.is_absolute() or ".." in inner.parts:
            raise ImkernError(f"{self} names the file {relative}, which lies outside it.")
        if self._snapshot:
            return self._snapshot.file(str(inner))
        try:
            (path := self._root / inner).lstat()  # a broken link is no absence
        except (FileNotFoundError, NotADirectoryError):
            return None
        return path

    def json(self, relative: str) -> Any:
        """None if the model has no such file."""
        found = self.file(relative)
        with reading(found, "JSON"):
            return json.loads(found.read_bytes()) if found else None

    def inside(self, subfolder: str) -> "Folder":
        """The same commit's folder of one of sentence-transformers' modules."""
        name = str(PurePosixPath(self.name, subfolder)) if subfolder else self.name
        return replace(self, name=name, _subfolder=self._subfolder / subfolder)

    @property
    def address(self) -> dict[str, Any]:
        """Arguments by which `open` finds these files again, from anywhere. It has no token."""
        if self._snapshot:
            return self._snapshot.address | {"subfolder": str(self._subfolder)}
        return {"name": str(self._root / self._subfolder)}

    def stamp(self, weights: bool = True) -> str:
        """It changes when the model's files do. Without `weights`, only its settings count."""
        if self.commit:
            return self.commit
        home, patterns = self._root / self._subfolder, ("*",) if weights else _SETTINGS
        places = {home, *(home / module["path"] for module in self.json(MODULES) or ())}
        found = {file for place in places for pattern in patterns for file in place.glob(pattern)}
        files = sorted(filter(Path.is_file, found))
        return repr([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])

    def weight_files(self) -> list[Path]:
        """The model's safetensors, which may be several or none."""
        if whole := self.file(WEIGHTS):
            return [whole]
        index = self.json(WEIGHTS_INDEX)
        with reading(f"The {WEIGHTS_INDEX} of {self}", "an index of weights"):
            names = [] if index is None else sorted({*map(str, index["weight_map"].values())})
        shards = {name: self.file(name) for name in names}
        if lost := [name for name, path in shards.items() if path is None]:
            raise FileNotFoundError(f"{self} lacks {lost[0]}, a part of its weights.")
        return [*filter(None, shards.values())]

    @cached_property
    def path(self) -> Path:
        """A directory from which the libraries load it with no request. It gets no pickles.

        If the hub has never listed the commit's files, it has only those that were asked for.
        """
        if self._snapshot and self._snapshot.listing:
            modules = self.json(MODULES) or ()
            with reading(f"The {MODULES} of {self}", "a list of modules"):
                homes = {self._subfolder / module["path"] for module in modules}
            for home in homes | {self._subfolder}:
                self._snapshot.fetch(home, (*_SETTINGS, WEIGHTS, ADAPTER_WEIGHTS))
            if not self.file(ADAPTER_CONFIG):
                self.weight_files()
        return self._root / self._subfolder


Source = str | os.PathLike[str] | Folder
"""A folder that is open, or the name by which to open it."""
