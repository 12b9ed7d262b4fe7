"""The ids of the words that a tokenizer has met, which are quicker to look up than to split."""

import re
from collections.abc import Sequence

import tokenizers
from tokenizers import normalizers, pre_tokenizers

Ids = list[int]
_MOST_WORDS = 2**16  # about 12 MB of English, and at most 60 MB
_MOST_CHARACTERS = 2**16  # in a call that looks words up
_LONGEST_WORD, _MOST_IDS = 32, 16  # in characters and tokens. A longer word seldom comes again.
# A word has the white space before it, and ends only where a space follows a visible character.
_WORD = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s+")
_PLAIN = normalizers.NFC, type(None)  # they neither make nor drop white space


def reads_words_apart(backend: tokenizers.Tokenizer) -> bool:
    """Whether a text's ids are sure to be those of its words. So it is for BERT and RoBERTa."""
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    is_plain = isinstance(normalizer, _PLAIN)
    if isinstance(splitter, pre_tokenizers.BertPreTokenizer):
        splits = is_plain or isinstance(normalizer, normalizers.BertNormalizer)
    else:
        splits = is_plain and isinstance(splitter, pre_tokenizers.ByteLevel) and splitter.use_regex

    def stays_in_a_word(token: tokenizers.AddedToken) -> bool:
        if token.content.strip(" "):
            normalized = normalizer.normalize_str(token.content) if normalizer else ""
            return " " not in token.content + normalized
        return is_plain and not token.single_word  # a run of spaces, as ModernBERT has them

    added = backend.get_added_tokens_decoder().values()
    return (
        splits
        and not getattr(backend.model, "dropout", None)
        and all(stays_in_a_word(token) and not token.rstrip for token in added)
    )


class _Words(dict[str, Sequence[int]]):
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def __missing__(self, word: str) -> Sequence[int]:
        # Not as a batch, for which the library lets other threads run and must then wait for them.
        ids: tuple[int, ...] = tuple(self._backend.encode(word, add_special_tokens=False).ids)
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD and len(ids) <= _MOST_IDS:
            self[word] = ids
        return ids


class WordCache:
    """It holds no lock, and any thread may call it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._words = backend, _Words(backend)
        self._is_exact = reads_words_apart(backend)

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        """Without special tokens."""
        if not (self._is_exact and _are_few_short_words(texts)):
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        found, words = [], self._words
        for text in texts:
            found.append(ids := Ids())
            for word in _WORD.findall(text):
                ids += words[word]
        return found


def _are_few_short_words(texts: Sequence[str]) -> bool:
    """The library is better at more, which it spreads over the cores, and at unspaced scripts."""
    if sum(map(len, texts)) > _MOST_CHARACTERS:
        return False
    joined = " ".join(texts)
    return len(joined) <= _LONGEST_WORD // 2 * (joined.count(" ") + 1)
