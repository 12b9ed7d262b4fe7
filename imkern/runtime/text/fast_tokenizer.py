"""A `Tokenizer` on the tokenizers library."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import tokenizers
from tokenizers import models, normalizers

from imkern.runtime.caching import cached_property
from imkern.runtime.text.edits import Text
from imkern.runtime.text.pieces import Pieces, PlacedPieces, Tokens
from imkern.runtime.text.tokenizer import Tokenizer
from imkern.runtime.text.truncation import Truncation
from imkern.runtime.text.word_cache import Ids

# In a row's order: the number of a part or None for a special token, that token's id, and the type.
_Template = list[tuple[int | None, tuple[int], tuple[int]]]
_STAND_INS = 2**32 - 1, 2**32 - 2  # ids that no token has, for the parts of a text
_TOO_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"


@dataclass(frozen=True, eq=False, kw_only=True)
class FastTokenizer(Tokenizer):
    """Nothing else may change `backend`, which must neither truncate nor pad."""

    backend: tokenizers.Tokenizer
    splits_special: bool  # whether a special token's name in a text is read as plain text
    tidies: bool  # whether decoding drops the spaces before punctuation

    def __post_init__(self) -> None:
        if self.backend.encode_special_tokens != self.splits_special:  # else it may be in use
            self.backend.encode_special_tokens = self.splits_special

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()  # the library's pickles lack that setting

    def lower_cased(self) -> Self:
        """As sentence-transformers makes it for `do_lower_case`."""
        own = self.backend.normalizer
        if isinstance(own, normalizers.Sequence):
            steps = [own[i] for i in range(len(own))]
        else:
            steps = [] if own is None else [own]
        if any(isinstance(step, normalizers.Lowercase) for step in steps):
            return self
        backend = twin_of(self.backend)
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        return replace(self, backend=backend)

    def added(self, pair: bool) -> int:
        return int(self.backend.num_special_tokens_to_add(pair))

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=skip_special)
        if self.tidies and not isinstance(self.backend.model, models.BPE):
            for spaced in _TOO_SPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    def vocabulary(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    @cached_property
    def _truncation(self) -> Truncation:
        return Truncation(self.backend)

    @cached_property
    def _templates(self) -> dict[int, _Template]:
        """For a text of one part, and of two."""
        first, second = tokenizers.Encoding(), tokenizers.Encoding()
        first.pad(1, pad_id=_STAND_INS[0])
        second.pad(1, pad_id=_STAND_INS[1], pad_type_id=1)
        rows = {1: self.backend.post_process(first), 2: self.backend.post_process(first, second)}
        return {
            count: [
                (_STAND_INS.index(number) if number in _STAND_INS else None, (number,), (kind,))
                for number, kind in zip(row.ids, row.type_ids, strict=True)
            ]
            for count, row in rows.items()
        }

    @cached_property
    def _added(self) -> tuple[int, int]:
        return self.added(pair=False), self.added(pair=True)

    def _joined(self, parts: Sequence[Ids]) -> Tokens:
        ids = Ids()
        types: tuple[int, ...] = ()
        for part, special, kind in self._templates[len(parts)]:
            ids += (own := special if part is None else parts[part])
            types += kind * len(own)
        return Tokens(tuple(ids), types if self.typed else None)

    def _cut(
        self, read: Sequence[Text], length: int, side: str, only_first: bool
    ) -> list[tuple[Tokens, bool]]:
        rooms = {1: length - self._added[0], 2: length - self._added[1]}
        rows = self._truncation.kept(read, rooms, side == "left", only_first)
        return [(self._joined(parts), truncated) for parts, truncated in rows]

    def _whole(self, given: Sequence[Text], read: Sequence[Text], special: bool) -> list[Pieces]:
        inputs = [tuple(text) if len(text) > 1 else text[0] for text in read]
        encodings = self.backend.encode_batch(inputs, add_special_tokens=special)
        marks_pieces = bool(getattr(self.backend.model, "continuing_subword_prefix", None))
        return [
            PlacedPieces(
                Tokens(tuple(encoding.ids), tuple(encoding.type_ids) if self.typed else None),
                encoding.special_tokens_mask,
                encoding,
                as_given,
                as_read,
                self._correction,
                marks_pieces,
            )
            for encoding, as_given, as_read in zip(encodings, given, read, strict=True)
        ]


def twin_of(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """One that neither truncates nor pads. It shares the vocabulary, so it is quick to make."""
    twin = tokenizers.Tokenizer(backend.model)
    for step in "normalizer", "pre_tokenizer", "post_processor", "decoder":
        setattr(twin, step, getattr(backend, step))
    twin.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    return twin
