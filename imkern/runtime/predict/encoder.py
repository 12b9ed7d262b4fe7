"""From texts to the tokens that a model reads: prompts, cuts and windows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from imkern.errors import ImkernError
from imkern.runtime.caching import cached_property
from imkern.runtime.text.edits import Text
from imkern.runtime.text.tokenizer import Pieces, Tokenizer, Tokens

Indices = NDArray[numpy.int64]


class Layout(NamedTuple):
    """Where each token of a whole text is tagged."""

    pieces: Pieces
    windows: Indices  # for each token, the number of its window
    positions: Indices  # and its position in that window


class Encoded(NamedTuple):
    """One text, as the sequences that the model runs on."""

    text: Text
    windows: tuple[Tokens, ...]
    truncated: bool = False
    layout: Layout | None = None  # a tagger's
    written: int = 0  # how many of a filter's last windows are of the text without its spelling


def window_starts(tokens: int, size: int) -> Sequence[int]:
    """Each window overlaps half of the next, and the last ends with the text."""
    return [*range(0, tokens - size, max(size // 2, 1)), max(tokens - size, 0)]


class _Windows:
    """Of a text that is longer than `size`. Each has the special tokens of the whole text."""

    def __init__(self, pieces: Pieces, size: int) -> None:
        special, self._tokens = [*pieces.special], pieces.tokens
        self._first, self._end = special.index(0), len(special) - special[::-1].index(0)
        self._inner = size - self._first - (len(special) - self._end)
        self._starts = window_starts(self._end - self._first, self._inner)

    def _cut(self, values: tuple[int, ...], start: int) -> tuple[int, ...]:
        inner = values[self._first + start : self._first + start + self._inner]
        return values[: self._first] + inner + values[self._end :]

    def tokens(self) -> tuple[Tokens, ...]:
        ids, types = self._tokens
        return tuple(
            Tokens(self._cut(ids, start), types and self._cut(types, start))
            for start in self._starts
        )

    def homes(self, kept_side: str | None) -> tuple[Indices, Indices]:
        """Each token's window and position. That is the window whose middle is nearest to it.

        With `kept_side`, the window that truncation on that side would leave has all its tokens.
        """
        positions, starts = numpy.arange(len(self._tokens.ids)), numpy.array(self._starts)
        inner = positions - self._first
        windows = ((starts[1:] + starts[:-1] + self._inner) / 2).searchsorted(inner, "right")
        if kept_side == "right":
            windows[inner < self._inner] = 0
        elif kept_side == "left":
            windows[inner >= starts[-1]] = len(starts) - 1
        return windows, positions - starts[windows]


@dataclass(frozen=True)
class Encoder:
    """Any thread may call it. A request that asks for another prompt or side gets a copy."""

    tokenizer: Tokenizer
    max_length: int
    side: str  # on which a long text is truncated
    prompts: Mapping[str, str] = field(default_factory=dict)
    prompt_name: str | None = None
    # A certificate's words are tagged in the window that truncation leaves.
    certified: bool = False

    def __post_init__(self) -> None:
        if self.prompt_name is not None and self.prompt_name not in self.prompts:
            wanted = f"one of {[*self.prompts]}" if self.prompts else "left out: it has no prompts"
            raise ImkernError(
                f"There is no prompt {self.prompt_name!r:.60}. `prompt_name` must be {wanted}."
            )

    @property
    def prompt(self) -> str:
        return "" if self.prompt_name is None else self.prompts[self.prompt_name]

    @cached_property
    def prompt_length(self) -> int:
        """In tokens, with the special ones before it. Some poolings leave those out."""
        if not self.prompt:
            return 0
        ids = self.tokenizer.whole([(self.prompt,)])[0].tokens.ids
        return len(ids) - (bool(ids) and ids[-1] in self.tokenizer.special_ids)

    @cached_property
    def uncorrected(self) -> "Encoder":
        return replace(self, tokenizer=self.tokenizer.uncorrected())

    def prompted(self, texts: Sequence[Text]) -> Sequence[Text]:
        prompt = self.prompt
        return [(prompt + text[0], *text[1:]) for text in texts] if prompt else texts

    def tokens(self, texts: Sequence[Text]) -> list[Tokens]:
        """Each text's tokens, up to the length limit."""
        return [encoded.windows[0] for encoded in self.cut(texts)]

    def cut(
        self,
        texts: Sequence[Text],
        inputs: Callable[[Text], Sequence[Text]] = lambda text: [text],
        *,
        only_first: bool = False,
    ) -> list[Encoded]:
        """Up to the length limit. `inputs` gives the sequences that are read for one text."""
        groups = [*map(inputs, texts)]
        sequences = self.prompted([*chain.from_iterable(groups)])
        cuts = self.tokenizer.cut(sequences, self.max_length, self.side, only_first=only_first)
        if len(sequences) == len(texts):  # as for most heads, and then grouping is wasted
            return [*map(Encoded, texts, zip(cuts[0]), cuts[1])]
        tokens, truncated = iter(cuts[0]), iter(cuts[1])
        return [
            Encoded(text, tuple(islice(tokens, size)), any([*islice(truncated, size)]))
            for text, size in zip(texts, map(len, groups), strict=True)
        ]

    def windows(self, texts: Sequence[Text], size: int) -> list[Encoded]:
        """All of each text, however long. The parts of a pair that is too long are read as one."""
        size, found = min(size, self.max_length), []
        for text, pieces in zip(texts, self.tokenizer.whole(self.prompted(texts)), strict=True):
            if len(pieces.tokens.ids) <= size:
                found.append(Encoded(text, (pieces.tokens,)))
            elif len(text) > 1:
                found.append(self.windows([(" ".join(text),)], size)[0]._replace(text=text))
            else:
                found.append(Encoded(text, _Windows(pieces, size).tokens()))
        return found

    def laid_out(self, texts: Sequence[Text]) -> list[Encoded]:
        """All of each text, however long, with the window in which each token has most context."""
        found = []
        for text, pieces in zip(texts, self.tokenizer.whole(texts), strict=True):
            if (count := len(pieces.tokens.ids)) <= self.max_length:
                layout = Layout(pieces, numpy.zeros(count, numpy.int64), numpy.arange(count))
                found.append(Encoded(text, (pieces.tokens,), layout=layout))
            else:
                windows = _Windows(pieces, self.max_length)
                layout = Layout(pieces, *windows.homes(self.side if self.certified else None))
                found.append(Encoded(text, windows.tokens(), layout=layout))
        return found

    def from_ids(self, ids: Sequence[int]) -> Encoded:
        """They are used as they are. Only behind a prompt are they turned back into text."""
        if self.prompt:
            return self.cut([(self.tokenizer.decode(ids),)])[0]
        kept = tuple(ids[-self.max_length :] if self.side == "left" else ids[: self.max_length])
        tokens = Tokens(kept, (0,) * len(kept) if self.tokenizer.typed else None)
        return Encoded(("",), (tokens,), len(ids) > self.max_length)
