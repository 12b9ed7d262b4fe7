"""A `Tokenizer` that reads texts as a tokenizer of transformers does."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from imkern.on_transformers.spelling import load_tokenizer, spelling_of, without_spelling
from imkern.runtime.folders.folder import Folder
from imkern.runtime.text.edits import Text
from imkern.runtime.text.fast_tokenizer import FastTokenizer, twin_of
from imkern.runtime.text.tokenizer import Pieces, Tokenizer, Tokens


@dataclass(frozen=True, eq=False, kw_only=True)
class _PythonTokenizer(Tokenizer):
    """One that transformers has only in Python. It splits all of a text before it cuts."""

    stock: Any

    def added(self, pair: bool) -> int:
        return int(self.stock.num_special_tokens_to_add(pair))

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        return str(self.stock.decode([*ids], skip_special_tokens=skip_special))

    def vocabulary(self) -> dict[str, int]:
        return dict(self.stock.get_vocab())

    def _pieces(self, text: Text, side: str, **options: object) -> Pieces:
        stock = copy.copy(self.stock)
        stock.truncation_side = side
        row = stock(*text, return_special_tokens_mask=True, verbose=False, **options)
        types = tuple(row["token_type_ids"]) if self.typed else None
        return Pieces(Tokens(tuple(row["input_ids"]), types), row["special_tokens_mask"])

    def _cut(
        self, read: Sequence[Text], length: int, side: str, only_first: bool
    ) -> list[tuple[Tokens, bool]]:
        strategy = "only_first" if only_first else "longest_first"
        rows = []
        for text in read:
            tokens = self._pieces(text, side).tokens
            if truncated := len(tokens.ids) > length:
                tokens = self._pieces(text, side, truncation=strategy, max_length=length).tokens
            rows.append((tokens, truncated))
        return rows

    def _whole(self, given: Sequence[Text], read: Sequence[Text], special: bool) -> list[Pieces]:
        return [self._pieces(text, self.side, add_special_tokens=special) for text in read]


def tokenizer_of(live: Any) -> Tokenizer:
    """It is quick to make, and what is done with `live` afterwards does not change it."""
    make: Callable[..., Tokenizer]
    if live.is_fast:
        make = partial(
            FastTokenizer,
            backend=twin_of(live.backend_tokenizer),
            splits_special=live.split_special_tokens,
            tidies=live.clean_up_tokenization_spaces,
        )
    else:
        make = partial(_PythonTokenizer, stock=without_spelling(live))
    return make(
        side=live.truncation_side,
        max_length=int(live.model_max_length),
        typed="token_type_ids" in live.model_input_names,
        unknown_id=live.unk_token_id,
        special_ids=frozenset(live.all_special_ids),
        spelling=spelling_of(live),
    )


def read_with_transformers(folder: Folder, lower_case: bool) -> Tokenizer:
    """For a folder that `read_tokenizer` cannot build by itself."""
    live = load_tokenizer(folder)
    if lower_case and not live.is_fast:
        getattr(live, "basic_tokenizer", live).do_lower_case = True
    own = tokenizer_of(live)
    return own.lower_cased() if lower_case and isinstance(own, FastTokenizer) else own
