"""From texts to tokens, with any spelling correction first."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

from imkern.errors import ImkernError
from imkern.runtime.caching import cached_property
from imkern.runtime.text.edits import Text
from imkern.runtime.text.pieces import Pieces, Tokens

if TYPE_CHECKING:
    from imkern.runtime.text.spelling import Correction, Spelling


@dataclass(frozen=True, eq=False, kw_only=True)
class Tokenizer(ABC):
    """It never changes and holds no lock, so any thread, and a forked child, may call it."""

    side: str  # on which it cuts: "left" or "right"
    max_length: int  # as it was saved, which is a huge number if none was
    typed: bool  # whether the model is given the tokens' types
    unknown_id: int | None
    special_ids: frozenset[int]
    spelling: "Spelling | None" = None

    @abstractmethod
    def added(self, pair: bool) -> int:
        """How many special tokens it adds."""

    @abstractmethod
    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def _cut(
        self, read: Sequence[Text], length: int, side: str, only_first: bool
    ) -> list[tuple[Tokens, bool]]: ...

    @abstractmethod
    def _whole(
        self, given: Sequence[Text], read: Sequence[Text], special: bool
    ) -> list[Pieces]: ...

    def cut(
        self,
        texts: Sequence[Text],
        length: int,
        side: str | None = None,
        *,
        only_first: bool = False,
    ) -> tuple[list[Tokens], list[bool]]:
        """Each text's tokens as transformers truncates them, and whether it was truncated.

        A pair loses tokens of its longer part, or with `only_first` those of its first.
        """
        rows = self._cut(self._read(texts), length, side or self.side, only_first) if texts else []
        for text, (tokens, _) in zip(texts, rows, strict=True):
            if len(tokens.ids) > length:
                raise ImkernError(
                    f"{text[-1]!r:.80} is never cut, and leaves no room for a text within "
                    f"{length} tokens. Shorten it."
                )
        return [tokens for tokens, _ in rows], [truncated for _, truncated in rows]

    def whole(self, texts: Sequence[Text], special: bool = True) -> list[Pieces]:
        """All tokens of each text, however long. `special` adds the special tokens."""
        return self._whole(texts, self._read(texts), special) if texts else []

    def as_read(self, text: str) -> str:
        """The text that is split into tokens."""
        return self._correction.read(text) if self._correction else text

    def uncorrected(self) -> Self:
        return replace(self, spelling=None)

    def whole_words(self) -> dict[str, int]:
        """The words that are one token, with it. A vocabulary lists the commoner ones first."""
        pieces = (self.decode([token], False) for token in sorted(self.vocabulary().values()))
        words = [word for piece in pieces if (word := piece.strip()).isalpha()]
        found = self.uncorrected().whole([(f" {word}",) for word in words], special=False)
        pairs = zip(words, (text.tokens.ids for text in found), strict=True)
        return {word: ids[0] for word, ids in pairs if len(ids) == 1}

    @cached_property
    def size(self) -> int:
        return len(self.vocabulary())

    @cached_property
    def _correction(self) -> "Correction | None":
        if self.spelling is None:
            return None
        from imkern.runtime.text.spelling import Correction  # slow, and most models do without

        return Correction(self.spelling, self._is_unknown)

    def _is_unknown(self, word: str) -> bool:
        return self._whole([(word,)], [(word,)], False)[0].tokens.ids == (self.unknown_id,)

    def _read(self, texts: Sequence[Text]) -> Sequence[Text]:
        """All of a text is corrected, since its end can change how its start is read."""
        if not self.spelling:
            return texts
        read = {part: self.as_read(part) for part in {part for text in texts for part in text}}
        return [tuple(read[part] for part in text) for text in texts]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __deepcopy__(self, memo: object) -> Self:
        return self
