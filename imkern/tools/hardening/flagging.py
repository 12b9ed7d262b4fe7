"""Choosing a filter's window, its threshold, and its correction for long texts."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy
from numpy.lib.stride_tricks import sliding_window_view

from imkern.runtime.data.rows import Row, Text
from imkern.runtime.predict.classifier import AnyClassifier, Classifier
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.flag import threshold_for
from imkern.tools.evaluation.thresholds import calibrated, flagged_head, scores, with_flag

_FITTING, _SHORTEST = 0.95, 32  # a window holds this share of the flagged rows whole
_DOUBLINGS = 6  # the correction grows up to 64 windows
_WINDOWS = 600  # of honest text, on which it is measured
# An evader chooses a text's length, so a correction may hide only this share of the flagged rows.
_MOST_HIDDEN, _FLAGGED = 0.03, 100
WINDOWS = "windows"  # the stage
LONG = 10  # honest rows make one long honest text


def with_windows(classifier: AnyClassifier, flagged: Sequence[Text]) -> AnyClassifier:
    """A window is as long as a flagged text, so that filler cannot outweigh one."""
    head = flagged_head(classifier)
    lengths = [len(tokens.ids) for tokens in classifier.encoder.tokens(flagged)] or [0]
    window = min(max(int(numpy.quantile(lengths, _FITTING)), _SHORTEST), classifier.max_length)
    return with_flag(classifier, replace(head.flag, window=window, corrections=()))


def by_label(classifier: Classifier, rows: Sequence[Row]) -> tuple[list[Text], list[Text]]:
    """The texts of the honest rows, and those of the flagged ones."""
    head = flagged_head(classifier)
    parts: tuple[list[Text], list[Text]] = [], []
    for row in rows:
        parts[head.truth(row) == (head.index,)].append(row.text)
    return parts


def joined(texts: Sequence[Text]) -> Text:
    return (" ".join(part for text in texts for part in text),)


def _honest_windows(
    frozen: Classifier, honest: Sequence[Text], window: int, chooser: random.Random
) -> Floats:
    """The scores of the windows of one long honest text, in order."""
    head = flagged_head(frozen)
    length = numpy.mean([len(tokens.ids) for tokens in frozen.encoder.tokens(honest)])
    rows = chooser.choices(honest, k=round(_WINDOWS * window / 2 / length) + 1)
    return head.leads(frozen.logits(frozen.encode([joined(rows)])[0].windows))


def with_threshold(
    frozen: Classifier, rows: Sequence[Row], false_positives: float, seed: int
) -> Classifier:
    """A copy that flags that share of the honest rows, and little more of long honest texts."""
    head = flagged_head(frozen)
    plain = with_flag(frozen, flag := replace(head.flag, corrections=()))
    head = flagged_head(found := calibrated(plain, rows, false_positives)[0])
    if flag.window is None:
        return found
    chooser, (honest, flagged) = random.Random(seed), by_label(frozen, rows)
    windows = _honest_windows(plain, honest, flag.window, chooser)
    counts = [min(2**n, len(windows)) for n in range(1, _DOUBLINGS + 1)]
    highest = (sliding_window_view(windows, count).max(1) for count in counts)
    needed = [threshold_for(peaks, false_positives) - head.threshold for peaks in highest]
    caught = [t for t, s in zip(flagged, scores(plain, flagged), strict=True) if s > head.threshold]
    drowned = [
        joined([*chooser.choices(honest, k=3), text, *chooser.choices(honest, k=3)])
        for text in caught[:_FLAGGED]
    ]
    room = numpy.quantile(scores(plain, drowned), _MOST_HIDDEN) - head.threshold if drowned else 0
    corrections = numpy.maximum.accumulate(numpy.clip(needed, 0, max(room, 0))).round(3).tolist()
    found = with_flag(frozen, replace(flag, corrections=tuple(corrections)))
    return calibrated(found, rows, false_positives)[0]  # some of these rows are long too
