"""A model's scores on the rows that choose the stages, and on those that the report has."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.row import in_groups
from imkern.runtime.data.rows import Row, Text
from imkern.runtime.predict.heads import Flagged
from imkern.runtime.progress import progress_bar
from imkern.runtime.storage.files import write_json
from imkern.runtime.storage.formats import read_record
from imkern.runtime.text.candidates import CHARACTERS, SEEN
from imkern.runtime.text.decoder import Decoder
from imkern.runtime.text.learning import unknown_words
from imkern.tools.evaluation import filler
from imkern.tools.evaluation.attack import Attack, Threat
from imkern.tools.evaluation.scoring import Evaluation
from imkern.tools.evaluation.thresholds import calibrated, flagged_head
from imkern.tools.hardening import flagging
from imkern.tools.hardening.settings import Hardening
from imkern.tools.statistics import mean_interval, paired_change, wilson

FORMAT = 5  # earlier formats scored other rows, so their scores are measured again
ATTACKED, EQUAL = "attacked rows, clean", "clean, at equal false positives"
DECIDING = (*SEEN, CHARACTERS, "dotted letters", "slips")
ROUNDS = 5  # a stage is attacked in so many at most, which have as many rows as the report attacks
_REPEATED = 1.23  # Pocock's widening of a 95% interval that is looked at after each of five rounds
_FEWEST, _AT_ONCE, _FILLER = 30, 32, 200  # rows: of a round, of one search, and to make filler of
_COMMONEST, _CANDIDATES = 10, 200
Scores = dict[str, Any]
Named = tuple[str, LiveClassifier]  # a stage's name, and its model


class Change(NamedTuple):
    """Of a score on the same rows."""

    points: float
    is_clear: bool  # whether it is more than chance explains


def _change(differences: Sequence[float]) -> Change:
    mean, half = mean_interval(differences)
    return Change(round(100 * mean, 9), half is not None and abs(mean) > _REPEATED * half)


class Comparison(NamedTuple):
    rows: int
    gain: Change  # under all the attacks that decide
    search: Change | None  # a trained filter's, under the search over any character

    @property
    def _loses_to_search(self) -> bool:
        return self.search is not None and self.search.points < 0

    @property
    def is_settled(self) -> bool:
        if self.search and self._loses_to_search:
            return self.search.is_clear or (self.gain.is_clear and self.gain.points < 0)
        return self.gain.is_clear

    @property
    def is_better(self) -> bool:
        """A filter's loss under the search counts, unless it may be chance and the gain cannot."""
        if self.search and self._loses_to_search:
            return self.gain.points > 0 and self.gain.is_clear and not self.search.is_clear
        return self.gain.points > 0


def _line(group: Scores) -> str | None:
    if group["kind"] != "clean":
        return str(group["kind"])
    return {"data": "clean", "sample": ATTACKED}.get(group["task"])


