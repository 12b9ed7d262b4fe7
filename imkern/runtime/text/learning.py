"""Making a decoder from a list of English words, a tokenizer's vocabulary and the user's texts."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import regex

from imkern.runtime.text import english
from imkern.runtime.text.decoder import Decoder, Groups
from imkern.runtime.text.edits import Text

LEAST_ROWS = 3  # rows must have a word for it to be included, since a decoder gets published
MOST_CHANGED = 0.003  # of the words of the user's honest texts
_CAUTIONS = range(20, 121, 5)
_JUDGED = 3000  # texts, which choose the caution
_TRUSTED = 20_000  # words of the user's texts weigh half as much as the English list
_RARE, _LETTER = 1e-7, 3e-5  # the chances of a word that only the vocabulary has, and of a letter
_ADDRESS = regex.compile(r"://|[@#_\\]|\w\.\w\w|/[^/]*/")  # also paths, tags, identifiers
_WORD = regex.compile(
    r"(?<![\p{L}\p{N}\p{M}])(?=\d?\p{Latin})[\p{Latin}0-9]{1,30}(?![\p{L}\p{N}\p{M}])"
)


def _words_in(part: str) -> tuple[str, ...]:
    """A word may have a digit, as "b4" does, but no longer number."""
    chunks = (chunk for chunk in part.lower().split() if not _ADDRESS.search(chunk))
    words = (word for chunk in chunks for word in _WORD.findall(chunk))
    return tuple(word for word in words if sum(map(str.isdigit, word)) < 2)


def shared_counts(texts: Iterable[Text]) -> Counter[str]:
    """Counts the words that `LEAST_ROWS` rows have. A part that rows share counts as one row."""
    uses, rows, seen = Counter[str](), Counter[str](), set[tuple[str, ...]]()
    for text in texts:
        parts = [*map(_words_in, text)]
        uses.update(word for part in parts for word in part)
        rows.update({word for part in parts if part not in seen for word in part})
        seen.update(parts)
    return Counter({word: count for word, count in uses.items() if rows[word] >= LEAST_ROWS})


def _grouped(nats: Mapping[str, float]) -> Groups:
    groups = defaultdict(list)
    for words, value in sorted(nats.items()):
        groups[2 * round(5 * value)].append(words)
    return {str(number): " ".join(groups[number]) for number in sorted(groups)}


def learn(
    texts: Sequence[Text],
    vocabulary: Iterable[str],
    keep: Iterable[str] = (),
    honest: Sequence[Text] | None = None,
    held_out: Sequence[Text] = (),
) -> Decoder:
    """A word of only one or two texts leaves no trace in the decoder.

    It is as cautious as it must be to leave the `honest` texts alone, which by default are all.
    That goes for the honest `held_out` texts too, whose words it does not learn.
    A word that only the other texts have is not learnt if it is a disguise.
    """
    known = {word.lower(): _RARE for word in vocabulary if _WORD.fullmatch(word)}
    known |= dict.fromkeys("abcdefghijklmnopqrstuvwxyz", _LETTER) | english.chances()
    pairs, counts = _grouped(english.pair_bonuses()), shared_counts(texts)
    if honest is not None:
        general = Decoder(_grouped({word: -math.log(p) for word, p in known.items()}), {})
        suspect = counts.keys() - shared_counts(honest).keys()
        counts -= Counter({w: counts[w] for w in suspect if general.correct(w) != w})
    weight = 1 / (2 * counts.total() + _TRUSTED)
    rest = 1 - weight * counts.total()
    costs = {w: -math.log(rest * known.get(w, 0) + weight * counts[w]) for w in {*known, *counts}}
    decoder = Decoder(_grouped(costs), pairs, tuple(sorted({*keep})))
    judged = [rows[:_JUDGED] for rows in (held_out, texts if honest is None else honest)]

    def is_enough(caution: int) -> bool:
        shares = map(decoder.with_caution(caution).changed_share, judged)
        return all(share <= MOST_CHANGED for share in shares)

    return decoder.with_caution(_CAUTIONS[bisect_left(_CAUTIONS[:-1], True, key=is_enough)])
