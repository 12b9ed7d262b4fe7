"""A filter's threshold, and its corrections for long texts."""

import numpy

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.rows import read_rows
from imkern.tools.evaluation.thresholds import flagged_head, scores
from imkern.tools.hardening.flagging import with_threshold
from tests.commands.cases import BAIT, HONEST, messages, spam_filter, with_flag
from tests.warp.cases import TOKENIZER


def test_a_few_long_honest_rows_leave_the_threshold_for_short_texts_as_it_is():
    frozen = LiveClassifier(with_flag(spam_filter()), TOKENIZER).frozen(None)
    long = [{"text": " ".join(HONEST[n : n + 14] + BAIT), "label": "ham"} for n in range(3)]
    without, with_long = (
        with_threshold(frozen, read_rows(rows, most=200), 0.01, 0)
        for rows in (messages(120), messages(120) + long)
    )
    threshold = flagged_head(without).threshold
    assert numpy.all(scores(frozen, [(row["text"],) for row in long]) > threshold + 1)
    assert flagged_head(with_long).threshold == threshold
