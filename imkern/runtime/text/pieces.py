"""A whole text's tokens, where they stand in it, and the words that they make."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Encoding

from imkern.errors import ImkernError
from imkern.runtime.caching import cached_property
from imkern.runtime.text.edits import Text

if TYPE_CHECKING:
    from imkern.runtime.text.spelling import Correction, Span

# Thai, Lao, Myanmar, Khmer, Japanese and Chinese, which put no spaces between words.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u312f\u31a0-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff"
)
_JOINERS = "\N{SOFT HYPHEN}\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}\N{WORD JOINER}"


class Tokens(NamedTuple):
    """All that a model sees of a row."""

    ids: tuple[int, ...]
    types: tuple[int, ...] | None


class Word(NamedTuple):
    position: int  # of its first token, whose tag is the word's
    start: int
    end: int


def _is_attached(character: str) -> bool:
    """Whether it belongs to the character before it, as an accent does."""
    return character in _JOINERS or unicodedata.category(character)[0] == "M"


def _is_in_word(character: str) -> bool:
    return character.isalnum() and (character.isascii() or not re.match(f"[{UNSPACED}]", character))


def _goes_on(text: str, word: Word, start: int) -> bool:
    """Whether only letters and digits lead from the word's last one to a token at `start`."""
    if not all(map(_is_in_word, text[word.end : start + 1])):
        return False
    before = (text[at] for at in reversed(range(word.start, word.end)))
    return _is_in_word(next(filterfalse(_is_attached, before), ""))


@dataclass(frozen=True)
class Pieces:
    """The tokens of one whole text or pair. A tokenizer in Python says no more about them."""

    tokens: Tokens
    special: Sequence[int]  # 1 for each token that the tokenizer added

    def _unplaced(self) -> ImkernError:
        return ImkernError("This needs a fast tokenizer, which knows where each token stands.")

    @property
    def names(self) -> Sequence[str]:
        raise self._unplaced()

    @property
    def spans(self) -> Sequence["Span"]:
        """Each token's start and end in its own part of the caller's text."""
        raise self._unplaced()

    @property
    def words(self) -> Sequence[Word]:
        """In the caller's text, with no white space at their ends."""
        raise self._unplaced()


@dataclass(frozen=True)
class PlacedPieces(Pieces):
    """Those of the tokenizers library, whose offsets count the characters of the text as read."""

    encoding: Encoding
    given: Text
    read: Text
    correction: "Correction | None"
    marks_pieces: bool  # whether the vocabulary tells the pieces within a word, as by "##"

    @cached_property
    def _origins(self) -> list[Callable[["Span"], "Span"]]:
        if self.correction is None:
            return [lambda span: span for _ in self.given]
        return [*map(self.correction.origins, self.given)]

    @cached_property
    def names(self) -> Sequence[str]:
        return [*self.encoding.tokens]

    @cached_property
    def spans(self) -> Sequence["Span"]:
        placed = zip(self.encoding.offsets, self.encoding.sequence_ids, strict=True)
        return [span if part is None else self._origins[part](span) for span, part in placed]

    @cached_property
    def words(self) -> Sequence[Word]:
        return [
            Word(word.position, *origin((word.start, word.end)))
            for part, origin in enumerate(self._origins)
            for word in self._words_as_read(part)
        ]

    def _visible(self, part: int) -> Iterator[Word]:
        """The part's tokens, without the white space that they hold."""
        placed = zip(self.encoding.offsets, self.encoding.sequence_ids, strict=True)
        for position, ((start, end), owner) in enumerate(placed):
            if owner == part and (shown := self.read[part][start:end].lstrip()):
                yield Word(position, end - len(shown), end - len(shown) + len(shown.rstrip()))

    def _words_as_read(self, part: int) -> list[Word]:
        """Other tokenizers' own words hold punctuation or end at accents, so characters decide."""
        text, numbers, words = self.read[part], self.encoding.word_ids, list[Word]()
        for token in self._visible(part):
            goes_on = bool(words) and (
                token.start < words[-1].end  # they share a character's bytes, or its accents
                or (
                    numbers[token.position] == numbers[words[-1].position]
                    if self.marks_pieces
                    else _goes_on(text, words[-1], token.start)
                )
            )
            word = words.pop() if goes_on else token
            end = max(token.end, word.end)
            while end < len(text) and _is_attached(text[end]):  # a normalizer may have dropped it
                end += 1
            words.append(word._replace(end=end))
        return words
