"""A tokenizer's spelling correction, of any format."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import regex

from imkern.errors import ImkernError
from imkern.runtime.storage.formats import check_format
from imkern.runtime.text.decoder import FORMAT, Decoder
from imkern.runtime.text.lexicon import Lexicon

Spelling = Decoder | Lexicon
Span = tuple[int, int]
NO_OFFSETS = (
    "This tokenizer corrects spelling by an earlier release's rule, which keeps no offsets. "
    "Harden the original model again, or do without them."
)
_CHUNK = regex.compile(r"\S+")
_OTHER_CHARACTER = regex.compile(r"(?![\p{ASCII}\p{Latin}\p{M}])\X")
_READABLE = regex.compile(r"[\p{Latin}0-9]")


def spelling_from(record: object, what: str) -> Spelling:
    fields = record if isinstance(record, Mapping) else {}
    version = check_format(fields.get("format"), FORMAT, what)
    return (Decoder if version == FORMAT else Lexicon).from_record(fields, what)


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
        if not (isinstance(self.spelling, Decoder) and (places := self._spaces(clean))):
            return clean
        return " ".join(clean[start:end] for start, end in pairwise([0, *places, len(clean)]))

    def origins(self, text: str) -> Callable[[Span], Span]:
        """Returns the function from a span of `read(text)` to its span in `text`."""
        if not isinstance(self.spelling, Decoder):
            raise ImkernError(NO_OFFSETS)
        clean = self.spelling.correct(text)
        spaces = {*self._spaces(clean)}
        if clean == text and not spaces:
            return lambda span: span
        characters: list[Span] = []
        for at, (start, end) in enumerate(zip(*self.spelling.spans(text), strict=True)):
            characters += [(start, start)] * (at in spaces) + [(start, end)]

        def origin(span: Span) -> Span:
            start, end = span
            first = characters[start][0] if start < len(characters) else len(text)
            return first, characters[end - 1][1] if end > start else first

        return origin

    def _is_unreadable(self, character: str) -> bool:
        if character not in self.unreadable:
            self.unreadable[character] = self.is_unknown(f"a{character}a")
        return self.unreadable[character]

    def _spaces(self, text: str) -> list[int]:
        """Where a space must go, for no readable word to be lost with what is glued to it."""
        places: set[int] = set()
        for chunk in () if text.isascii() else _CHUNK.finditer(text):
            if _READABLE.search(chunk[0]):
                others = _OTHER_CHARACTER.finditer(text, *chunk.span())
                unreadable = (other for other in others if self._is_unreadable(other[0][0]))
                edges = Counter(at for other in unreadable for at in other.span())
                places |= {at for at, count in edges.items() if count == 1} - {*chunk.span()}
        return sorted(places)
