"""Making a decoder. It is published with its model, so its words come from no private text."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from string import ascii_lowercase

import regex

from imkern.runtime.text import english
from imkern.runtime.text.decoder import Decoder, Groups
from imkern.runtime.text.edits import Text

MOST_CHANGED = 0.003  # of the words of the user's honest texts
_CAUTIONS = range(20, 121, 5)
_JUDGED = 3000  # texts, which choose the caution
_LEAST_ROWS = 3  # that must have a word for it to be worth keeping
# The chances of a word that only the vocabulary has, of a kept word, and of a letter.
_RARE, _KEPT, _LETTER = 1e-7, 1e-5, 3e-5
_ADDRESS = regex.compile(r"://|[@#_\\]|\w\.\w\w|/[^/]*/")  # also paths, tags, identifiers
_WORD = regex.compile(
    r"(?<![\p{L}\p{N}\p{M}])(?=\d?\p{Latin})[\p{Latin}0-9]{1,30}(?![\p{L}\p{N}\p{M}])"
)


def _words_in(part: str) -> tuple[str, ...]:
    """A word may have a digit, as "b4" does, but no longer number."""
    chunks = (chunk for chunk in part.lower().split() if not _ADDRESS.search(chunk))
    words = (word for chunk in chunks for word in _WORD.findall(chunk))
    return tuple(word for word in words if sum(map(str.isdigit, word)) < 2)


def unknown_words(decoder: Decoder, texts: Iterable[Text]) -> Counter[str]:
    """The words that several rows have and the decoder lacks, each with its number of rows."""
    known = {word for words in decoder.words.values() for word in words.split()}
    rows, seen = Counter[str](), set[tuple[str, ...]]()
    for text in texts:
        parts = {*map(_words_in, text)} - seen  # a part that rows share counts once
        rows.update({word for part in parts for word in part} - known)
        seen |= parts
    return Counter({word: rows[word] for word in sorted(rows) if rows[word] >= _LEAST_ROWS})


def _grouped(nats: Mapping[str, float]) -> Groups:
    groups = defaultdict(list)
    for words, value in sorted(nats.items()):
        groups[2 * round(5 * value)].append(words)
    return {str(number): " ".join(groups[number]) for number in sorted(groups)}


def learn(honest: Sequence[Text], vocabulary: Iterable[str], keep: Iterable[str] = ()) -> Decoder:
    """It knows English, the tokenizer's `vocabulary` and the words to `keep`.

    The `honest` texts decide only its caution, which is as high as it must be to leave them alone.
    """
    kept = tuple(sorted({*keep}))
    known = {word.lower(): _RARE for word in vocabulary if _WORD.fullmatch(word)}
    known |= dict.fromkeys(ascii_lowercase, _LETTER) | english.chances()
    for word in map(str.lower, filter(_WORD.fullmatch, kept)):
        known[word] = max(known.get(word, 0), _KEPT)
    costs = {word: -math.log(chance) for word, chance in known.items()}
    decoder = Decoder(_grouped(costs), _grouped(english.pair_bonuses()), kept)

    def is_enough(caution: int) -> bool:
        return decoder.with_caution(caution).changed_share(honest[:_JUDGED]) <= MOST_CHANGED

    return decoder.with_caution(_CAUTIONS[bisect_left(_CAUTIONS[:-1], True, key=is_enough)])
