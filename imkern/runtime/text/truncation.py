"""The tokens that truncation keeps, found from as little of a long text as gives them.

The tokenizers library would split all of it, and then build every combination of a pair's
overflows, which takes more memory than a machine has.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import islice

import tokenizers

from imkern.runtime.text.edits import Text
from imkern.runtime.text.pieces import UNSPACED

Ids = list[int]
_CHARACTERS = 6  # for each wanted token, at the first try
_GROWTH = 4
# A run such as "....." is split from its start, so a text's end is read from outside any run.
# Only a run of an added token that has a space and overlaps itself, as "ha ha", could still shift.
_BETWEEN_RUNS = rf"[\s{UNSPACED}]"


class Truncation:
    """`backend` must neither truncate nor pad."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        added = backend.get_added_tokens_decoder().values()
        self._backend = backend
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
        distinct = [*dict.fromkeys(part for text in texts for part in text)]  # pairs share parts
        found = dict(zip(distinct, self._outer(distinct, most, left), strict=True))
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
        counted = room + 1
        while room % 2 and min(lengths) == counted:  # the odd token goes to the longer part
            counted *= _GROWTH
            lengths = [*map(len, self._outer(text, counted, left))]
        shorter = min(*lengths, room // 2)
        return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]

    def _outer(self, parts: Sequence[str], count: int, left: bool) -> list[Ids]:
        """The first `count` ids of each part, or the last if it is cut on the left."""
        size, found = _CHARACTERS * (count + self._margin), dict[int, Ids]()
        long: Sequence[int] = range(len(parts))
        while long := [i for i in long if i not in found and len(parts[i]) > 2 * size]:
            excerpts = [_excerpt(parts[i], size, left) for i in long]
            encodings = self._backend.encode_batch(excerpts, add_special_tokens=False)
            for i, excerpt, encoding in zip(long, excerpts, encodings, strict=True):
                if self._settles(excerpt, encoding, count, left):
                    found[i] = _end(encoding.ids, count, left)
            size *= _GROWTH
        rest = [part for i, part in enumerate(parts) if i not in found]
        encoded = self._backend.encode_batch_fast(rest, add_special_tokens=False)
        whole = (_end(encoding.ids, count, left) for encoding in encoded)
        return [found[i] if i in found else next(whole) for i in range(len(parts))]

    def _settles(self, excerpt: str, encoding: tokenizers.Encoding, count: int, left: bool) -> bool:
        """Whether the rest of the text cannot change the excerpt's outer `count` tokens.

        Pieces merge only within a word of the pre-tokenizer. So those tokens' words must end before
        the margin, which counts no white space, since an added token may swallow any amount.
        """
        order = range(len(encoding))[:: -1 if left else 1]
        spans = encoding.offsets
        visible = (i for i in reversed(order[count:]) if excerpt[slice(*spans[i])].strip())
        edge = next(islice(visible, self._margin, None), None)
        word_of = encoding.token_to_word
        return edge is not None and word_of(edge) != word_of(order[count - 1])


def _end(ids: Ids, count: int, left: bool) -> Ids:
    return ids[max(len(ids) - count, 0) :] if left else ids[:count]


def _excerpt(text: str, size: int, left: bool) -> str:
    if not left:
        return text[:size]
    gap = re.compile(_BETWEEN_RUNS).search(text, len(text) - size)
    return text[gap.start() :] if gap else ""
