"""Searches over single characters: any may be added, dropped or replaced, anywhere in a text."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from imkern.runtime.data.rows import Text
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Choices
from imkern.runtime.text.candidates import character_edits, random_edit, runs_of
from imkern.runtime.text.edits import Place, changed
from imkern.tools.evaluation.limits import MAX_CHANGES
from imkern.tools.evaluation.queries import Attempt, Queries, Target, worst_of

SINGLE = "worst single edit"
_AT_ONCE = 24  # texts of a row, after which a search that has succeeded stops
_FOCUS, _ANYWHERE = 3, 0.2  # most edits are in so many words, and this share in any word
_DRAWS = 8  # for each query, since a decoder reads most edits as the same text
_RANKED, _EXHAUSTED = 48, 2  # words


def _distinct(ask: Queries, target: Target, texts: Iterable[Text]) -> Iterator[Text]:
    """Those that the model reads differently. A tagger's must keep their number of words.

    A filter also scores a text as it was written, so it is given the other texts too. They come
    last, since they differ from one that was tried only in that second score.
    """
    seen, others = {ask.as_read(target.text)}, dict[Text, None]()
    for text in (text for text in texts if ask.fits(target, text)):
        if (read := ask.as_read(text)) not in seen:
            seen.add(read)
            yield text
        elif ask.reads_as_written:
            others[text] = None
    yield from others


def _worst(
    ask: Queries, rank: Queries, trials: Sequence[tuple[Target, Attempt, Iterator[Text]]]
) -> list[Attempt]:
    """For each target, the first of its texts that fools the model, or else the worst."""
    worst, going = [answer for _, answer, _ in trials], [*range(len(trials))]
    while turn := [(n, some) for n in going if (some := [*islice(trials[n][2], _AT_ONCE)])]:
        found = ask.lowest([(trials[n][0], some) for n, some in turn], rank)
        for (n, _), (_, answer) in zip(turn, found, strict=True):
            worst[n] = worst_of([worst[n], answer])
        going = [n for n, _ in turn if worst[n].gap > 0]
    return worst


def _drawn(text: Text, order: Sequence[Place], count: int, seed: object) -> Iterator[Text]:
    chooser, words = random.Random(f"{seed} {text}"), [*runs_of(text)]
    for _ in range(count if words else 0):
        place = chooser.choice(words if chooser.random() < _ANYWHERE else order[:_FOCUS])
        yield changed(text, random_edit(text, place, chooser))


def search(
    ask: Queries, rank: Queries, targets: Sequence[Target], queries: int, seed: int
) -> list[Attempt]:
    """Makes up to `MAX_CHANGES` edits, each the worst of `queries`, which include its ranking."""
    worst = ask.unchanged(targets)
    for edit in range(MAX_CHANGES):
        going = [n for n, answer in enumerate(worst) if answer.gap > 0]
        now = [Target(worst[n].text, targets[n].label, runs_of) for n in going]
        trials = []
        orders = rank.by_importance(now, queries // 2)
        for n, target, order in zip(going, now, orders, strict=True):
            drawn = _drawn(target.text, order, _DRAWS * queries, (seed, edit))
            texts = islice(_distinct(ask, target, drawn), queries - len(order))
            trials.append((target, worst[n], texts))
        for n, answer in zip(going, _worst(ask, rank, trials), strict=True):
            worst[n] = answer
    return worst


def worst_single_edit(
    classifier: Classifier,
    texts: Sequence[Text],
    labels: Sequence[Choices],
    most: int | None = _EXHAUSTED,
) -> dict[str, list[Attempt]]:
    """Tries every edit in the `most` words that matter most, and in the spaces around them."""
    targets = [Target(text, label, runs_of) for text, label in zip(texts, labels, strict=True)]
    ask, trials = Queries(classifier), []
    clean, orders = ask.unchanged(targets), ask.by_importance(targets, _RANKED)
    for target, answer, order in zip(targets, clean, orders, strict=True):
        text, words = target.text, order[:most] if answer.gap > 0 else []
        every = [changed(text, edit) for word in words for edit in character_edits(text, word)]
        random.Random(0).shuffle(every)  # so that a row that fails does so early
        trials.append((target, answer, _distinct(ask, target, every)))
    return {"clean": clean, SINGLE: _worst(ask, ask, trials)}
