"""Running any transformers classifier on rows of text."""

import copy
import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imkern.data.labels import Classes
from imkern.data.other_heads import words
from imkern.data.rows import Text
from imkern.display import quoted
from imkern.errors import ImkernError
from imkern.predict.flag import window_starts
from imkern.predict.heads import Choices, Flagged, head_of
from imkern.predict.shards import ALONE, Shard
from imkern.predict.text_model import TextModel, Tokens, request_of

Advance = Callable[[int], object]  # is told how many more are done


class Decision(NamedTuple):
    """All that a model sees of one of its choices."""

    inputs: tuple[Tokens, ...]  # one for each of the head's sides, or each of a filter's windows
    spot: int = 0  # a label's number, or the position of a word's first token

    @property
    def longest(self) -> Tokens:
        return max(self.inputs, key=lambda one: len(one.ids))


def spots_of(decisions: Iterable[Decision]) -> Tensor:
    return torch.tensor([decision.spot for decision in decisions], dtype=torch.int64)


def word_decisions(text: Text, tokens: Tokens, encoding: Any) -> list[Decision | None]:
    """A tagger's: one for each of the text's words, at its first token if it has one.

    Words that spelling correction has joined share a token.
    """
    starts = list(accumulate((len(word) + 1 for word in words(text)), initial=0))
    first: dict[int, Decision] = {}
    for position, (start, end) in enumerate(encoding.offsets):
        if text[0][start:end].strip():
            start += len(text[0][start:end]) - len(text[0][start:end].lstrip())
            for place in range(bisect(starts, start) - 1, bisect(starts, end - 1)):
                first.setdefault(place, Decision((tokens,), position))
    return [first.get(place) for place in range(len(starts) - 1)]


def windows_of(ids: Sequence[int], types: Any, special: list[int], size: int) -> tuple[Tokens, ...]:
    """Each has the special tokens that stand before and after the whole text."""
    first, end = special.index(0), len(ids) - special[::-1].index(0)
    inner = size - first - (len(ids) - end)

    def cut(values: Any, start: int) -> Any:
        return values and (
            *values[:first],
            *values[first + start : first + start + inner],
            *values[end:],
        )

    return tuple(Tokens(cut(ids, at), cut(types, at)) for at in window_starts(end - first, inner))


