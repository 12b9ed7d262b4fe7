"""A tokenizer's spelling correction, of any format."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from io import StringIO

import numpy
import regex

from imkern.errors import ImkernError
from imkern.runtime.storage.formats import check_format
from imkern.runtime.text.decoder import FORMAT, FORMATS, Decoder
from imkern.runtime.text.lexicon import Lexicon

Spelling = Decoder | Lexicon
Span = tuple[int, int]
NO_OFFSETS = (
    "This tokenizer corrects spelling by an earlier release's rule, which keeps no offsets. "
    "Harden the original model again, or do without them."
)
_REMEMBERED = 2**16  # characters
_CHUNK = regex.compile(r"\S+")
_OTHER_CHARACTER = regex.compile(r"(?![\p{ASCII}\p{Latin}\p{M}])\X")
_READABLE = regex.compile(r"[\p{Latin}0-9]")


def spelling_from(record: object, what: str) -> Spelling:
    fields = record if isinstance(record, Mapping) else {}
    version = check_format(fields.get("format"), FORMAT, what)
    return (Decoder if version in FORMATS else Lexicon).from_record(fields, what)


@dataclass(frozen=True)
class Correction:
    """What a spelling makes of a text, for one vocabulary.

    Attributes:
        is_unknown: Whether a word becomes one unknown token, as under WordPiece.
        unreadable: The characters that were tried so far, and whether they make a word unknown.
    """

    spelling: Spelling
    is_unknown: Callable[[str], bool]
    unreadable: dict[str, bool] = field(default_factory=dict)

    def read(self, text: str) -> str:
        clean = self.spelling.correct(text)
        if not isinstance(self.spelling, Decoder) or clean.isascii():
            return clean
        spaced, start = StringIO(newline=""), 0
        for place in self._spaces(clean):
            spaced.write(f"{clean[start:place]} ")
            start = place
        return spaced.getvalue() + clean[start:]

    def origins(self, text: str) -> Callable[[Span], Span]:
        """Returns the function from a span of `read(text)` to its span in `text`."""
        if not isinstance(self.spelling, Decoder):
            raise ImkernError(NO_OFFSETS)
        reading = self.spelling.read(text, with_spans=True)
        spaces = numpy.fromiter(self._spaces(reading.text), numpy.int32)
        if reading.text == text and not len(spaces):
            return lambda span: span
        starts = numpy.insert(reading.starts, spaces, reading.starts[spaces])
        ends = numpy.insert(reading.ends, spaces, reading.starts[spaces])

        def origin(span: Span) -> Span:
            """Within a right-to-left override, a span's first character is written last."""
            start, end = span
            if end > start:
                return int(starts[start:end].min()), int(ends[start:end].max())
            place = int(starts[start]) if start < len(starts) else len(text)
            return place, place

        return origin

    def _is_unreadable(self, character: str) -> bool:
        if (found := self.unreadable.get(character)) is None:
            found = self.is_unknown(f"a{character}a")
            if len(self.unreadable) < _REMEMBERED:
                self.unreadable[character] = found
        return found

    def _spaces(self, text: str) -> Iterator[int]:
        """Where a space must go, for no readable word to be lost with what is glued to it."""
        for chunk in () if text.isascii() else _CHUNK.finditer(text):
            if not _READABLE.search(chunk[0]):
                continue
            end = chunk.start()  # of the last unreadable character
            for other in _OTHER_CHARACTER.finditer(text, *chunk.span()):
                if self._is_unreadable(other[0][0]):
                    if other.start() > end:
                        yield from (end, other.start())[end == chunk.start() :]
                    end = other.end()
            if chunk.start() < end < chunk.end():
                yield end
