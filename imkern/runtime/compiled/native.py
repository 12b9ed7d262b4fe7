"""Building csrc with ninja, into a cache that processes share, unless the wheel has that build.

What only a build needs is imported where it is used, since a first answer waits for this module.
"""

import importlib.util
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

from imkern.errors import UnavailableError

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds csrc inside the package; a checkout has it beside it.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
PREBUILT = _PACKAGE / "prebuilt"
HOST_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden")
_APART = {"text"}  # folders of csrc that no other includes
OLDEST_GPU = 75  # as in sm_75


def cache_root() -> Path:
    if chosen := os.environ.get("IMKERN_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "imkern"


def cxx() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise UnavailableError(
            f"no C++ compiler named {command[0]!r} was found. "
            "Install g++ or clang++, or name yours in the CXX variable."
        )
    return command


def nvcc() -> list[str]:
    home = os.environ.get("CUDA_HOME")
    found = shutil.which("nvcc", path=Path(home, "bin") if home else None)
    if found is None:
        raise UnavailableError(
            "nvcc was not found. Install the CUDA toolkit, and put it on the PATH or in CUDA_HOME."
        )
    return [found]


@dataclass(frozen=True)
class Command:
    """The compiler is found only when something must be built."""

    compiler: Callable[[], list[str]]
    flags: tuple[str, ...]

    def line(self, *arguments: str) -> str:
        return shlex.join([*self.compiler(), *self.flags, *arguments]).replace("$", "$$")


@dataclass(frozen=True)
class Extension:
    """A pybind11 module. torch is no part of its build, so it outlives an upgrade of torch."""

    name: str
    sources: Sequence[tuple[str, Command]]  # from `root`
    link: Command
    root: Path = CSRC

    @property
    def key(self) -> Path:
        """The library's place in a folder of builds, by its sources, its flags and Python's ABI."""
        import hashlib

        recipe = [(source, command.flags) for source, command in self.sources], self.link.flags
        digest = hashlib.sha256(repr(recipe).encode())
        others = _APART - {Path(source).parts[0] for source, _ in self.sources}
        for file in sorted(self.root.rglob("*.*")):
            if file.relative_to(self.root).parts[0] in others:
                continue
            digest.update(file.relative_to(self.root).as_posix().encode() + file.read_bytes())
        return Path(f"{self.name}-{digest.hexdigest()[:16]}", self.filename)

    @property
    def filename(self) -> str:
        return f"{self.name}{EXTENSION_SUFFIXES[0]}"

    @property
    def path(self) -> Path:
        """A wheel's sources never change, so its builds need no key."""
        prebuilt = PREBUILT / self.filename
        return prebuilt if prebuilt.exists() else cache_root() / self.key

    def build(self) -> Path:
        """A library that is already there needs no compiler, and nothing is written."""
        library = self.path
        if library.exists():
            return library
        import tempfile

        from filelock import FileLock

        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.parent / "lock"):  # the system frees it if its holder dies
                if not library.exists():
                    # A folder of its own, in which the compilers of a killed build cannot write.
                    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                        self._compile(Path(folder)).replace(library)
        except OSError as error:
            raise UnavailableError(
                f"cannot build in {library.parent} ({error}). Set IMKERN_CACHE to another folder."
            ) from error
        return library

    def load(self) -> ModuleType:
        spec = importlib.util.spec_from_file_location(self.name, library := self.build())
        if spec is None or spec.loader is None:
            raise UnavailableError(f"Python cannot import {library}.")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _compile(self, folder: Path) -> Path:
        import subprocess
        import sysconfig

        try:
            import ninja
            import pybind11
        except ImportError as error:
            raise UnavailableError(f"building {self.name} needs {error.name}.") from error
        shared = [f"-DIMKERN_MODULE={self.name}", f"-I{self.root}"]
        shared += ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        objects = [f"{Path(source).stem}.o" for source, _ in self.sources]
        rules = ["rule run\n  command = $line"]
        for (source, command), output in zip(self.sources, objects, strict=True):
            line = command.line(*shared, "-c", str(self.root / source), "-o", output)
            rules.append(f"build {output}: run\n  line = {line}")
        line = self.link.line(*objects, "-shared", "-o", "library")
        rules.append(f"build library: run {' '.join(objects)}\n  line = {line}\n")
        (folder / "build.ninja").write_text("\n".join(rules), encoding="utf-8")
        done = subprocess.run(
            [Path(ninja.BIN_DIR) / "ninja"], cwd=folder, capture_output=True, text=True
        )
        if done.returncode:
            raise UnavailableError(f"building {self.name} failed:\n{done.stdout[-4000:]}")
        return folder / "library"
