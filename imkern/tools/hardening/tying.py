"""Moving each token's embedding towards those of the words that it may stand for.

With n a token's count and e its embedding less the mean word's, e_t becomes n_t e_t + Σ n_w p e_w,
at its former length. p is the chance that word w was replaced by a synonym or a typo that holds
token t. So a common token hardly moves, and a rare one takes on the meaning of common words.

The counts are those of English at large. The moves could be solved for them, so counts of the
user's rows would be published with the model.
"""

import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.text import english
from imkern.runtime.text.candidates import SynonymsOf
from imkern.runtime.text.edits import WORD, distinct_typos
from imkern.runtime.text.lexicon import usual_count

_REPLACED = 0.15  # the chance that a word is replaced by a synonym, and also by a typo
_MISTYPED = 3  # the typos of a word with a lower count are too rare to move anything
_WORDS, _COMMONEST = 100_000, 30_000  # counts are for a text of so many words, and of these alone
_SIGN = 200  # the count of each digit and mark of punctuation, which the list of words lacks


def word_table(classifier: LiveClassifier) -> Tensor:
    table: Tensor = classifier.model.get_input_embeddings().weight
    return table


def whole_words(classifier: LiveClassifier) -> dict[str, int]:
    """The words that an attack may change and that are one token, with it."""
    known = classifier.encoder.tokenizer.whole_words()
    return {word: token for word, token in known.items() if WORD.fullmatch(word)}


def word_counts() -> dict[str, float]:
    """How often an English text has each of its commonest words. The commonest come first."""
    commonest = Counter(english.chances()).most_common(_COMMONEST)
    return {word: _WORDS * chance for word, chance in commonest}


def token_counts(classifier: LiveClassifier) -> Tensor:
    """Each token's count in an English text, plus a little for its rank in the vocabulary."""
    words = word_counts() | dict.fromkeys(string.digits + string.punctuation, _SIGN)
    tokenizer, size = classifier.encoder.tokenizer.uncorrected(), len(word_table(classifier))
    split = tokenizer.whole([(f" {word}",) for word in words], special=False)
    counts = usual_count(torch.arange(size)).tolist()
    for pieces, count in zip(split, words.values(), strict=True):
        for token in pieces.tokens.ids:
            counts[token] += count
    return torch.tensor(counts)


def _swaps(
    words: Mapping[str, int], counts: Sequence[float], synonyms: SynonymsOf, with_typos: bool
) -> Iterator[tuple[int, str, float]]:
    """A word's token, what may replace it, and the chance of that."""
    for word, token in words.items():
        likely = with_typos and counts[token] >= _MISTYPED
        mistyped = sorted(distinct_typos(word)) if likely else []
        for others in synonyms(word), mistyped:
            yield from ((token, f" {other}", _REPLACED / len(others)) for other in others)


@torch.no_grad()
def tie_embeddings(
    classifier: LiveClassifier, synonyms: SynonymsOf, with_typos: bool = True
) -> None:
    """Changes the classifier's word embeddings in place."""
    tokenizer, table = classifier.encoder.tokenizer, word_table(classifier)
    words, counts = whole_words(classifier), token_counts(classifier)
    swaps = list(_swaps(words, counts.tolist(), synonyms, with_typos))
    split = tokenizer.whole([(other,) for _, other, _ in swaps], special=False)
    links = [
        (piece, token, chance / len(other.tokens.ids))
        for (token, _, chance), other in zip(swaps, split, strict=True)
        for piece in other.tokens.ids
        if piece not in tokenizer.special_ids
    ]
    if not links:
        return
    pieces, tokens, chances = map(torch.tensor, zip(*links, strict=True))
    before = table.to("cpu", torch.float32)
    mean = before[[*words.values()]].mean(0)
    centred = before - mean
    weighted, places = counts[:, None] * centred, torch.stack([pieces, tokens])
    p = torch.sparse_coo_tensor(places, chances, [len(table)] * 2, check_invariants=True)
    after = mean + normalize(weighted + p @ weighted) * centred.norm(dim=1, keepdim=True)
    moved = pieces.unique()
    table[moved] = after[moved].to(table)
