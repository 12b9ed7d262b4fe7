"""A greedy attack on the model at hand, spelling correction included.

It uses only the model's outputs. A gradient would flatter a model whose gradients are noisy, as
those of an unconverged inner loop are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from imkern.data.rows import Text
from imkern.data.thesaurus import Thesaurus
from imkern.models.classifier import Classifier
from imkern.models.heads import Choices
from imkern.tasks.evaluation.changes import SEEN, UNSEEN, Changes
from imkern.tasks.evaluation.limits import MAX_CHANGES, QUERIES
from imkern.tasks.evaluation.queries import Answer, Place, Queries, Target

VERSION = 2  # scores under different ones cannot be compared


@dataclass(frozen=True)
class Threat:
    """What an attack may do."""

    thesaurus: Thesaurus
    kinds: Sequence[str] = (*SEEN, *UNSEEN)
    queries: int = QUERIES
    seed: int = 0

    def record(self) -> dict[str, object]:
        limits = {"words": MAX_CHANGES, "queries": self.queries, "seed": self.seed}
        return {"version": VERSION, "synonyms": self.thesaurus.name, **limits}


@dataclass
class _Search:
    """One row under one kind of change."""

    target: Target
    worst: Answer
    words: Iterator[tuple[Place, list[str]]]  # those yet to try, with their candidates
    queries: int  # that are left
    changes: dict[Place, str] = field(default_factory=dict)

    def next_trials(self) -> list[dict[Place, str]]:
        if self.worst.gap <= 0 or len(self.changes) == MAX_CHANGES:
            return []
        place, candidates = next(self.words, ((0, 0), []))
        trials = [self.changes | {place: word} for word in candidates[: self.queries]]
        self.queries -= len(trials)
        return trials

    def learn(self, trials: Sequence[dict[Place, str]], answers: Sequence[Answer]) -> None:
        """A word that nothing makes worse stays, and uses up no change."""
        for changes, answer in zip(trials, answers, strict=True):
            if answer.gap < self.worst.gap:
                self.changes, self.worst = changes, answer


class Attack:
    def __init__(self, classifier: Classifier, threat: Threat) -> None:
        self._classifier, self._threat = classifier, threat
        self._changes = Changes(classifier.tokenizer, threat.thesaurus, threat.seed)

    def __call__(self, texts: Sequence[Text], labels: Sequence[Choices]) -> dict[str, list[Answer]]:
        """For "clean" and each kind, each row's worst text that was found."""
        ask, budget = Queries(self._classifier), self._threat.queries
        targets = list(map(Target, texts, labels))
        clean = [answer for (answer,) in ask([(target, [target.text]) for target in targets])]
        right = [target for target, answer in zip(targets, clean, strict=True) if answer.gap > 0]
        orders = dict(zip(right, ask.by_importance(right, budget // 2), strict=True))
        searches = {
            kind: [
                _Search(t, answer, self._words(kind, t, order), budget - len(order))
                for t, answer in zip(targets, clean, strict=True)
                for order in [orders.get(t, [])]
            ]
            for kind in self._threat.kinds
        }
        going = [search for same in searches.values() for search in same]
        while turn := [(search, trials) for search in going if (trials := search.next_trials())]:
            answers = ask([(s.target, [*map(s.target.changed, trials)]) for s, trials in turn])
            for (search, trials), found in zip(turn, answers, strict=True):
                search.learn(trials, found)
            going = [search for search, _ in turn]
        return {"clean": clean} | {k: [one.worst for one in same] for k, same in searches.items()}

    def _words(
        self, kind: str, target: Target, order: Sequence[Place]
    ) -> Iterator[tuple[Place, list[str]]]:
        for place in order:
            if candidates := self._changes(kind, target.words[place]):
                yield place, candidates
