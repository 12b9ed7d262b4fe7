"""A model's scores on the rows that choose the stages, and on those that the report has."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from imkern.on_transformers.live import LiveClassifier
from imkern.runtime.data.rows import Row, Text
from imkern.runtime.predict.heads import Flagged
from imkern.runtime.storage.files import write_json
from imkern.runtime.storage.formats import read_record
from imkern.runtime.text.candidates import SEEN
from imkern.runtime.text.decoder import Decoder
from imkern.tools.evaluation import filler
from imkern.tools.evaluation.attack import CHARACTERS, Threat
from imkern.tools.evaluation.scoring import Evaluation
from imkern.tools.evaluation.thresholds import calibrated, flagged_head
from imkern.tools.hardening import flagging
from imkern.tools.hardening.settings import Hardening
from imkern.tools.statistics import paired_change, wilson

FORMAT = 4  # earlier formats scored other rows, so their scores are measured again
ATTACKED, EQUAL = "attacked rows, clean", "clean, at equal false positives"
DECIDING = (*SEEN, CHARACTERS, "dotted letters", "slips")
_DECIDING_ROWS = 5  # a stage is judged on a fifth as many rows as the report attacks
_FEWEST, _COMMONEST = 30, 10
Scores = dict[str, Any]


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
        head = models[0].head
        flagged = head.index if isinstance(head, Flagged) else None
        evaluation = Evaluation([*map(self._frozen, models)], sample, self.settings.seed)
        evaluation.fill_with(row.text for row in rows)
        rows = [row for row in rows if flagged is None or head.truth(row) == (flagged,)]
        evaluation.score(rows, len(rows))
        return evaluation

    def _attack(
        self, evaluation: Evaluation, models: Sequence[LiveClassifier], threat: Threat, count: int
    ) -> None:
        exact = self.settings.precision == "int8"
        rankers = [None if exact else model.in_int8(self.backend) for model in models]
        evaluation.attack(threat, count, rankers)

    def _saved(self, name: str, measure: Callable[[], Scores], leader: bool) -> Scores:
        path = self.work and self.work / f"{name}.json"
        if path and path.exists() and (saved := read_record(path, FORMAT))["format"] == FORMAT:
            return dict(saved["scores"])
        scores = measure()
        if path and leader:
            write_json(path, {"format": FORMAT, "scores": scores})
        return scores

    def clean(self, classifier: LiveClassifier) -> float:
        record = self._evaluation([classifier], self.choosing, 0).record([""])
        return float(record["groups"][0]["accuracy"][0])

    def deciding_scores(self, name: str, classifier: LiveClassifier) -> Scores:
        """The scores that decide on a stage."""

        def measure() -> Scores:
            count = max(self.settings.attack // _DECIDING_ROWS, min(self.settings.attack, _FEWEST))
            kinds = (*DECIDING, *[filler.AROUND] * isinstance(classifier.head, Flagged))
            threat = replace(self.threat, kinds=kinds, queries=max(self.threat.queries // 2, 2))
            evaluation = self._evaluation([classifier], self.choosing, count)
            self._attack(evaluation, [classifier], threat, count)
            record = evaluation.record([name])
            accuracy = {
                line: {
                    "rows": g["rows"],
                    "value": g["accuracy"][0],
                    "interval": [*g["interval"][0]],
                }
                for g in record["groups"]
                if (line := _line(g)) in ("clean", *kinds)
            }
            speeds = {key: record["models"][0][key] for key in ("batched_s", "alone_s")}
            return {"accuracy": accuracy, **speeds}

        return self._saved(f"{name}-deciding", measure, not classifier.shard.rank)

    def final_scores(self, original: LiveClassifier, final: LiveClassifier) -> Scores:
        """Both models on rows that decided nothing. Each score lists the original's value first."""

        def measure() -> Scores:
            settings, models = self.settings, [original] if final is original else [original, final]
            evaluation = self._evaluation(
                models, self.scoring, max(settings.attack, settings.certify)
            )
            self._attack(evaluation, models, self.threat, settings.attack)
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


def baseline(stages: Sequence[Scores]) -> Scores:
    """The stage that costs are counted from. A filter needs its windows, whatever they cost."""
    return next((stage for stage in stages if stage["name"] == flagging.WINDOWS), stages[0])


def lost(original: Scores, clean: float) -> float:
    """How many points `clean` is below the original's clean accuracy."""
    return round(100 * (float(original["accuracy"]["clean"]["value"]) - clean), 9)


def change(before: Scores, after: Scores) -> tuple[float, float]:
    """In points: the mean gain under the attacks that decide, and the cost on clean text."""
    old, new = before["accuracy"], after["accuracy"]
    rises = (new[kind]["value"] - old[kind]["value"] for kind in new if kind != "clean")
    return round(100 * fmean(rises), 9), lost(before, new["clean"]["value"])
