"""One commit of a model on the hub, in huggingface_hub's cache."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from imkern.errors import ImkernError
from imkern.runtime.caching import cached_property
from imkern.runtime.storage.files import reading

_KIND = "a model on the hub"
_NO_MODEL = errors.RepositoryNotFoundError, errors.HFValidationError, errors.RevisionResolutionError


def _snapshots(name: str, cache_dir: str | Path | None = None) -> Path:
    """The directory that has a folder for each commit of this model that was ever fetched."""
    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=name, repo_type="model") / "snapshots"


def cached_addresses(name: str) -> list[dict[str, str]]:
    """The `Folder.address` of each set of this model's weights that is in the usual cache."""
    with suppress(errors.HFValidationError):  # a path, and not a hub name
        root = _snapshots(name)
        files = (file for file in root.rglob("*model*") if file.suffix in (".safetensors", ".bin"))
        homes = sorted({file.parent.relative_to(root).parts for file in files})
        return [
            {"name": name, "revision": commit, "subfolder": "/".join(inner)}
            for commit, *inner in homes
        ]
    return []


class Snapshot:
    def __init__(
        self,
        name: str,
        revision: str | None,
        *,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        force_download: bool = False,
        proxies: object = None,  # huggingface_hub takes them from the environment alone
    ) -> None:
        self.name, self._cache = name, cache_dir
        self._stale = force_download  # whether a file that is in the cache is fetched again
        self._fetched: dict[str, Path | None] = {}
        self._options: dict[str, Any] = {"cache_dir": cache_dir, "token": token}
        self._options["local_files_only"] = local_files_only
        try:
            # A download records the commit in the cache, even if the file is absent. Unlike
            # `resolve_revision`, it has a timeout, and outlasts a hub that limits requests.
            with suppress(errors.EntryNotFoundError):
                hub.hf_hub_download(name, "config.json", revision=revision, **self._options)
            self.commit: str = hub.resolve_revision(
                name, revision=revision, cache_dir=cache_dir, local_files_only=True
            ).resolved
        except errors.GatedRepoError:
            raise
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{name} has no revision {revision!r} on the hub.") from error
        except _NO_MODEL as error:
            at = f"at {revision} " if revision else ""
            raise FileNotFoundError(
                f"{name} {at}is not a saved model here, in the cache, or on a hub that can be "
                "reached. Check the name, any revision and the network. "
                " A private model needs `hf auth login`."
            ) from error
        self.root = _snapshots(name, cache_dir) / self.commit
        self.address = {"name": name, "revision": self.commit, "cache_dir": self.root.parents[2]}

    def _cached_listing(self) -> set[str] | None:
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(self.name, revision=self.commit, cache_dir=self._cache)
            return {entry.path for entry in tree}
        return None

    @cached_property
    def listing(self) -> set[str] | None:
        """The commit's files. None if the cache has no list, and the hub cannot be reached."""
        if self._cached_listing() is None:
            # This puts the list in the cache. If it fails, each file is asked for by itself.
            with suppress(OSError, ImkernError), reading(self.name, _KIND):
                hub.snapshot_download(
                    self.name, revision=self.commit, allow_patterns="config.json", **self._options
                )
        return self._cached_listing()

    def file(self, relative: str) -> Path | None:
        if relative not in self._fetched:
            with reading(self.name, _KIND):  # as when a download breaks off
                self._fetched[relative] = self._find(relative)
        return self._fetched[relative]

    def _find(self, relative: str) -> Path | None:
        cached = hub.try_to_load_from_cache(self.name, relative, self._cache, self.commit)
        if isinstance(cached, str) and not self._stale:
            return Path(cached)
        if cached is hub._CACHED_NO_EXIST or (self.listing and relative not in self.listing):
            return None
        try:
            return Path(
                hub.hf_hub_download(
                    self.name,
                    relative,
                    revision=self.commit,
                    force_download=self._stale,
                    **self._options,
                )
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            raise ImkernError(
                f"{self.name} {'has' if self.listing else 'may have'} the file {relative}. It is "
                "not in the cache, the hub cannot be reached, and the model could answer wrongly "
                "without it. Run this once with the hub in reach, or give a local folder."
            ) from error

    def fetch(self, home: PurePosixPath, patterns: Sequence[str]) -> None:
        """Fetches the files directly in `home` whose names match."""
        for path in map(PurePosixPath, sorted(self.listing or ())):
            if path.parent == home and any(fnmatch(path.name, pattern) for pattern in patterns):
                self.file(str(path))
