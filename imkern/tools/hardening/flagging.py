"""Choosing a filter's window, its threshold, and its correction for long texts."""

import math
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
_MOST_HIDDEN, _FLAGGED = 0.2, 100
_LONG_RATE = 1.5  # long honest texts may be flagged so many times as often as others
_MOSTLY = 0.9  # if this share of the honest rows has one window, those alone set the threshold
_STEP = 0.05  # stored scores are multiples of this, since an exact one would tell of its row
WINDOWS = "windows"  # the stage
LONG = 10  # honest rows make one long honest text


def with_windows(classifier: AnyClassifier, flagged: Sequence[Text]) -> AnyClassifier:
    """A window is as long as a flagged text, so that filler cannot outweigh one."""
    head = flagged_head(classifier)
    lengths = [len(tokens.ids) for tokens in classifier.encoder.tokens(flagged)] or [0]
    window = min(max(int(numpy.quantile(lengths, _FITTING)), _SHORTEST), classifier.max_length)
    return with_flag(classifier, replace(head.flag, window=window, corrections=(), as_written=True))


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
    """The scores of the windows of one long honest text, in order.

    Each is that of the text as it was written, at the same place, if that is higher.
    """
    length = numpy.mean([len(tokens.ids) for tokens in frozen.encoder.tokens(honest)])
    rows = chooser.choices(honest, k=round(_WINDOWS * window / 2 / length) + 1)
    (encoded,) = frozen.encode([joined(rows)])
    leads = flagged_head(frozen).leads(frozen.logits(encoded.windows))
    read, written = numpy.split(leads, [len(leads) - encoded.written])
    if not encoded.written:
        return read
    shorter, longer = sorted((read, written), key=len)
    numpy.maximum.at(shorter, numpy.arange(len(longer)) * len(shorter) // len(longer), longer)
    return shorter


def _rounded_up(score: float) -> float:
    return round(math.ceil(round(score / _STEP, 9)) * _STEP, 9)


def _with_rate(frozen: Classifier, rows: Sequence[Row], false_positives: float) -> Classifier:
    head = flagged_head(calibrated(frozen, rows, false_positives)[0])
    return with_flag(frozen, head.flag, _rounded_up(head.threshold))


def _room(plain: Classifier, rows: Sequence[Row], chooser: random.Random) -> float:
    """The largest correction that hides few of the flagged rows that are caught among filler."""
    honest, flagged = by_label(plain, rows)
    drowned = [
        joined([*chooser.choices(honest, k=3), text, *chooser.choices(honest, k=3)])
        for text in flagged[:_FLAGGED]
    ]
    leads = scores(plain, drowned) - flagged_head(plain).threshold
    return float(numpy.quantile(leads[leads > 0], _MOST_HIDDEN)) if (leads > 0).any() else 0


def _short_rows(frozen: Classifier, rows: Sequence[Row]) -> list[Row] | None:
    """The rows without the honest ones that have several windows, if those are few."""
    honest = by_label(frozen, rows)[0]
    long = {own.text for own in frozen.encode(honest) if len(own.windows) - own.written > 1}
    are_few = len(long) <= (1 - _MOSTLY) * len(honest)
    return [row for row in rows if row.text not in long] if are_few else None


def with_threshold(
    frozen: Classifier, rows: Sequence[Row], false_positives: float, seed: int
) -> Classifier:
    """A copy that flags that share of the honest rows, and little more of long honest texts.

    A few long rows are left to the corrections. If they raised the threshold, windows would cost
    recall on short texts, which they do not even touch.
    """
    flag, short = replace(flagged_head(frozen).flag, corrections=()), _short_rows(frozen, rows)
    plain = _with_rate(with_flag(frozen, flag), short or rows, false_positives)
    if flag.window is None:
        return plain
    chooser, threshold = random.Random(seed), flagged_head(plain).threshold
    windows = _honest_windows(plain, by_label(frozen, rows)[0], flag.window, chooser)
    counts = [min(2**n, len(windows)) for n in range(1, _DOUBLINGS + 1)]
    highest = (sliding_window_view(windows, count).max(1) for count in counts)
    needed = [threshold_for(peaks, _LONG_RATE * false_positives) - threshold for peaks in highest]
    corrections = numpy.maximum.accumulate(numpy.clip(needed, 0, _room(plain, rows, chooser)))
    flag = replace(flag, corrections=tuple(map(_rounded_up, corrections)))
    found = with_flag(frozen, flag, threshold)
    return found if short else _with_rate(found, rows, false_positives)
