"""The ids of the words that a tokenizer has met, which are many times quicker to look up."""

import re
from collections.abc import Sequence

import tokenizers
from tokenizers import normalizers, pre_tokenizers

Ids = list[int]
_MOST_WORDS = 2**16  # about 12 MB
_LONGEST_WORD = 32  # characters. A longer one is unlikely to come again.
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


class WordCache:
    """For a back end that reads words apart. It holds no lock, and any thread may call it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._known = backend, dict[str, tuple[int, ...]]()

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        """Without special tokens."""
        if len(self._known) > _MOST_WORDS:
            self._known = {}  # a new one, since another thread may be reading the old
        known, split = self._known, [*map(_WORD.findall, texts)]
        unknown = {word for words in split for word in words if word not in known}
        met = self._encoded([*unknown]) if unknown else {}
        found = []
        for words in split:
            ids = Ids()
            for word in words:
                ids += known.get(word) or met.get(word, ())
            found.append(ids)
        if met:
            known.update({word: ids for word, ids in met.items() if len(word) <= _LONGEST_WORD})
        return found

    def _encoded(self, words: list[str]) -> dict[str, tuple[int, ...]]:
        encodings = self._backend.encode_batch_fast(words, add_special_tokens=False)
        return {word: tuple(encoding.ids) for word, encoding in zip(words, encodings, strict=True)}