@dataclass(frozen=True)
class Judge:
    """Attacks each model afresh on the same rows. Scores are saved in `work`, for resuming.

    If a class is flagged, only its rows are scored, so that accuracy is recall.
    """

    choosing: Sequence[Row]
    scoring: Sequence[Row]
    threat: Threat
    settings: Hardening
    backend: str
    work: Path | None
    _measured: dict[str, Scores] = field(default_factory=dict)

    def _frozen(self, classifier: LiveClassifier) -> LiveClassifier:
        return classifier.frozen(self.settings.precision, self.backend)

    def calibrated(self, classifier: LiveClassifier) -> LiveClassifier:
        """With the threshold that the choosing rows give it, if it has a flagged class."""
        if not isinstance(classifier.head, Flagged):
            return classifier
        rate, seed = self.settings.false_positives, self.settings.seed
        frozen = flagging.with_threshold(self._frozen(classifier), self.choosing, rate, seed)
        return classifier.changed(head=frozen.head)

    def _evaluation(
        self, models: Sequence[LiveClassifier], rows: Sequence[Row], sample: int
    ) -> Evaluation:
        evaluation = Evaluation([*map(self._frozen, models)], sample, self.settings.seed)
        evaluation.fill_with(row.text for row in rows)
        rows = _attackable(models[0], rows)
        evaluation.score(rows, len(rows))
        return evaluation

    def _ranker(self, classifier: LiveClassifier) -> LiveClassifier | None:
        return None if self.settings.precision == "int8" else classifier.in_int8(self.backend)

    def _saved(self, name: str, measure: Callable[[], Scores], leader: bool) -> Scores:
        if name in self._measured:
            return self._measured[name]
        path = self.work and self.work / f"{name}.json"
        if path and path.exists() and (saved := read_record(path, FORMAT))["format"] == FORMAT:
            return dict(saved["scores"])
        scores = self._measured[name] = measure()
        if path and leader:
            write_json(path, {"format": FORMAT, "scores": scores})
        return scores

    def _clean_record(self, classifier: LiveClassifier) -> Scores:
        return self._evaluation([classifier], self.choosing, 0).record([""])

    def clean(self, classifier: LiveClassifier) -> float:
        return float(self._clean_record(classifier)["groups"][0]["accuracy"][0])

    def _rounds(self, classifier: LiveClassifier) -> list[list[Row]]:
        budget = self.settings.attack
        rows = _attackable(classifier, self.choosing)[:budget]
        return [*in_groups(rows, max(-(-budget // ROUNDS), _FEWEST))]

    def _survivors(self, stage: Named, number: int) -> Scores:
        """For each attack that decides, whether each row of that round stays right."""
        name, classifier = stage

        def measure() -> Scores:
            kinds = (*DECIDING, *[filler.AROUND] * isinstance(classifier.head, Flagged))
            threat = replace(self.threat, kinds=kinds, queries=max(self.threat.queries // 2, 2))
            pool = [row.text for row in self.choosing[:_FILLER]]
            attack = Attack(self._frozen(classifier), threat, self._ranker(classifier), pool)
            rows, right = self._rounds(classifier)[number], dict[str, list[bool]]()
            with progress_bar("Attacking", len(rows)) as bar:
                for some in in_groups(rows, _AT_ONCE):
                    found = attack([row.text for row in some], [*map(classifier.head.truth, some)])
                    for kind in (kind for kind in kinds if kind in found):
                        right.setdefault(kind, []).extend(worst.gap > 0 for worst in found[kind])
                    bar.update(len(some))
            return right

        return self._saved(f"{name}-round-{number}", measure, not classifier.shard.rank)

    def deciding_scores(self, name: str, classifier: LiveClassifier) -> Scores:
        """A stage's clean score and speed, and its scores in the first round."""

        def measure() -> Scores:
            record = self._clean_record(classifier)
            clean = record["groups"][0]
            accuracy = {"clean": _score(round(clean["accuracy"][0] * clean["rows"]), clean["rows"])}
            for kind, right in self._survivors((name, classifier), 0).items():
                accuracy[kind] = _score(sum(right), len(right))
            speeds = {key: record["models"][0][key] for key in ("batched_s", "alone_s")}
            return {"accuracy": accuracy, **speeds}

        return self._saved(f"{name}-deciding", measure, not classifier.shard.rank)

    def compare(self, before: Named, after: Named, most_rounds: int = ROUNDS) -> Comparison:
        """Attacks both on more rows, until the answer is clear or the rows are spent."""
        gains, searched = list[float](), list[float]()
        # Spelling lowers no score of a filter, so only new weights can make a search easier.
        is_watched = isinstance(after[1].head, Flagged) and after[1].model is not before[1].model
        for number in range(min(len(self._rounds(after[1])), most_rounds)):
            old, new = self._survivors(before, number), self._survivors(after, number)
            rises = {kind: [*map(operator.sub, new[kind], old[kind])] for kind in new}
            gains += map(fmean, zip(*rises.values(), strict=True))
            searched += rises[CHARACTERS]
            found = Comparison(
                len(gains), _change(gains), _change(searched) if is_watched else None
            )
            if found.is_settled:
                break
        return found

    def final_scores(self, original: LiveClassifier, final: LiveClassifier) -> Scores:
        """Both models on rows that decided nothing. Each score lists the original's value first."""

        def measure() -> Scores:
            settings, models = self.settings, [original] if final is original else [original, final]
            evaluation = self._evaluation(
                models, self.scoring, max(settings.attack, settings.certify)
            )
            evaluation.attack(self.threat, settings.attack, [*map(self._ranker, models)])
            evaluation.certify(settings.certify)
            record = evaluation.record([""] * len(models))
            scores = {
                line: {
                    "rows": g["rows"],
                    "values": [g["accuracy"][i] for i in (0, -1)],
                    "intervals": [[*g["interval"][i]] for i in (0, -1)],
                    "change": [*g["paired"][0]["change"]] if g["paired"] else [0.0, 0.0],
                }
                for g in record["groups"]
                if (line := _line(g))
            }
            examples = [shown for shown in record["examples"] if shown["model"] == len(models) - 1]
            if isinstance(final.head, Flagged):
                equal = self._at_equal_rates(original, final)
                scores = {"clean": scores["clean"], EQUAL: equal} | scores
            return {"scores": scores, "examples": examples} | self._on_honest_rows(original, final)

        return self._saved("report", measure, not original.shard.rank)

    def _at_equal_rates(self, *models: LiveClassifier) -> Scores:
        """A threshold from other rows flags more or fewer of these by chance."""
        caught = []
        for model in map(self._frozen, models):
            found, _, flagged = calibrated(model, self.scoring, self.settings.false_positives)
            caught.append({*(flagged > flagged_head(found).threshold).nonzero()[0].tolist()})
        return _shares(caught, len(flagged))

    def _on_honest_rows(self, original: LiveClassifier, final: LiveClassifier) -> Scores:
        honest, false_positives = [row.text for row in self.scoring], {}
        if isinstance(final.head, Flagged):
            honest, size = flagging.by_label(final, self.scoring)[0], flagging.LONG
            long = [flagging.joined(honest[i : i + size]) for i in range(0, len(honest), size)]
            frozen = [*map(self._frozen, (original, final))]
            for name, texts in ("honest rows", honest), (f"{size} honest rows joined", long):
                false_positives[name] = _false_positives(frozen, texts)
        decoder = final.encoder.tokenizer.spelling
        changes = _changes(decoder, honest) if isinstance(decoder, Decoder) else None
        return {"false_positives": false_positives, "spelling": changes}


def _attackable(classifier: LiveClassifier, rows: Sequence[Row]) -> list[Row]:
    head = classifier.head
    return [
        row for row in rows if not isinstance(head, Flagged) or head.truth(row) == (head.index,)
    ]


def _score(right: int, rows: int) -> Scores:
    return {"rows": rows, "value": right / rows, "interval": [*wilson(right, rows)]}


def _false_positives(models: Sequence[LiveClassifier], texts: Sequence[Text]) -> Scores:
    def flagged(model: LiveClassifier) -> set[int]:
        caught = (flagged_head(model).index,)
        return {index for index, answer in enumerate(model.choices(texts)) if answer == caught}

    return _shares([*map(flagged, models)], len(texts))


def _shares(flagged: Sequence[set[int]], rows: int) -> Scores:
    before, after = flagged
    return {
        "rows": rows,
        "values": [len(caught) / rows for caught in (before, after)],
        "intervals": [[*wilson(len(caught), rows)] for caught in (before, after)],
        "change": [*paired_change(len(before - after), len(after - before), rows)],
    }


def _changes(decoder: Decoder, texts: Sequence[Text]) -> Scores:
    each = [[change for part in text for change in decoder.changes(part)] for text in texts]
    counts = Counter(change for changes in each for change in changes)
    return {
        "rows": len(texts),
        "rows_changed": fmean(map(bool, each)),
        "words_changed": decoder.changed_share(texts),
        "commonest": [[*change, count] for change, count in counts.most_common(_COMMONEST)],
    }


def candidates_to_keep(decoder: Decoder, honest: Sequence[Text]) -> list[list[object]]:
    """Each is a word, its reading and its number of rows. Those that are misread come first."""
    counts = unknown_words(decoder, honest).most_common()
    found = [(word, decoder.correct(word), rows) for word, rows in counts]
    return [[*entry] for entry in sorted(found, key=lambda e: e[0] == e[1])[:_CANDIDATES]]


def baseline(stages: Sequence[Scores]) -> Scores:
    """The stage that costs are counted from. A filter needs its windows, whatever they cost."""
    return next((stage for stage in stages if stage["name"] == flagging.WINDOWS), stages[0])


def lost(original: Scores, clean: float) -> float:
    """How many points `clean` is below the original's clean accuracy."""
    return round(100 * (float(original["accuracy"]["clean"]["value"]) - clean), 9)