class Classifier(TextModel):
    """A text model with a head, which turns the model's outputs into decisions."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_length: int | None = None,
        label_map: Mapping[Any, Any] | None = None,
        shard: Shard = ALONE,
    ) -> None:
        self.head = head_of(model, label_map)
        super().__init__(model, tokenizer, max_length)
        self.shard = shard

    @property
    def classes(self) -> Classes:
        return self.head.classes

    def alone(self) -> "Classifier":
        """Returns a copy for passes that no other process takes part in."""
        other = copy.copy(self)
        other.shard = ALONE
        return other

    def decisions(self, texts: Sequence[Text]) -> tuple[list[list[Decision | None]], list[bool]]:
        """Each text's decisions, and whether it was truncated. A word with no token gets None."""
        if self.head.per_token:
            pairs = self.encodings(texts)
            found = [word_decisions(text, *pair) for text, pair in zip(texts, pairs, strict=True)]
            return found, [bool(encoding.overflowing) for _, encoding in pairs]
        if self.window:
            return [[Decision(one)] for one in self.windows(texts)], [False] * len(texts)
        sides = self.head.sides
        tokens, cut = self.encode([one for text in texts for one in self.head.inputs(text)])
        spans = [slice(i * sides, (i + 1) * sides) for i in range(len(texts))]
        return [
            [Decision(tuple(tokens[span]), place) for place in range(self.head.places(text))]
            for text, span in zip(texts, spans, strict=True)
        ], [any(cut[span]) for span in spans]

    @property
    def window(self) -> int | None:
        """In tokens, if a long text is read in windows."""
        window = self.head.flag.window if isinstance(self.head, Flagged) else None
        return window and min(window, self.max_length)

    def windows(self, texts: Sequence[Text]) -> list[tuple[Tokens, ...]]:
        """All of each text, however long. The parts of a pair that is too long are read as one."""
        size = self.window or self.max_length
        if not texts:
            return []
        encoded, found = self._tokenize(texts, return_special_tokens_mask=True), list[Any]()
        every = encoded["input_ids"], encoded.get("token_type_ids") or [None] * len(texts)
        for text, ids, types, special in zip(
            texts, *every, encoded["special_tokens_mask"], strict=True
        ):
            if len(ids) <= size:
                found.append((Tokens(tuple(ids), types and tuple(types)),))
            elif len(text) > 1:
                found += self.windows([(" ".join(text),)])
            else:
                found.append(windows_of(ids, types, special, size))
        return found

    def deciding(self, texts: Sequence[Text]) -> tuple[list[Tokens], Tensor]:
        """For a model that reads whole texts: the tokens that decide on each, and their logits."""
        if not self.window:
            return (tokens := self.encode(texts)[0]), self.logits(tokens)
        head: Any = self.head
        windows = self.windows(texts)
        each = self.logits([one for text in windows for one in text]).split([*map(len, windows)])
        best = [int(head.scores(logits).argmax()) for logits in each]
        logits = torch.stack([own[n] for own, n in zip(each, best, strict=True)])
        return [own[n] for own, n in zip(windows, best, strict=True)], logits

    def text_logits(self, texts: Sequence[Text], advance: Advance = lambda done: None) -> Tensor:
        """[texts, outputs] of a model that reads whole texts, before any threshold."""
        if not self.window:
            return self.logits(self.encode(texts)[0], advance)
        return self._finite_outputs([*map(Decision, self.windows(texts))], advance)[:, 0]

    def encodings(self, texts: Sequence[Text], whole: bool = False) -> list[tuple[Tokens, Any]]:
        """For a tagger: each text's tokens, and the tokenizer's record of where they stand."""
        if not self.tokenizer.is_fast:
            raise ImkernError("A tagger needs a fast tokenizer, which knows each token's word.")
        if not texts:
            return []
        # As running text: split beforehand, a byte-level tokenizer would lose the spaces.
        cutting = {} if whole else {"truncation": True, "max_length": self.max_length}
        encoded = self._tokenize(texts, **cutting)
        typed = "token_type_ids" in encoded
        return [
            (Tokens(tuple(one.ids), tuple(one.type_ids) if typed else None), one)
            for one in encoded.encodings
        ]

    @contextmanager
    def padding_of(self, tokens: Sequence[Tokens]) -> Iterator[None]:
        """Within the block, the model knows the padding that `collate` gives these rows."""
        config = self.model.config
        named, config.pad_token_id = getattr(config, "pad_token_id", None), self._filler(tokens)
        try:
            yield
        finally:
            config.pad_token_id = named

    def forward(self, tokens: Sequence[Tokens]) -> Tensor:
        """The logits of one batch. From an engine, a tagger's are packed: [tokens, tags]."""
        if self.engine:
            return torch.as_tensor(self.engine(request_of(tokens))[0])
        with self.exclusive, self.padding_of(tokens):
            logits: Tensor = self.model(**self.collate(tokens), return_dict=True).logits
        return logits

    def pick(
        self, values: Tensor, tokens: Sequence[Tokens], rows: Sequence[int], spots: Sequence[int]
    ) -> Tensor:
        """These rows of a batch's values, and for a tagger the token at each one's spot."""
        if not self.head.per_token:
            return values[list(rows)]
        if values.dim() == 2:
            firsts = list(accumulate((len(one.ids) for one in tokens), initial=0))
            return values[[firsts[row] + i for row, i in zip(rows, spots, strict=True)]]
        starts = [-len(tokens[row].ids) if self._pads_left else 0 for row in rows]
        return values[list(rows), [start + i for start, i in zip(starts, spots, strict=True)]]

    @torch.no_grad()
    def read(
        self,
        decisions: Sequence[Decision],
        run: Callable[[Sequence[Tokens]], Tensor],
        like: Tensor,
        advance: Advance = lambda done: None,
    ) -> Tensor:
        """[decisions, sides, width]: what `run` gives for batches, which hold each sequence once.

        The result has the width and dtype of `like`, and is on the CPU.
        """
        sides, slots = len(decisions[0].inputs) if decisions else self.head.sides, defaultdict(list)
        for slot, tokens in enumerate(one for decision in decisions for one in decision.inputs):
            slots[tokens].append(slot)
        found = torch.zeros(len(decisions) * sides, like.shape[-1], dtype=like.dtype)
        distinct = list(slots)
        for chosen in self.shard.of(self.batches(distinct)):
            batch = [distinct[i] for i in chosen]
            rows, into = zip(
                *((n, s) for n, one in enumerate(batch) for s in slots[one]), strict=True
            )
            spots = [decisions[slot // sides].spot for slot in into]
            found[list(into)] = self.pick(run(batch), batch, rows, spots).to(found)
            advance(self.shard.count * sum(slot % sides == 0 for slot in into))
        return torch.unflatten(self.shard.merged(found), 0, (-1, sides))

    def outputs(
        self,
        decisions: Sequence[Decision],
        advance: Advance = lambda done: None,
        run: Callable[[Sequence[Tokens]], Tensor] | None = None,
    ) -> Tensor:
        """The model's, as fp64, for a caller that deals with NaN and infinity itself."""
        like = torch.empty(len(self.classes.names), dtype=torch.float64)
        counts, head = [len(one.inputs) for one in decisions], self.head
        if not isinstance(head, Flagged) or max(counts, default=1) == 1:
            return self.read(decisions, run or self.forward, like, advance)
        each = [Decision((tokens,)) for one in decisions for tokens in one.inputs]
        found = self.read(each, run or self.forward, like)[:, 0]
        advance(len(decisions))
        return torch.stack([head.highest(own) for own in found.split(counts)])[:, None]

    def _finite_outputs(self, decisions: Sequence[Decision], advance: Advance) -> Tensor:
        outputs = self.outputs(decisions, advance)
        if not (finite := outputs.isfinite().flatten(1).all(1)).all():
            ids = list(decisions[int(finite.byte().argmin())].longest.ids)
            said = quoted([self.tokenizer.decode(ids, skip_special_tokens=True)])
            raise ImkernError(
                f"The logits of {self.model.name_or_path or 'the model'} are not finite on "
                f"{said}. Its weights are damaged, or it overflows in this precision."
            )
        return outputs

    def logits(self, tokens: Sequence[Tokens], advance: Advance = lambda done: None) -> Tensor:
        """[rows, outputs] of a model that reads whole texts, as fp64 on the CPU."""
        return self._finite_outputs([Decision((one,)) for one in tokens], advance)[:, 0]

    def decide(self, decisions: Sequence[Decision], advance: Advance = lambda done: None) -> Tensor:
        """[decisions, classes]: their logits, as fp64 on the CPU."""
        return self.head.logits(self._finite_outputs(decisions, advance), spots_of(decisions))

    def decide_each(
        self, places: Sequence[Sequence[Decision | None]], advance: Advance = lambda done: None
    ) -> Tensor:
        """`decide`, for all places of some texts in a row. One that is None gets NaN."""
        flat = [decision for text in places for decision in text]
        logits = torch.full((len(flat), len(self.head.names)), torch.nan, dtype=torch.float64)
        seen = torch.tensor([decision is not None for decision in flat], dtype=torch.bool)
        logits[seen] = self.decide([decision for decision in flat if decision], advance)
        return logits


def by_text(values: Tensor, places: Sequence[Sized]) -> list[tuple[Any, ...]]:
    """A value for each place, as a tuple for each text. NaN becomes None."""
    flat = (None if math.isnan(value) else value for value in values.tolist())
    return [tuple(islice(flat, len(text))) for text in places]


def choices(logits: Tensor, places: Sequence[Sized]) -> list[Choices]:
    """Each text's predictions, from `decide_each`."""
    sure, best = logits.max(1)
    found = by_text(best.double().where(~sure.isnan(), torch.nan), places)
    return [tuple(None if one is None else int(one) for one in text) for text in found]


def rival_gaps(logits: Tensor, labels: Tensor) -> Tensor:
    """[rows, classes]: the label's logit minus each rival's, and infinity for the label itself."""
    return (logits.gather(1, labels[:, None]) - logits).scatter(1, labels[:, None], torch.inf)


def gaps(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's gap to its strongest rival."""
    return rival_gaps(logits, labels).amin(1)
