"""A tagger's entities, from the tags of its words."""

from collections.abc import Sequence
from math import fsum
from typing import Any

from imkern.runtime.text.pieces import Word

# The prefixes of BIO, IOB1, IO, BIOES, BILOU and BMES: those that go on, and those that end.
_PREFIXES, _GOING_ON, _ENDING = "BIMELSU", "IMEL", "ELSU"


def spans_of(tags: Sequence[str | None]) -> list[tuple[int, int, str]]:
    """Each entity's first index, last index and type. A tag with no prefix counts as "I-".

    No tagged word is dropped: a tag that should go on, but has nothing to go on from, starts anew.
    """
    spans, open_kind = list[tuple[int, int, str]](), None
    for index, tag in enumerate(tag or "O" for tag in tags):
        has_prefix = len(tag) > 2 and tag[0].upper() in _PREFIXES and tag[1] in "-_"
        prefix, kind = (tag[0].upper(), tag[2:]) if has_prefix else ("I", tag)
        if kind != "O":
            goes_on = kind == open_kind and prefix in _GOING_ON
            spans.append((spans.pop()[0] if goes_on else index, index, kind))
        open_kind = None if prefix in _ENDING else kind
    return spans


def entities_of(
    text: str, words: Sequence[Word], tags: Sequence[str | None], scores: Sequence[float]
) -> list[dict[str, Any]]:
    """With the fields of transformers' pipeline. A score is the mean of its words' scores."""
    entities = []
    for first, last, kind in spans_of(tags):
        own = words[first : last + 1]  # which run backwards in a right-to-left override
        start, end = min(word.start for word in own), max(word.end for word in own)
        score = fsum(scores[first : last + 1]) / (last + 1 - first)
        word = text[start:end]
        entities.append(
            {"entity_group": kind, "score": score, "word": word, "start": start, "end": end}
        )
    return entities
