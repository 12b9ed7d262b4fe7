"""Attacks on the model at hand, spelling correction included, and a greedy search over words.

They use only the model's outputs. A gradient would flatter a model whose gradients are noisy, as
those of an unconverged inner loop are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from imkern.runtime.data.other_heads import SINGLE_LABEL
from imkern.runtime.data.rows import Text
from imkern.runtime.data.synonyms import Thesaurus
from imkern.runtime.predict.classifier import Classifier
from imkern.runtime.predict.decisions import Choices
from imkern.runtime.text.candidates import CHARACTERS, RESERVED, WORD_KINDS, Candidates, SynonymsOf
from imkern.runtime.text.disguises import DISGUISES, RESPACING, UNFORESEEN, disguised
from imkern.runtime.text.edits import Place
from imkern.tools.evaluation import characters, filler
from imkern.tools.evaluation.limits import MAX_CHANGES, QUERIES
from imkern.tools.evaluation.queries import Attempt, Queries, Target, worst_of

VERSION = 2  # of the attack; scores under different versions cannot be compared
BUT_FILLER, WORST = "worst but filler", "worst of all"
SEARCHES = *WORD_KINDS, CHARACTERS
KINDS = *SEARCHES, *DISGUISES, *filler.KINDS, BUT_FILLER, WORST
UNSEEN = RESERVED, *UNFORESEEN  # no stage of hardening is built for these
_RANKER_ERROR = 0.05  # of the median gap; a worse ranker could make the model look too robust


@dataclass(frozen=True)
class Threat:
    """What an attack may do."""

    thesaurus: Thesaurus
    kinds: Sequence[str] = KINDS
    queries: int = QUERIES
    seed: int = 0

    def record(self) -> dict[str, object]:
        limits = {"words": MAX_CHANGES, "queries": self.queries, "seed": self.seed}
        return {"version": VERSION, "synonyms": self.thesaurus.name, **limits}


@dataclass
class _Search:
    """One row under one kind of change."""

    target: Target
    worst: Attempt
    words: Iterator[tuple[Place, list[str]]]  # those yet to try, with their candidates
    queries: int  # that are left
    changes: dict[Place, str] = field(default_factory=dict)

    def next_trials(self) -> list[dict[Place, str]]:
        if self.worst.gap <= 0 or len(self.changes) == MAX_CHANGES:
            return []
        place, candidates = next(self.words, ((0, 0, 0), []))
        trials = [self.changes | {place: word} for word in candidates[: self.queries]]
        self.queries -= len(trials)
        return trials

    def learn(self, changes: dict[Place, str], answer: Attempt) -> None:
        """Keeps the changes if they lower the gap. If not, they do not count towards the limit."""
        if answer.gap < self.worst.gap:
            self.changes, self.worst = changes, answer


class Attack:
    """A `ranker` is a cheaper copy that ranks the candidates. Only the model's answers are kept."""

    def __init__(
        self,
        classifier: Classifier,
        threat: Threat,
        ranker: Classifier | None = None,
        pool: Sequence[Text] = (),
    ) -> None:
        """Filler is made of the texts in `pool`."""
        self._classifier, self._threat, self._ranker = classifier, threat, ranker
        vocabulary, thesaurus = classifier.encoder.tokenizer.whole_words, threat.thesaurus
        synonyms: dict[str, SynonymsOf] = {"synonyms": thesaurus, RESERVED: thesaurus.reserved}
        self._candidates = Candidates(vocabulary, synonyms, threat.seed)
        self._filler = filler.Filler(classifier, pool, threat.seed)
        fills = pool and classifier.head.kind == SINGLE_LABEL
        fillers = filler.kinds_for(classifier) if fills else ()
        left_out = {*filler.KINDS} - {*fillers} | ({RESERVED} if thesaurus.is_own else set())
        left_out |= set() if fillers else {BUT_FILLER}
        left_out |= {*RESPACING} if classifier.head.per_token else set()
        self._kinds = [kind for kind in threat.kinds if kind not in left_out]

    def __call__(
        self, texts: Sequence[Text], labels: Sequence[Choices]
    ) -> dict[str, list[Attempt]]:
        """The worst text that was found for each row, under "clean" and each kind of change."""
        ask, threat = Queries(self._classifier), self._threat
        targets = list(map(Target, texts, labels))
        found = {"clean": ask.unchanged(targets)}
        rank = self._ranking(ask, targets)
        found |= self._by_words(ask, rank, targets)
        for kind in (kind for kind in self._kinds if kind not in found):
            if kind == CHARACTERS:
                found[kind] = characters.search(ask, rank, targets, threat.queries, threat.seed)
            elif kind in (BUT_FILLER, WORST):
                each = (own for k, own in found.items() if kind == WORST or k not in filler.KINDS)
                found[kind] = [*map(worst_of, zip(*each, strict=True))]
            else:
                found[kind] = self._tried_once(ask, targets, kind)
        return found

    def _tried_once(self, ask: Queries, targets: Sequence[Target], kind: str) -> list[Attempt]:
        """An evader sends the text as it is, if that is misread already."""
        trials = []
        for target, clean in zip(targets, ask.unchanged(targets), strict=True):
            text = target.text
            if clean.gap > 0 and kind in DISGUISES:
                text = disguised(text, kind, self._threat.seed)
            elif clean.gap > 0:
                text = self._filler(target, kind)
            trials.append((target, [text]))
        return [answer for (answer,) in ask(trials)]

    def _by_words(
        self, ask: Queries, rank: Queries, targets: Sequence[Target]
    ) -> dict[str, list[Attempt]]:
        clean, budget = ask.unchanged(targets), self._threat.queries
        right = [target for target, answer in zip(targets, clean, strict=True) if answer.gap > 0]
        orders = dict(zip(right, rank.by_importance(right, budget // 2), strict=True))
        searches = {
            kind: [
                _Search(t, answer, self._words(kind, t, order), budget - len(order))
                for t, answer in zip(targets, clean, strict=True)
                for order in [orders.get(t, [])]
            ]
            for kind in self._kinds
            if kind in WORD_KINDS
        }
        going = [search for same in searches.values() for search in same]
        while turn := [(search, trials) for search in going if (trials := search.next_trials())]:
            going = [search for search, _ in turn]
            asked = [(s.target, [*map(s.target.changed, trials)]) for s, trials in turn]
            for (search, trials), (best, answer) in zip(turn, ask.lowest(asked, rank), strict=True):
                search.learn(trials[best], answer)
        return {kind: [search.worst for search in same] for kind, same in searches.items()}

    def _ranking(self, ask: Queries, targets: Sequence[Target]) -> Queries:
        """The ranker's queries if it is close to the model on these rows, or else the model's."""
        if self._ranker is None:
            return ask
        ranker = Queries(self._ranker)
        pairs = list(zip(ask.unchanged(targets), ranker.unchanged(targets), strict=True))
        error = median(abs(exact.gap - ranked.gap) for exact, ranked in pairs)
        usual = median(abs(exact.gap) for exact, _ in pairs)
        return ranker if error <= _RANKER_ERROR * usual else ask

    def _words(
        self, kind: str, target: Target, order: Sequence[Place]
    ) -> Iterator[tuple[Place, list[str]]]:
        for place in order:
            if candidates := self._candidates(kind, target.words[place]):
                yield place, candidates
