"""The threshold at which a model flags a given share of honest texts."""

from collections.abc import Iterable, Sequence

import numpy

from imkern.errors import ImkernError
from imkern.runtime.data.labels import Label
from imkern.runtime.data.other_heads import SINGLE_LABEL
from imkern.runtime.data.row import in_groups
from imkern.runtime.data.rows import Row, Text
from imkern.runtime.predict.classifier import AnyClassifier, Classifier
from imkern.runtime.predict.decisions import Floats
from imkern.runtime.predict.flag import Flag, threshold_for
from imkern.runtime.predict.heads import Flagged, Labels


def flagged_class(head: Labels, label: str) -> int:
    if head.kind != SINGLE_LABEL:
        raise ImkernError(f"--flag needs a single-label classifier, and this is {head.kind}.")
    return head.classes.index(Label(str(label), None), "--flag")


def with_flag(classifier: AnyClassifier, flag: Flag, threshold: float = 0.0) -> AnyClassifier:
    return classifier.changed(head=Flagged(classifier.classes, flag, threshold))


def flagging(classifier: AnyClassifier, label: str) -> AnyClassifier:
    """The classifier with that label flagged. It keeps any windows that it has for it."""
    name, head = classifier.classes.names[flagged_class(classifier.head, label)], classifier.head
    if isinstance(head, Flagged) and head.flag.label == name:
        return classifier
    return with_flag(classifier, Flag(name))


def flagged_head(classifier: Classifier) -> Flagged:
    assert isinstance(classifier.head, Flagged)
    return classifier.head


def scores(classifier: Classifier, texts: Sequence[Text]) -> Floats:
    """Of a classifier with a flagged class, whatever its threshold."""
    return flagged_head(classifier).leads(classifier.text_logits(texts))


def calibrated(
    classifier: Classifier, rows: Iterable[Row], false_positives: float
) -> tuple[Classifier, Floats, Floats]:
    """A copy with the threshold for these rows. Also their scores: the honest, and the flagged."""
    head, found, flagged = flagged_head(classifier), list[Floats](), list[bool]()
    for some in in_groups(rows):
        found.append(scores(classifier, [row.text for row in some]))
        flagged += (head.truth(row) == (head.index,) for row in some)
    if all(flagged) or not any(flagged):
        raise ImkernError(
            f"--flag {head.flag.label} needs rows with that label and rows without it, and "
            f"{sum(flagged):,} of these {len(flagged):,} rows have it."
        )
    every, chosen = numpy.concatenate(found), numpy.array(flagged)
    threshold = threshold_for(every[~chosen], false_positives)
    return with_flag(classifier, head.flag, threshold), every[~chosen], every[chosen]


def at_rate(
    classifier: Classifier, label: str, rows: Iterable[Row], false_positives: float
) -> tuple[Classifier, dict[str, dict[str, float]]]:
    """`calibrated`, with its figures on those rows, and those of any threshold that it had."""
    found, honest, flagged = calibrated(own := flagging(classifier, label), rows, false_positives)
    heads = {"chosen": flagged_head(found)}
    heads |= {"stored": flagged_head(own)} if own is classifier else {}
    return found, {
        name: {
            "threshold": head.chance,
            "recall": float((flagged > head.threshold).mean()),
            "false_positives": float((honest > head.threshold).mean()),
        }
        for name, head in heads.items()
    }
