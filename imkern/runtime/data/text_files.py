"""A user's file as bytes or as lines, however it is compressed and encoded."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from pathlib import Path, PurePath
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from imkern.errors import ImkernError
from imkern.runtime.caching import cached_property
from imkern.runtime.data.columns import Columns
from imkern.runtime.data.records import undecodable

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = BadZipFile, EOFError, NotImplementedError, OSError, lzma.LZMAError, zlib.error
_UNICODE = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be"
# One for each script. A few accents cannot tell Latin code pages apart, so the commonest is used.
_CODE_PAGES = "cp1252 cp1251 cp1253 cp932 cp949 gb18030"
_JSON = ".json", ".jsonl", ".ndjson"  # which is Unicode by its standard
_SAMPLE = 2**22  # bytes from which the encoding is found
# The text up to the first non-ASCII line decides, so that a later stray byte spoils only its row.
_DECIDING = re.compile(rb"[\0-\x7f]*[^\n]*")


@dataclass(frozen=True)
class TextFile:
    path: Path
    given_encoding: str | None = None
    given_member: str | None = None  # of a .zip
    newline: str | None = None  # as `open` takes it: "" keeps line ends as they are
    block: slice = field(default_factory=lambda: slice(0, None))  # the lines that count, from 0

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def _member(self) -> str | None:
        if self.path.suffix.lower() != ".zip":
            return None
        with self._errors(), ZipFile(self.path) as archive:
            names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        names = [name for name in names if not PurePath(name).name.startswith(".")]  # macOS's own
        if self.given_member in names or (self.given_member is None and len(names) == 1):
            return self.given_member or names[0]
        raise ImkernError(
            f"{self} holds the files {names[:20]}. Choose one, as in {self}:{[*names, 'FILE'][0]}."
        )

    @property
    def suffix(self) -> str:
        """The suffix of the file within any compression or archive, in lower case."""
        name = self.path.stem if self.path.suffix.lower() in _OPENERS else self.path
        return PurePath(self._member or name).suffix.lower()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            if self.path.suffix.lower() not in (*_OPENERS, ".zip"):
                raise
            raise ImkernError(f"{self} cannot be decompressed: {error}") from error
        except UnicodeError as error:
            raise ImkernError(
                f"{self} is not {self.encoding} text: {error}. Save it as UTF-8."
            ) from error

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with self._errors():
            if self._member is None:
                with _OPENERS.get(self.path.suffix.lower(), open)(self.path, "rb") as file:
                    yield file
            else:
                with ZipFile(self.path) as archive:
                    if archive.getinfo(self._member).flag_bits & 1:
                        raise ImkernError(f"{self} is encrypted. Unpack it first.")
                    with archive.open(self._member) as file:
                        yield file

    @cached_property
    def encoding(self) -> str:
        if self.given_encoding:
            return self.given_encoding
        with self.binary() as file:
            sample = deciding[0] if (deciding := _DECIDING.match(file.read(_SAMPLE))) else b""
        with suppress(UnicodeDecodeError):
            if "\0" not in sample.decode():
                return "utf-8"
        import chardet  # which is slow to import

        among = _UNICODE.split() + ([] if self.suffix in _JSON else _CODE_PAGES.split())
        found = chardet.detect(
            sample,
            max_bytes=_SAMPLE,
            include_encodings=among,
            no_match_encoding="utf-8",
            compat_names=False,
        )["encoding"]
        return "utf-8" if found in (None, "ascii") else str(found)

    def unchecked_lines(self) -> Iterator[str]:
        """The lines with bad bytes escaped, so that `undecodable` can name their row."""
        encoding = self.encoding
        with (
            self.binary() as raw,
            io.TextIOWrapper(raw, encoding, "surrogateescape", self.newline) as file,
        ):
            first = file.readline().removeprefix("\ufeff")
            if 3 * first.count("\0") >= len(first) > 0 and not self.given_encoding:
                raise UnicodeError("its first line is full of NUL bytes")
            yield from repeat("\n", self.block.start)  # so that the lines keep their numbers
            yield from islice(chain(filter(None, [first]), file), self.block.start, self.block.stop)

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self.unchecked_lines(), 1):
            if fault := undecodable(line, f"{self}, line {number}"):
                raise ImkernError(fault)
            yield line

    def first_line(self) -> str:
        return next((line.strip() for line in self.lines() if line.strip()), "")


def tell_of_guess(file: TextFile, columns: Columns, name: str) -> None:
    """A code page is only ever a guess."""
    if not (file.given_encoding or file.encoding.startswith("utf")):
        advice = columns.advice("encoding", "give --encoding", "save it as UTF-8")
        columns.notify(
            f"{name} is not Unicode, and is read as {file.encoding}. If that is wrong, {advice}."
        )
