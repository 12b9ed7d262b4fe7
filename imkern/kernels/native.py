"""Building csrc with ninja on first use, into a cache that processes share."""

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import ninja
import pybind11
from filelock import FileLock

from imkern.kernels.contract import UnavailableError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds csrc inside the package; a checkout has it beside it.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


def cache_root() -> Path:
    if chosen := os.environ.get("IMKERN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "imkern"


def include_flags() -> list[str]:
    python = sysconfig.get_path("include")
    return [f"-I{CSRC}", "-isystem", pybind11.get_include(), "-isystem", python]


def library_path(name: str, flags: Sequence[str]) -> Path:
    """Keyed by the sources, the flags and Python's ABI. torch is no part of a build."""
    digest = hashlib.sha256(repr(list(flags)).encode())
    for path in sorted(CSRC.rglob("*.*")):
        digest.update(path.relative_to(CSRC).as_posix().encode() + path.read_bytes())
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return cache_root() / f"{name}-{digest.hexdigest()[:16]}" / f"{name}{suffix}"


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise UnavailableError(
            f"no C++ compiler named {command[0]!r} was found. "
            "Install g++ or clang++, or name yours in the CXX variable."
        )
    return command


def _build(source: Path, flags: Sequence[str], library: Path) -> None:
    # Linked under another name and then renamed, so a build that is killed leaves no half library.
    unfinished = library.with_suffix(".tmp")
    command = [*_compiler(), *flags, *include_flags(), str(source), "-o", unfinished.name]
    rules = f"rule compile\n  command = {shlex.join(command).replace('$', '$$')}\n"
    (library.parent / "build.ninja").write_text(
        f"{rules}build {unfinished.name}: compile\n", encoding="utf-8"
    )
    unfinished.unlink(missing_ok=True)
    done = subprocess.run(
        [Path(ninja.BIN_DIR) / "ninja"], cwd=library.parent, capture_output=True, text=True
    )
    if done.returncode:
        raise UnavailableError(f"building {source.name} failed:\n{done.stdout[-2000:]}")
    unfinished.replace(library)


def load(name: str, source: Path, flags: Sequence[str]) -> ModuleType:
    """Import the pybind11 module `name`, building it first unless the cache has it."""
    library = library_path(name, flags)
    if not library.exists():
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.parent / "lock"):  # the system frees it if its holder dies
                if not library.exists():
                    _build(source, flags, library)
        except OSError as error:
            raise UnavailableError(
                f"cannot build in {library.parent} ({error}). Set IMKERN_CACHE to another folder."
            ) from error
    spec = importlib.util.spec_from_file_location(name, library)
    if spec is None or spec.loader is None:
        raise UnavailableError(f"Python cannot import {library}.")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
