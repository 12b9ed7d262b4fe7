"""Entities as spans of characters, as annotation tools export them, turned into words' tags."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from imkern.runtime.data.other_heads import Bounds, word_bounds
from imkern.runtime.data.records import BadRowError

_OFFSET = re.compile(r"-?\d{1,12}(\.0*)?")
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")
# Characters that not every tool counts as one, and what else each may count for.
_OTHER_WIDTHS = (
    (_ASTRAL, 2),  # in UTF-16, as JavaScript and Java count
    (re.compile(r"\r(?=\n)"), 0),  # which a browser drops
    (re.compile(r"\A\s+"), 0),
)
# Thai, Chinese, Korean and their like put no space after a name, so they say nothing of a cut.
_LETTER = r"[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\U0003ffff]"
_WITHIN_WORD = re.compile(f"(?<={_LETTER})(?={_LETTER})")


class Span(NamedTuple):
    start: int
    end: int
    label: str
    quote: str | None = None  # the span's text, if the source repeats it


def _spans_of(entry: object) -> list[Span] | None:
    """Label Studio's entry may have several labels."""
    if isinstance(entry, Mapping):
        start, end = (entry.get(name, entry.get(f"{name}_offset")) for name in ("start", "end"))
        labels, quote = entry.get("labels") or [entry.get("label")], entry.get("text")
    elif isinstance(entry, list | tuple) and len(entry) == 3:
        start, end, labels, quote = entry[0], entry[1], [entry[2]], None
    else:
        return None
    named = isinstance(labels, list) and all(isinstance(label, str) for label in labels)
    if not (named and _OFFSET.fullmatch(str(start)) and _OFFSET.fullmatch(str(end))):
        return None
    quote = quote if isinstance(quote, str) else None
    return [Span(int(float(start)), int(float(end)), label, quote) for label in labels]


def spans_in(cell: object) -> list[Span] | None:
    """The cell's spans in order, or None if it is anything but a list of spans."""
    if not isinstance(cell, list) or None in (found := [*map(_spans_of, cell)]):
        return None
    distinct = {span[:3]: span for spans in found for span in spans or ()}
    return [distinct[key] for key in sorted(distinct)]


def _readings(text: str, spans: Sequence[Span]) -> Iterator[Bounds]:
    """Where the spans lie under each way of counting that holds them all, the plain one first."""
    doubts = [(pattern, width) for pattern, width in _OTHER_WIDTHS if pattern.search(text)]
    for taken in product((False, True), repeat=len(doubts)):
        widths = [1] * len(text)
        for (pattern, width), counts in zip(doubts, taken, strict=True):
            for found in pattern.finditer(text) if counts else ():
                widths[found.start() : found.end()] = [width] * len(found[0])
        place = {offset: index for index, offset in enumerate(accumulate(widths, initial=0))}
        if all(span.start in place and span.end in place for span in spans):
            yield tuple(_trimmed(text, place[span.start], place[span.end]) for span in spans)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """A mouse often takes a space along."""
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())


def _squeezed(text: str) -> str:
    """Label Studio quotes a line break as a backslash and an n."""
    return "".join(text.replace("\\n", "").split())


def _quoted(text: str, spans: Sequence[Span], readings: Sequence[Bounds], where: str) -> Bounds:
    """The reading under which each span has the text that it quotes."""

    def misfit(reading: Bounds) -> str | None:
        for span, (start, end) in zip(spans, reading, strict=True):
            if span.quote and _squeezed(span.quote) != _squeezed(text[start:end]):
                return f"{span.quote!r:.60}, but the text there is {text[start:end]!r:.60}"
        return None

    if fitting := [reading for reading in readings if not misfit(reading)]:
        return fitting[0]
    raise BadRowError(
        f"{where} has a span for {misfit(readings[0])}. Use the text as it was annotated."
    )


def _located(text: str, spans: Sequence[Span], where: str) -> Bounds:
    """Each span's characters. Where tools would count differently, whole words decide."""
    if not (readings := list(dict.fromkeys(_readings(text, spans)))):
        raise BadRowError(f"{where} has a span that lies outside its {len(text)} characters.")
    if any(span.quote for span in spans):
        return _quoted(text, spans, readings, where)
    if len(readings) == 1:
        return readings[0]
    inner = {found.start() for found in _WITHIN_WORD.finditer(text)}
    whole = [
        reading
        for reading in readings
        if all(start < end and inner.isdisjoint((start, end)) for start, end in reading)
    ]
    if len(whole) == 1:
        return whole[0]
    if not _ASTRAL.search(text, 0, spans[-1].end):
        return readings[0]
    first, second = next(pair for pair in zip(*readings[:2], strict=True) if pair[0] != pair[1])
    raise BadRowError(
        f"{where} has a span after an emoji or the like. It is {text[slice(*first)]!r:.60} or "
        f"{text[slice(*second)]!r:.60}, since offsets may count characters or UTF-16 units. Give "
        'each span its text, as in {"start": 0, "end": 4, "label": "PER", "text": "Anna"}.'
    )


def _tag(label: str, first: bool, last: bool, tags: Collection[str]) -> str:
    """A label that the model lacks is put in its scheme too, so that a label map can name it."""
    known = {tag.casefold() for tag in tags}
    prefixes = "SU" * (first and last) + "B" * first + "EL" * (last and not first) + "I"
    spelt = [f"{prefix}-{label}" for prefix in prefixes]
    scheme = {tag[0] for tag in known if tag[1:2] in ("-", "_")}
    fitting = [tag for tag in (*spelt, label) if tag.casefold() in known]
    return (*fitting, *(tag for tag in spelt if tag[0].lower() in scheme), label)[0]


def tagged_words(
    text: str, spans: Sequence[Span], tags: Collection[str], where: str
) -> tuple[Bounds, list[str]]:
    """The text's words and their tags, in the model's scheme. A span's ends also end words."""
    borders = [0, *(end for span in _located(text, spans, where) for end in span), len(text)]
    if borders != sorted(borders) or any(span.start > span.end for span in spans):
        raise BadRowError(f"{where} has spans that overlap, and a tagger gives a word one tag.")
    bounds, found = list[tuple[int, int]](), list[str]()
    for number, (start, end) in enumerate(pairwise(borders)):
        bounds += (part := word_bounds(text, start, end))
        if number % 2 == 0:
            found += ["O"] * len(part)
        else:
            label = spans[number // 2].label
            found += [_tag(label, word == part[0], word == part[-1], tags) for word in part]
    return tuple(bounds), found
