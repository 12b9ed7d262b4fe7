"""Whether a row is right under every single typo, as `repair --cover typos` defines one."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, islice

from imkern.runtime.data.rows import Text
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Choices
from imkern.runtime.text.edits import typos
from imkern.tools.evaluation.queries import Attempt, Queries, Target, worst_of

KIND = "every typo"
_RANKED = 48  # words of a long row
_AT_ONCE = 512  # typos of a long word


def certify(
    classifier: Classifier, texts: Sequence[Text], labels: Sequence[Choices]
) -> dict[str, list[Attempt]]:
    """As an `Attack` does, gives for each row a text that fools the model, or else the worst."""
    ask, targets = Queries(classifier), list(map(Target, texts, labels))
    clean = ask.unchanged(targets)
    return {"clean": clean, KIND: list(map(partial(_worst, ask), targets, clean))}


def _worst(ask: Queries, target: Target, worst: Attempt) -> Attempt:
    """Tries the most important words first, so that a row that fails does so early."""
    if worst.gap <= 0:
        return worst
    for place in dict.fromkeys(chain(*ask.by_importance([target], _RANKED), target.words)):
        every = (target.changed({place: typo}) for typo in typos(target.words[place]))
        while changed := list(islice(every, _AT_ONCE)):
            worst = worst_of([worst, *ask([(target, changed)])[0]])
            if worst.gap <= 0:
                return worst
    return worst
