"""Offsets into the caller's text, for tokens that were made from a corrected one."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

from tokenizers import Encoding

from imkern.errors import ImkernError
from imkern.runtime.caching import cached_property
from imkern.runtime.text.spelling import NO_OFFSETS, Span

Origins = Callable[[str], Callable[[Span], Span]]  # as `Correction.origins`


class CorrectedEncoding:
    """A `tokenizers.Encoding` whose offsets are those of `parts`: the texts, or their words.

    Without `origins`, asking for an offset is an error.
    """

    def __init__(self, encoding: Encoding, parts: Sequence[Any], origins: Origins | None) -> None:
        self._encoding, self._parts, self._origins = encoding, parts, origins

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self._encoding, name)

    def __len__(self) -> int:
        return len(self._encoding)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the offsets, and not the tokenizer that finds them."""
        if self._origins:
            _ = self.offsets, self.overflowing
        return vars(self) | {"_origins": None}

    @cached_property
    def overflowing(self) -> list[Self]:
        return [type(self)(row, self._parts, self._origins) for row in self._encoding.overflowing]

    @cached_property
    def offsets(self) -> list[Span]:
        if self._origins is None:
            raise ImkernError(NO_OFFSETS)
        origins = cache(self._origins)

        def moved(span: Span, part: int | None, word: int | None) -> Span:
            if part is None:
                return span
            text = given if isinstance(given := self._parts[part], str) else given[word]
            return origins(text)(span)

        own = self._encoding
        return [*map(moved, own.offsets, own.sequence_ids, own.word_ids)]

    def token_to_chars(self, token_index: int) -> Span | None:
        offsets = self.offsets
        return self._encoding.token_to_chars(token_index) and offsets[token_index]

    def word_to_chars(self, word_index: int, sequence_index: int = 0) -> Span | None:
        offsets, tokens = self.offsets, self._encoding.word_to_tokens(word_index, sequence_index)
        return tokens and (offsets[tokens[0]][0], offsets[tokens[1] - 1][1])

    def char_to_token(self, char_pos: int, sequence_index: int = 0) -> int | None:
        tokens = enumerate(zip(self.offsets, self._encoding.sequence_ids, strict=True))
        within = (n for n, ((a, b), part) in tokens if part == sequence_index and a <= char_pos < b)
        return next(within, None)

    def char_to_word(self, char_pos: int, sequence_index: int = 0) -> int | None:
        token = self.char_to_token(char_pos, sequence_index)
        return None if token is None else self._encoding.word_ids[token]


def put_back(encoded: Any, texts: Sequence[Sequence[Any]], origins: Origins | None) -> None:
    """Makes the offsets of a `BatchEncoding` those of `texts`, which has each row's parts."""
    if not (encodings := getattr(encoded, "encodings", None)):
        return
    rows = encoded.get("overflow_to_sample_mapping", range(len(encodings)))
    pairs = zip(encodings, rows, strict=True)
    encodings[:] = (CorrectedEncoding(own, texts[int(row)], origins) for own, row in pairs)
    if (mapping := encoded.get("offset_mapping")) is None:
        return
    offsets = [encoding.offsets for encoding in encodings]
    if isinstance(mapping, list):
        encoded["offset_mapping"] = (
            offsets if mapping and isinstance(mapping[0], list) else offsets[0]
        )
    else:  # a tensor or an array
        for row, own in enumerate(offsets):
            mapping[row] = mapping.new_tensor(own) if hasattr(mapping, "new_tensor") else own
