"""The tokens that truncation keeps, found from as little of a long text as gives them.

The tokenizers library would split all of it, and then build every combination of a pair's
overflows, which takes more memory than a machine has.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice

import tokenizers

from imkern.runtime.text.edits import Text
from imkern.runtime.text.pieces import UNSPACED
from imkern.runtime.text.word_cache import Ids, WordCache

_CHARACTERS = 6  # for each wanted token, at the first try
_GROWTH = 4
# Of a longer run with no space, only a part is split, since a token takes the library hundreds of
# bytes. In a run that repeats itself, the tokens may then differ from those of the whole run.
_LONGEST_RUN = 32768
# A run such as "....." is split from its start, so a text's end is read from outside any run.
# Only a run of an added token that has a space and overlaps itself, as "ha ha", could still shift.
_BETWEEN_RUNS = rf"[\s{UNSPACED}]"


class Truncation:
    """`backend` must neither truncate nor pad."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        added = backend.get_added_tokens_decoder().values()
        self._backend = backend
        self._ids = WordCache(backend).ids
        # More tokens than an added token can become, if an excerpt ends within it.
        self._margin = 2 + max((len(token.content.encode()) for token in added), default=0)

    def kept(
        self, texts: Sequence[Text], rooms: Mapping[int, int], left: bool, only_first: bool
    ) -> list[tuple[list[Ids], bool]]:
        """The ids of each text's parts, and whether any were dropped.

        `rooms` has the most ids for a text of one part, and of two. With `only_first`, they are
        more if the second part leaves no room for the first.
        """
        most = max(rooms.values()) + 1
        distinct = [*dict.fromkeys(chain.from_iterable(texts))]  # pairs share parts
        found = self._outer(distinct, most, left)
        rows = []
        for text in texts:
            parts, room = [found[part] for part in text], rooms[len(text)]
            if truncated := sum(map(len, parts)) > room:
                lengths = [min(len(ids), room + 1) for ids in parts]
                counts = self._shares(text, lengths, room, left, only_first)
                parts = [_end(ids, count, left) for ids, count in zip(parts, counts, strict=True)]
            rows.append((parts, truncated))
        return rows

    def _shares(
        self, text: Text, lengths: list[int], room: int, left: bool, only_first: bool
    ) -> list[int]:
        """How many tokens each part keeps. `lengths` were counted up to `room + 1`."""
        if len(text) == 1:
            return [room]
        if only_first:
            return [room - lengths[1], lengths[1]] if lengths[1] < room else lengths
        if room % 2 and min(lengths) > room:  # the odd token goes to the longer part
            lengths = self._compared(text, left)
        shorter = min(*lengths, room // 2)
        return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]

    def _compared(self, pair: Text, left: bool) -> list[int]:
        """Lengths that tell which part has more tokens, or if both are huge, more characters."""
        if len(shorter := min(pair, key=len)) > _LONGEST_RUN:
            return [*map(len, pair)]
        found = self._outer(pair, len(self._ids([shorter])[0]) + 1, left)
        return [len(found[part]) for part in pair]

    def _outer(self, parts: Sequence[str], count: int, left: bool) -> dict[str, Ids]:
        """The first `count` ids of each part, or the last if it is cut on the left."""
        size, found = _CHARACTERS * (count + self._margin), dict[str, Ids]()
        while long := [part for part in parts if len(part) > 2 * size and part not in found]:
            excerpts = [_excerpt(part, size, left) for part in long]
            encodings = self._backend.encode_batch(excerpts, add_special_tokens=False)
            for part, excerpt, encoding in zip(long, excerpts, encodings, strict=True):
                if self._settles(excerpt, encoding, count, left):
                    found[part] = _end(encoding.ids, count, left)
            size *= _GROWTH
        rest = [part for part in parts if part not in found]
        for part, ids in zip(rest, self._ids(rest), strict=True):
            found[part] = _end(ids, count, left) if len(ids) > count else ids
        return found

    def _settles(self, excerpt: str, encoding: tokenizers.Encoding, count: int, left: bool) -> bool:
        """Whether the rest of the text cannot change the excerpt's outer `count` tokens.

        Pieces merge only within a word of the pre-tokenizer. So those tokens' words must end before
        the margin, which counts no white space, since an added token may swallow any amount.
        """
        order = range(len(encoding))[:: -1 if left else 1]
        spans = encoding.offsets
        visible = (i for i in reversed(order[count:]) if excerpt[slice(*spans[i])].strip())
        if (edge := next(islice(visible, self._margin, None), None)) is None:
            return False
        last, word_of = order[count - 1], encoding.token_to_word
        return word_of(edge) != word_of(last) or abs(spans[edge][0] - spans[last][0]) > _LONGEST_RUN


def _end(ids: Ids, count: int, left: bool) -> Ids:
    return ids[max(len(ids) - count, 0) :] if left else ids[:count]


def _excerpt(text: str, size: int, left: bool) -> str:
    if not left:
        return text[:size]
    start = len(text) - size
    if gap := re.compile(_BETWEEN_RUNS).search(text, start, start + _LONGEST_RUN):
        return text[gap.start() :]
    return text[start:] if size > _LONGEST_RUN else ""
